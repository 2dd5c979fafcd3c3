"""Short messages for functions that JAX cannot trace: which function, which line, what to do."""

import traceback
from pathlib import Path

import jax

_LIBRARIES = (Path(jax.__file__).parent, Path(__file__).parents[1])
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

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


def blamed(error: Exception) -> Exception | None:
    """`error` retold with the user's function and line, or None if it is not theirs to fix."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
    about_tracers = isinstance(error, _TRACER_ERRORS)
    if not about_tracers and not (frames and type(error) in (TypeError, ValueError, IndexError)):
        return None

    culprit = "the family or the learner"
    if frames:
        # Frames in other files are a model library's; the line to change is the user's last.
        last = [frame for frame in frames if frame.filename == frames[0].filename][-1]
        place = f"{Path(last.filename).name}, line {last.lineno}"
        culprit = f"{frames[0].name} ({place}: `{last.line}`)" if last.line else frames[0].name
    cause, _, detail = str(error).partition("\n")
    fix = _FIXES.get(type(error), _MASK if "slice" in cause.lower() else "")
    if not about_tracers and not fix:
        cause = f"{cause} {' '.join(detail.split())}".strip()
    kind = ValueError if type(error) is ValueError else TypeError
    return kind(f"JAX cannot trace {culprit}: {cause.rstrip('.')}. {fix}".strip())
