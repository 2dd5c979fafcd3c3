"""From the text of a study to its combinations of settings. Every list is an axis."""

import glob
import inspect
import json
import math
import tomllib
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, get_args

import jaxadapt
from jaxadapt import gallery, paper
from jaxadapt.gallery import __all__ as classical_families
from jaxadapt.measure.worst_case import MAX_TOP
from jaxadapt.regimes.training import MAX_SEEDS, PredictorKind
from jaxadapt.runtime.arguments import number_between, whole_number
from jaxadapt.solvers.sampling import MAX_POINTS

Settings = dict[str, Any]
"""One table of a study with a single value for each key. `use` names what the others go to."""

MAX_RUNS = 100_000
SECTIONS = ("family", "learner", "measure")

_NAMES: dict[str, dict[str, Any]] = {
    "family": {
        **dict.fromkeys(["CubicalPath", "PointedValue", "AddressSpike", "SingleTask"], paper),
        **dict.fromkeys(classical_families, gallery),
    },
    "learner": {
        **dict.fromkeys(["path_agent", "value_agent", "value_reader", "address_agent"], paper),
        "train": jaxadapt,
    },
    "measure": dict.fromkeys(
        ["sweep", "worst_case", "certify", "indistinguishable", "compare"], jaxadapt
    ),
    "argument": dict.fromkeys(["Tent", "RandomTable", "hard_for"], paper),
}
"""The module that holds each name, by the table that it may stand in."""

_SUPPLIED = {"family": (), "learner": ("family",), "argument": ()} | {
    "measure": ("family", "learner", "learners", "per_task")
}
"""The parameters that a study file does not set."""

_FIXED_DEFAULTS: dict[str, Settings] = {
    "CubicalPath": {"eta": 0.25},
    "SingleTask": {"folds": 2},
    "linear": {"dim": 4},
    "lipschitz": {"pieces": 45},
    "monotone": {"steps": 4},
    "ramps": {"slope": 16},
    "sparse_linear": {"dim": 6, "nonzeros": 1},
    "spikes": {"count": 8},
    "path_agent": {"frugal": False},
    "value_agent": {"multipliers": "each"},
    "train": {"adaptive": True, "seed": 0, "steps": 4000, "seeds": 12, "predictor": "relu"},
    "sweep": {"tasks": 4096, "inputs": 4096, "seed": 0},
    "worst_case": {"seed": 0},
    "certify": {"tol": 1e-4, "seconds": 60.0, "seed": 0},
    "indistinguishable": {"seed": 0},
    "compare": {"seconds": 60.0, "seed": 0},
    "hard_for": {"chained": 1},
}
"""The defaults that format version 1 writes into settings, and so into ids and kept files' names.

Never edit it, or saved studies stop resuming. Any other option is left out of the settings while it
has its default, so a function may gain options freely.
"""

_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["tasks", "inputs"], lambda value: _whole(value, 1, MAX_POINTS)),
    **dict.fromkeys(["weights", "steps", "candidates"], lambda value: _whole(value, 1)),
    **dict.fromkeys(["seed", "queries"], lambda value: _whole(value, 0)),
    **dict.fromkeys(["tol", "seconds"], partial(number_between, "it", above=0, below=math.inf)),
    "threshold": partial(number_between, "it", above=-math.inf, below=math.inf),
    "seeds": lambda value: _whole(value, 1, MAX_SEEDS),
    "top": lambda value: _whole(value, 1, MAX_TOP),
    "adaptive": lambda value: _one_of(value, True, False),
    "dtype": lambda value: _one_of(value, "float32", "float64"),
    "predictor": lambda value: _one_of(value, *get_args(PredictorKind)),
}
"""The options of `train` and the measurements, which cannot be called just to have them checked."""


