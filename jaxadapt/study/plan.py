"""The runs of a study, each with an identity that covers all that decides its result."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.study.catalogue import Settings, built_in, completed, is_checkpoint, is_users
from jaxadapt.study.product import combinations, flat
from jaxadapt.study.sources import Fingerprints, Sources, digest


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One measurement: its `family`, `learner` and `measure`, and the files behind them."""

    settings: Settings
    sources: Fingerprints

    @cached_property
    def id(self) -> str:
        return digest([self.settings, self.sources])

    def __repr__(self) -> str:
        return ", ".join(map(described, self.settings.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The runs of a study, in the order in which they are made."""

    path: Path
    runs: list[Run]

    @classmethod
    def of(cls, path: Path, sources: Sources) -> "Plan":
        """Read a study and check its keys. This runs the scripts that it names."""
        combined = combinations(path)
        for combination in combined:  # first, or a script could import an old copy of a module
            with suppress(OSError):  # the checks below say what is wrong
                sources.fingerprints(combination)
        tables: dict[str, Settings] = {}  # many runs share each table
        runs: dict[str, Run] = {}
        for combination in combined:
            settings = {}
            for place, table in combination.items():
                if (key := repr((place, table))) not in tables:
                    tables[key] = _completed(place, table, sources)
                settings[place] = tables[key]
            run = Run(settings, sources.fingerprints(settings))
            runs.setdefault(run.id, run)
        return cls(path, list(runs.values()))

    def __repr__(self) -> str:
        return f"{self.path.name}: {len(self.runs):,} runs"


def described(table: Settings) -> str:
    """A table as a call.

    >>> described({"use": "PointedValue", "queries": 3, "hard": {"use": "Tent", "folds": 4}})
    'PointedValue(queries=3, hard=Tent(folds=4))'
    """
    arguments = ", ".join(
        f"{key}={described(value) if isinstance(value, dict) else repr(value)}"
        for key, value in table.items()
        if key != "use"
    )
    if "use" not in table:
        return str(table["file"])
    return f"{table['use']}({arguments})" if arguments else str(table["use"])


def difference(settings: Settings, sources: Fingerprints, runs: list[Run]) -> str:
    """How a saved run differs from the most similar of `runs`."""

    def changes(run: Run) -> list[str]:
        then, now = flat(settings), flat(run.settings)
        return [
            f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in then | now
            if repr(then.get(key)) != repr(now.get(key))
        ] + [
            f"{name} has changed"
            for name, old in sources.items()
            if run.sources.get(name, old) != old
        ]

    fewest = min(map(changes, runs), key=len)
    return "; ".join(fewest)


def named(place: str, table: Settings, sources: Sources) -> tuple[Any, bool]:
    """What a table's `use` names, and whether it is a factory that takes the other keys."""
    use = table["use"]
    if place == "learner" and is_checkpoint(use):
        return None, False
    if place == "measure" or not is_users(use):
        return built_in(place, use), True
    try:
        target = sources.load(use)
    except ValueError as error:
        raise ValueError(f"{place}.use: {error}") from error
    if place not in ("family", "learner"):  # such as a hard function, which is callable itself
        return target, len(table) > 1 and callable(target)
    if isinstance(target, Family if place == "family" else Learner):
        return target, False
    if isinstance(target, Family | Learner) or not callable(target):
        raise ValueError(f"{place}.use must name a {place} or a factory, but {use} is {target!r}")
    return target, True


def _completed(place: str, table: Settings, sources: Sources) -> Settings:
    target, is_factory = named(place, table, sources)
    return {
        key: _completed(f"{place}.{key}", value, sources)
        if isinstance(value, dict) and "use" in value
        else value
        for key, value in completed(place, table, target if is_factory else None).items()
    }
