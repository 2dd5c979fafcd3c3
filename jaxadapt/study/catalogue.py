"""What a study may name, and which keys and values each name takes."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

import jaxadapt
from jaxadapt import gallery, paper
from jaxadapt.gallery import __all__ as classical_families
from jaxadapt.measure.grid import MAX_POINTS
from jaxadapt.regimes.training.driver import MAX_SEEDS, PredictorKind

Settings = dict[str, Any]
"""One table of a study with a single value for each key. `use` names what the others go to."""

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


def _whole(least: int, most: int | None = None) -> Any:
    def counted(value: Any) -> Any:  # TOML reads 1e6 as a float
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return Annotated[int, Field(ge=least, le=most), BeforeValidator(counted)]


_VALUES: dict[str, Any] = {
    **dict.fromkeys(["tasks", "inputs"], _whole(1, MAX_POINTS)),
    **dict.fromkeys(["weights", "steps", "candidates"], _whole(1)),
    **dict.fromkeys(["tol", "seconds"], Annotated[float, Field(gt=0)]),
    "seed": _whole(0),
    "seeds": _whole(1, MAX_SEEDS),
    "queries": _whole(0),
    "adaptive": bool,
    "dtype": Literal["float32", "float64"],
    "predictor": PredictorKind,
}
"""The options of `train` and the measurements, which cannot be called just to have them checked."""


def section_of(place: str) -> str:
    """The kind of table at a place such as `family` or `family.hard`."""
    return "argument" if "." in place else place


def is_checkpoint(use: str) -> bool:
    return use.endswith(".safetensors")


def is_users(use: str) -> bool:
    return ":" in use and not is_checkpoint(use)


def built_in(place: str, use: str) -> Any:
    section = section_of(place)
    if use not in (names := _NAMES[section]):
        others = {"measure": "", "learner": ', "file.py:name" or "file.safetensors"'}
        raise ValueError(
            f"{place}.use = {use!r} is unknown. {choices(use, names)}"
            + others.get(section, ' or "file.py:name"')
            + "."
        )
    return getattr(names[use], use)


def choices(given: str, known: Iterable[str]) -> str:
    names = {name.lower(): name for name in known}
    close = get_close_matches(given.lower(), names, n=1)
    guess = f"Did you mean {names[close[0]]!r}? " if close else ""
    return f"{guess}Choose from {', '.join(names.values())}"


def completed(place: str, settings: Settings, factory: Callable[..., Any] | None) -> Settings:
    """`settings` checked against `factory`, and with its defaults. No factory takes no keys."""
    use, supplied = settings["use"], _SUPPLIED[section_of(place)]
    parameters = _parameters(factory) if factory else {}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    named = {
        name: parameter.default
        for name, parameter in parameters.items()
        if name not in supplied and parameter.kind.name in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
    }
    for key in settings:
        if key != "use" and key not in named and (key in supplied or not takes_any):
            hint = choices(key, named) if named else "It takes none"
            raise ValueError(f"{place}.{key} is not a key of {use}. {hint}.")
    for key, default in named.items():
        if key not in settings and default is inspect.Parameter.empty:
            raise ValueError(f"{place}.{key} is missing, and {use} needs it")
    if is_users(use):  # the fingerprint of its source covers its defaults
        return settings
    defaults = {key: value for key, value in named.items() if isinstance(value, int | float | str)}
    settings = {"use": use} | defaults | settings
    if place != "measure" and use != "train":
        return settings
    return {key: _checked(place, key, value) for key, value in settings.items()}


def takes_family(factory: Callable[..., Any]) -> bool:
    return "family" in _parameters(factory)


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(_VALUES.get(key, Any))


def _checked(place: str, key: str, value: Any) -> Any:
    try:
        return _adapter(key).validate_python(value, strict=True)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should", "it must")
        raise ValueError(f"{place}.{key} = {value!r} is impossible: {reason}") from None