def combinations(path: Path) -> list[Settings]:
    """A `family`, a `learner` and a `measure` for each run. `compare` gets no learner."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Write paths with / in place of \\." * ("\\" in str(error) or "hex" in str(error))
        raise ValueError(f"it is not valid TOML: {error}.{hint}") from None
    for key in document:
        if key not in SECTIONS:
            raise ValueError(f"{key} is not a table of a study. {_choices(key, SECTIONS)}.")
    families, learners, measures = (_section(document, name, path.parent) for name in SECTIONS)

    alone = [measure for measure in measures if measure["use"] == "compare"]
    paired = [measure for measure in measures if measure["use"] != "compare"]
    for name, tables in (("family", families), ("measure", measures)):
        if not tables:
            raise ValueError(f"a study needs a [{name}] table")
    if paired and not learners:
        raise ValueError(f"measure.use = {paired[0]['use']!r} needs a [learner] table")
    if learners and not paired:
        raise ValueError("learner would be unused, since compare finds its own learners")
    _require_few("the study", len(families) * (len(learners) * len(paired) + len(alone)))

    rest = [{"learner": one, "measure": other} for one, other in product(learners, paired)]
    rest += [{"measure": measure} for measure in alone]
    runs = [{"family": family, **others} for family, others in product(families, rest)]
    return [_linked("", run, run) for run in runs]


def flat(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """One column for each setting.

    >>> flat({"family": {"use": "PointedValue", "hard": {"use": "Tent", "folds": 3}}})
    {'family': 'PointedValue', 'family.hard': 'Tent', 'family.hard.folds': 3}
    """
    found = {}
    for key, value in settings.items():
        if key == ("use" if "use" in settings else "file") and prefix:
            found[prefix[:-1]] = value
        elif isinstance(value, dict):
            found |= flat(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value
    return found


def _section(document: Settings, name: str, folder: Path) -> list[Settings]:
    given = document.get(name, [])
    tables = given if isinstance(given, list) else [given]
    for table in tables:
        if not isinstance(table, dict) or "use" not in table:
            raise ValueError(f'{name} must be a table, [{name}], with a key use = "..."')
    return [option for table in tables for option in _table(name, table, folder)]


def _table(place: str, table: Settings, folder: Path) -> list[Settings]:
    if "use" not in table:
        match [*table.items()]:
            case [("file", str(pattern))]:
                return [{"file": name} for name in _files(f"{place}.file", pattern, folder)]
            case [("same_as", str())]:
                return [table]
        raise ValueError(
            f'{place} must be {{ use = "...", ... }}, {{ file = "..." }} or '
            f'{{ same_as = "..." }}, got {table}'
        )
    axes = {key: _axis(f"{place}.{key}", value, folder) for key, value in table.items()}
    uses, axes["use"] = axes["use"], []
    for use in uses:
        if not isinstance(use, str):
            raise ValueError(f"{place}.use must be a name in quotes, got {use!r}")
        saved = place == "learner" and is_checkpoint(use)
        axes["use"] += _files("learner.use", use, folder) if saved else [use.replace("\\", "/")]
    _require_few(place, math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _axis(place: str, value: Any, folder: Path) -> list[Any]:
    if value == []:
        raise ValueError(f"{place} is an empty list, which leaves nothing to run")
    options: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        options += _table(place, item, folder) if isinstance(item, dict) else [_plain(place, item)]
    return options


def _plain(place: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(place, item) for item in value]
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"{place} must be a finite number, text, true or false, got {value}")


def _files(place: str, pattern: str, folder: Path) -> list[str]:
    """The files that `pattern` matches, named alike on every system."""
    pattern = pattern.replace("\\", "/")
    found = [pattern]
    if not (folder / pattern).is_file():
        found = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it may be absolute)
    if names := sorted(Path(name).as_posix() for name in found if (folder / name).is_file()):
        return names
    raise ValueError(f"{place} = {pattern!r} matches no file from {folder}")


def _linked(place: str, value: Any, run: Settings) -> Any:
    """`value` with each `same_as` replaced by the setting that it names."""
    if not isinstance(value, dict):
        return value
    if list(value) != ["same_as"]:
        return {key: _linked(f"{place}.{key}", item, run) for key, item in value.items()}
    source, given = value["same_as"], flat(run)
    if source not in given:
        known = [name for name in given if "." in name and not name.endswith(".same_as")]
        raise ValueError(
            f"{place[1:]}.same_as = {source!r} names no key that is set. {_choices(source, known)}."
        )
    return given[source]


def _require_few(what: str, count: int) -> None:
    if count > MAX_RUNS:
        raise ValueError(f"{what} has {count:,} combinations, and the limit is {MAX_RUNS:,}")


def _section_of(place: str) -> str:
    """The kind of table at a place such as `family` or `family.hard`."""
    return "argument" if "." in place else place


def is_checkpoint(use: str) -> bool:
    return use.endswith(".safetensors")


def is_users(use: str) -> bool:
    return ":" in use and not is_checkpoint(use)


def built_in(place: str, use: str) -> Any:
    section = _section_of(place)
    if use not in (names := _NAMES[section]):
        others = {"measure": "", "learner": ', "file.py:name" or "file.safetensors"'}
        raise ValueError(
            f"{place}.use = {use!r} is unknown. {_choices(use, names)}"
            + others.get(section, ' or "file.py:name"')
            + "."
        )
    return getattr(names[use], use)


def _choices(given: str, known: Iterable[str]) -> str:
    names = {name.lower(): name for name in known}
    close = get_close_matches(given.lower(), names, n=1)
    guess = f"Did you mean {names[close[0]]!r}? " if close else ""
    return f"{guess}Choose from {', '.join(names.values())}"


def completed(place: str, settings: Settings, factory: Callable[..., Any] | None) -> Settings:
    """`settings` checked against `factory`, if any, and in the one form that is hashed."""
    use, supplied = settings["use"], _SUPPLIED[_section_of(place)]
    parameters = inspect.signature(factory).parameters if factory else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    named = {
        name: parameter.default
        for name, parameter in parameters.items()
        if name not in supplied and parameter.kind.name in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
    }
    for key in settings:
        if key != "use" and key not in named and (key in supplied or not takes_any):
            hint = _choices(key, named) if named else "It takes none"
            raise ValueError(f"{place}.{key} is not a key of {use}. {hint}.")
    for key, default in named.items():
        if key not in settings and default is inspect.Parameter.empty:
            raise ValueError(f"{place}.{key} is missing, and {use} needs it")
    if is_users(use):  # the fingerprint of its source covers its defaults
        return settings
    if place == "measure" or use == "train":
        settings = {key: _checked(place, key, value) for key, value in settings.items()}
    unwritten = _unwritten_defaults(use).items()
    written = {key: value for key, value in settings.items() if (key, value) not in unwritten}
    return {"use": use} | _FIXED_DEFAULTS.get(use, {}) | written


def columns(settings: Settings) -> dict[str, Any]:
    """The columns of a run's line: its settings, and the defaults that those leave out.

    >>> columns({"measure": {"use": "worst_case", "seed": 0}})["measure.top"]
    1
    """

    def filled(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        given = {key: filled(value) for key, value in table.items()}
        return given | _unwritten_defaults(table.get("use", "")) | given

    return flat(filled(settings))


def _unwritten_defaults(use: str) -> Settings:
    """Those of a built-in function's defaults that are not in `_FIXED_DEFAULTS`."""
    return {
        key: parameter.default
        for section, names in _NAMES.items()
        if use in names
        for key, parameter in _signature(built_in(section, use)).parameters.items()
        if isinstance(parameter.default, int | float | str)
        and key not in (*_SUPPLIED[section], *_FIXED_DEFAULTS.get(use, ()))
    }


def takes_family(factory: Callable[..., Any]) -> bool:
    return "family" in inspect.signature(factory).parameters


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Cached, since every line of a study asks for it."""
    return inspect.signature(function)


def _checked(place: str, key: str, value: Any) -> Any:
    try:
        return _CHECKS[key](value) if key in _CHECKS else value
    except (TypeError, ValueError) as error:
        reason = str(error).partition(", got")[0]
        raise ValueError(f"{place}.{key} = {value!r} is impossible: {reason}") from None


def _whole(value: Any, least: int, most: int | None = None) -> int:
    integral = isinstance(value, float) and value.is_integer()  # TOML reads 1e6 as a float
    return whole_number("it", int(value) if integral else value, least, most)


def _one_of(value: Any, *options: str | bool) -> Any:
    if repr(value) not in map(repr, options):  # since 1 == True
        raise ValueError(f"it must be {' or '.join(map(json.dumps, options))}")
    return value
