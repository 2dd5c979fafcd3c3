"""Short messages for faults in users' code: which function, which line, what to do."""

import sysconfig
import traceback
from pathlib import Path

import jax

_LIBRARIES = (Path(jax.__file__).parent, Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_CANNOT_TRACE = "JAX cannot trace"
_CODING_ERRORS = (NameError, AttributeError, LookupError, ArithmeticError, ImportError, SyntaxError)
"""Errors that code makes by mistake, where others may be raised on purpose."""

_MASK = "Keep every entry and mask the unwanted ones with jnp.where."
_FIXES: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: (
        "Use jnp.where for `if`, & and | for `and` and `or`, and jnp.minimum and jnp.maximum "
        "for min and max."
    ),
    jax.errors.TracerArrayConversionError: (
        "Use jax.numpy in place of NumPy, and jnp.asarray(table)[i] to index a NumPy array."
    ),
    jax.errors.TracerIntegerConversionError: (
        "Use jnp.asarray(table)[i] to index a list, and jax.lax.fori_loop for a varying range."
    ),
    jax.errors.ConcretizationTypeError: (
        "Use jax.numpy in place of math, and .astype in place of float() and int()."
    ),
    jax.errors.NonConcreteBooleanIndexError: _MASK,
}


class CodeError(ValueError):
    """A user's script or module could not be run."""


def explained(error: Exception) -> Exception | None:
    """An error from tracing, reworded with the user's function and line.

    None if it is to be raised as it is. The user's own kinds of error are, so that they can still
    be caught, and get the function and line as a note.
    """
    frames = _foreign_frames(error)
    about_tracers = isinstance(error, _TRACER_ERRORS)
    if not (about_tracers or frames):
        return None

    origin = "the family or the learner"
    if frames:
        # Frames in other files are a model library's; the line to change is the user's last.
        in_first_file = [frame for frame in frames if frame.filename == frames[0].filename]
        origin = f"{frames[0].name} ({where(error) or _place(in_first_file[-1])})"
    if not about_tracers and type(error) not in (TypeError, ValueError, IndexError):
        error.add_note(f"{_CANNOT_TRACE} {origin}")
        return None
    cause, _, detail = str(error).partition("\n")
    fix = _FIXES.get(type(error), _MASK if "slice" in cause.lower() else "")
    if not about_tracers and not fix:
        cause = f"{cause} {' '.join(detail.split())}".strip()
    kind = ValueError if type(error) is ValueError else TypeError
    return kind(f"{_CANNOT_TRACE} {origin}: {cause.rstrip('.')}. {fix}".strip())


def where(error: BaseException) -> str | None:
    """The last line of the user's own files that `error` passed through."""
    frames = [
        frame
        for frame in _foreign_frames(error)
        # Generated and compiled code has frames too, with no file behind them.
        if not is_installed(frame.filename) and Path(frame.filename).is_file()
    ]
    return _place(frames[-1]) if frames else None


def one_line(error: BaseException) -> str:
    """The type and the message of `error`, and the user's line if there is one."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    if note := _tracing_note(error):
        return f"{note}: {text}"
    return f"{text} ({place})" if (place := where(error)) else text


def in_users_code(error: BaseException) -> bool:
    """Whether `error` was raised under a function of the user's, and has not been reworded."""
    return bool(where(error) or _tracing_note(error))


def is_broken_code(error: BaseException) -> bool:
    """Whether `error` shows a mistake in the user's code, which no second try would mend."""
    if isinstance(error, CodeError) or (isinstance(error, _CODING_ERRORS) and where(error)):
        return True
    if _tracing_note(error) or str(error).startswith(_CANNOT_TRACE):
        return True
    return isinstance(error.__cause__, CodeError)


def is_installed(path: str | Path) -> bool:
    """Whether a file or folder is Python's own, or was put there by a package manager."""
    return _in_packages(path) or Path(path).is_relative_to(_STANDARD_LIBRARY)


def _in_packages(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _foreign_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those that are not of Python, JAX or this package."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        and (_in_packages(frame.filename) or not is_installed(frame.filename))
        and not frame.filename.startswith("<frozen ")
    ]


def _place(frame: traceback.FrameSummary) -> str:
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"{place}: `{frame.line}`" if frame.line else place


def _tracing_note(error: BaseException) -> str | None:
    notes: list[str] = getattr(error, "__notes__", [])
    return next((note for note in notes if note.startswith(_CANNOT_TRACE)), None)
