"""Families and learners from their settings, and the checks that come before any work."""

import math
import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from jaxadapt import storage
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.core.spaces import Region
from jaxadapt.measure.sweep import MAX_PAIRS
from jaxadapt.paper.hard import RandomTable
from jaxadapt.regimes.training import check_budgets
from jaxadapt.runtime.errors import in_users_code, one_line
from jaxadapt.runtime.hosts import on_all
from jaxadapt.study.config import Settings, is_checkpoint, is_users, takes_family
from jaxadapt.study.journal import Artifacts
from jaxadapt.study.plan import Plan, Sources, described, digest, named


def built(place: str, table: Settings, sources: Sources, family: Family | None = None) -> Any:
    """The object that a table describes."""
    if "use" not in table:
        return sources.folder / table["file"]
    if place == "learner" and is_checkpoint(table["use"]):
        target = storage.load(sources.folder / table["use"])
        sources.require_unchanged(table["use"])
        return require_learner(table["use"], target)
    target, is_factory = named(place, table, sources)
    if not is_factory:
        return target
    arguments = {
        key: built(f"{place}.{key}", value, sources) if isinstance(value, dict) else deepcopy(value)
        for key, value in table.items()
        if key != "use"
    }
    if family is not None and takes_family(target):
        arguments["family"] = family
    result = target(**arguments)
    for value in table.values():
        if isinstance(value, dict) and "use" not in value:
            sources.require_unchanged(value["file"])
    if not isinstance(result, {"family": Family, "learner": Learner}.get(place, object)):
        raise TypeError(f"{table['use']} must return a {place}, got {result!r}")
    return result


class Builder:
    """Builds what runs need, and caches the last family and learner for the next run."""

    def __init__(self, sources: Sources, artifacts: Artifacts) -> None:
        self.sources, self.artifacts = sources, artifacts
        self._last: dict[str, tuple[str, Any, list[str]]] = {}

    def build(self, settings: Settings) -> tuple[Family, Learner | None, list[str]]:
        """The family and the learner of a run, and the kept files that they came from."""
        key = self._key(settings["family"])
        family, files = self._cached("family", key, lambda: self._family(settings, key))
        if (table := settings.get("learner")) is None:
            return family, None, files
        key = self._key(table, key, [self.artifacts.digests[name] for name in files])
        learner, more = self._cached("learner", key, lambda: self._learner(table, family, key))
        return family, learner, files + more

    def _key(self, table: Settings, *context: Any) -> str:
        return digest([table, self.sources.fingerprints(table), *context])

    def _cached(
        self, kind: str, key: str, build: Callable[[], tuple[Any, list[str]]]
    ) -> tuple[Any, list[str]]:
        if self._last.get(kind, [None])[0] != key:
            self._last[kind] = key, *build()
        return self._last[kind][1:]

    def _family(self, settings: Settings, key: str) -> tuple[Family, list[str]]:
        family = on_all("a family", lambda: built("family", settings["family"], self.sources))
        table = getattr(family, "hard", None)  # documented: any family's `.hard` is kept
        if not (isinstance(table, RandomTable) and table.from_entropy):
            return family, []
        self.artifacts.restore(name := f"table-{key}.hex", table)
        return family, [name]

    def _learner(self, table: Settings, family: Family, key: str) -> tuple[Learner, list[str]]:
        def make() -> Learner:
            learner: Learner = built("learner", table, self.sources, family)
            return learner

        if table["use"] != "train":
            return on_all("a learner", make), []
        name = f"learner-{key}.safetensors"
        return self.artifacts.learner(name, make), [name]


def check(path: str | os.PathLike[str]) -> Plan:
    """Check a study and list its runs, without measuring or writing anything.

    Families and the paper's learners are built, since only they know which values they take.
    Checkpoints and the user's learners wait for their runs, where a fault fails that run alone.

    Args:
        path: The study's TOML file. The scripts that it names are run.

    Returns:
        Its `Plan`.

    Raises:
        ValueError: A key is unknown, missing or impossible. The message names it.

    >>> import tempfile
    >>> text = 'family.use = "ramps"\\nmeasure = { use = "compare", queries = [1, 2] }'
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "ramps.toml").write_text(text)
    ...     check(Path(folder, "ramps.toml"))
    ramps.toml: 2 runs
    """
    path = Path(path).absolute()
    with Sources(path.parent) as sources:
        return validated(path, sources)


def validated(path: Path, sources: Sources) -> Plan:
    try:
        plan = Plan.of(path, sources)
        _validate(plan, sources)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
    return plan


def _validate(plan: Plan, sources: Sources) -> None:
    family: Family | None = None
    last: Settings = {}
    for settings in (run.settings for run in plan.runs):
        for place, table in settings.items():
            if table is last.get(place) and settings["family"] is last["family"]:
                continue
            try:
                if place == "family":
                    family = None
                    family = built(place, table, sources)
                elif family is not None:
                    _validate_table(place, table, family, sources)
            except (ValueError, TypeError) as error:
                on = f" on {described(settings['family'])}" * (place != "family")
                cause = one_line(error) if in_users_code(error) else error
                raise ValueError(f"{place} {described(table)}{on}: {cause}") from error
            except Exception:  # not about a value: the run will meet it again, and record it
                continue
        last = settings


def _validate_table(place: str, table: Settings, family: Family, sources: Sources) -> None:
    use = table["use"]
    if use == "train":
        keys = ("queries", "weights", "adaptive", "predictor")
        check_budgets(family, **{key: table[key] for key in keys})
    elif place == "learner" and not (is_users(use) or is_checkpoint(use)):
        built(place, table, sources, family)
    elif use == "sweep":
        spaces = {"tasks": family.tasks, "inputs": family.domain}
        pairs = math.prod(min(table[k], Region.of(s).count or table[k]) for k, s in spaces.items())
        if pairs > MAX_PAIRS:
            raise ValueError(f"tasks times inputs is {pairs:,} pairs; the limit is {MAX_PAIRS:,}")
