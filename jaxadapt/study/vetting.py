"""The checks that come before any work."""

import math
import os
from pathlib import Path

from jaxadapt.core.family import Family
from jaxadapt.core.region import Region
from jaxadapt.measure.sweep import MAX_PAIRS
from jaxadapt.regimes.training import check_budgets
from jaxadapt.runtime.blame import in_users_code, one_line
from jaxadapt.study.building import made
from jaxadapt.study.catalogue import Settings, is_checkpoint, is_users
from jaxadapt.study.plan import Plan, described
from jaxadapt.study.sources import Sources


def check(path: str | os.PathLike[str]) -> Plan:
    """The runs of a study, or a `ValueError` that names the key at fault. Nothing is written.

    Families and the paper's learners are built, since only they know which values they take.
    Checkpoints and the user's learners wait for their runs, where a fault fails that run alone.
    """
    path = Path(path).absolute()
    with Sources(path.parent) as sources:
        return vetted(path, sources)


def vetted(path: Path, sources: Sources) -> Plan:
    try:
        plan = Plan.of(path, sources)
        _vet(plan, sources)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
    return plan


def _vet(plan: Plan, sources: Sources) -> None:
    family: Family | None = None
    last: Settings = {}
    for settings in (run.settings for run in plan.runs):
        for place, table in settings.items():
            if table is last.get(place) and settings["family"] is last["family"]:
                continue
            try:
                if place == "family":
                    family = None
                    family = made(place, table, sources)
                elif family is not None:
                    _vet_table(place, table, family, sources)
            except (ValueError, TypeError) as error:
                on = f" on {described(settings['family'])}" * (place != "family")
                cause = one_line(error) if in_users_code(error) else error
                raise ValueError(f"{place} {described(table)}{on}: {cause}") from error
            except Exception:  # not about a value: the run will meet it again, and record it
                continue
        last = settings


def _vet_table(place: str, table: Settings, family: Family, sources: Sources) -> None:
    use = table["use"]
    if use == "train":
        keys = ("queries", "weights", "adaptive", "predictor")
        check_budgets(family, **{key: table[key] for key in keys})
    elif place == "learner" and not (is_users(use) or is_checkpoint(use)):
        made(place, table, sources, family)
    elif use == "sweep":
        spaces = {"tasks": family.tasks, "inputs": family.domain}
        pairs = math.prod(min(table[k], Region.of(s).count or table[k]) for k, s in spaces.items())
        if pairs > MAX_PAIRS:
            raise ValueError(f"tasks times inputs is {pairs:,} pairs; the limit is {MAX_PAIRS:,}")
