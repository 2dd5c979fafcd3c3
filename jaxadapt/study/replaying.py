"""Saved witnesses, recomputed in float64 from the settings in their lines."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.core.spaces import Region
from jaxadapt.measure.snapshots import Sizes, Snapshots
from jaxadapt.records import Record
from jaxadapt.regimes.answers import queries_only
from jaxadapt.regimes.comparison import ROUNDING
from jaxadapt.regimes.two_tasks import Replay
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.errors import is_broken_code, one_line
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.progress import progress
from jaxadapt.storage import load
from jaxadapt.study.building import Builder
from jaxadapt.study.journal import Artifacts, is_study, read, results_of
from jaxadapt.study.plan import Run, Sources

_AGREEMENT = 1e-9
"""The share of an error by which another machine's rounding may change it."""

Recomputed = tuple[float, dict[str, tuple[float, float]]]
"""The error that a witness shows, and its values by name: as they are now, and as saved."""

_sizes = lru_cache(maxsize=1)(Sizes.of)


@dataclass(eq=False, repr=False)
class Replayed:
    """What became of the witnesses in a results file, from `replay`. It is true if none is broken.

    Attributes:
        held: How many witnesses hold.
        skipped: How many belong to learners that `compare` fitted as Python functions, which no
            file holds.
        broken: For each run with a witness that does not hold, which run and why.
        broken_code: Whether one of those could not be recomputed for a mistake in the user's code.

    >>> bool(Replayed(held=3)), bool(Replayed(held=2, broken=["run 1: the target has changed"]))
    (True, False)
    """

    held: int = 0
    skipped: int = 0
    broken: list[str] = field(default_factory=list)
    broken_code: bool = False

    def __bool__(self) -> bool:
        return not self.broken

    def __repr__(self) -> str:
        counts = f"witnesses: {self.held:,} hold, {len(self.broken):,} do not"
        if self.skipped:
            counts += f", {self.skipped:,} skipped (their learners cannot be saved)"
        return "\n".join([*self.broken, counts])


@on_this_host()
def replay(path: str | os.PathLike[str]) -> Replayed:
    """Recompute every saved witness in float64. This runs the scripts that the study names.

    Args:
        path: A results file, or the study whose results lie beside it.

    Returns:
        A `Replayed`, which is false if a witness does not hold.

    Raises:
        ValueError: The file is damaged, or holds no successful run.
        OSError: There is no such file.

    >>> import tempfile
    >>> from jaxadapt import study
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := Path(folder, "path.toml")).write_text(
    ...         'family = { use = "CubicalPath", dim = 1, depth = 1 }\\n'
    ...         'learner.use = "path_agent"\\n'
    ...         'measure = { use = "sweep", inputs = 16 }'
    ...     )
    ...     replay(study.run(path).results)
    witnesses: 1 hold, 0 do not
    """
    results = results_of(path)
    records = [record for record in read(results) if record["status"] == "ok"]
    if not records:
        raise ValueError(f"{results} holds no successful run to replay")
    study = Path(path).absolute() if is_study(path) else results.parent / records[-1]["study"]
    with Sources(study.parent) as sources:
        return replayed(records, Builder(sources, Artifacts(results, writable=False)))


def replayed(records: list[Record], builder: Builder) -> Replayed:
    report = Replayed()
    for record in progress(records, "replay"):
        try:
            builder.artifacts.require(record["kept"])
            now = builder.sources.fingerprints(record["settings"])
            changed = [name for name, old in record["sources"].items() if now.get(name) != old]
            note = f" ({', '.join(changed)} changed since the run)" if changed else ""
            if fault := _fault(record, builder, report):
                report.broken.append(f"{_title(record)}: {fault}{note}")
        except Exception as error:
            report.broken.append(f"{_title(record)}: {one_line(error)}")
            report.broken_code |= is_broken_code(error)
    return report


def _title(record: Record) -> str:
    return f"run {record['id']}, {Run(record['settings'], record['sources'])}"


def _fault(record: Record, builder: Builder, report: Replayed) -> str | None:
    """Why a witness of this run does not hold. Those that do are counted in `report`."""
    family, learner, _ = builder.build(record["settings"])
    if learner is not None:
        claims = [(learner, record["witness"], record["lower"])]
        others = (other for other in record.get("witnesses", ()) if other != record["witness"])
        claims += [(learner, other, 0.0) for other in others]
    else:
        comparison, claims, folder = record["comparison"], [], builder.artifacts.folder
        known = family.known_learners(comparison["queries"], comparison["weights"])
        for entry in comparison["learners"]:
            name = entry.get("file")
            if learner := load(folder / name) if name else known.get(entry["name"]):
                claims.append((learner, entry["witness"], entry["error"]))
            else:
                report.skipped += 1
    for learner, witness, lower in claims:
        recompute = _two_tasks if "tasks" in witness else _one_task
        error, values = recompute(family, learner, witness)
        scale = max(_sizes(family).magnitude, *(abs(now) for now, _ in values.values()))
        slack = _AGREEMENT * error + ROUNDING * scale
        for what, (now, saved) in values.items():
            if not abs(now - saved) <= slack:
                return f"{what} is {now!r}, and {saved!r} was saved"
        if not lower <= error + slack:
            return f"the witness shows an error of {error!r}, less than the saved {lower!r}"
        report.held += 1
    return None


def _one_task(family: Family, learner: Learner, saved: Record) -> Recomputed:
    problem = Snapshots.of(family, learner, np.float64).reference
    now = problem.witness(_row(problem.region, [saved["task"], saved["x"]]))
    return now.error, {
        "the prediction": (now.prediction, saved["prediction"]),
        "the target": (now.target, saved["target"]),
    }


def _two_tasks(family: Family, learner: Learner, saved: Record) -> Recomputed:
    problem = queries_only(family, learner)
    now = Replay.of(
        problem, _row(problem.tasks.times(problem.region), [saved["tasks"], saved["x"]])
    )
    first, second = zip(now.pair.values, saved["values"], strict=True)
    return now.half_gap, {
        "the first task's value": first,
        "the second task's value": second,
        "the difference between the contexts": (now.pair.mismatch, saved["mismatch"]),
    }


def _row(region: Region, saved: Any) -> Floats:
    row = np.array(list(_numbers(saved)), np.float64)
    if row.shape != region.lower.shape or not region.contains(row):
        raise ValueError("the witness is not a point of the family's tasks and domain")
    return row


def _numbers(value: Any) -> Iterator[float]:
    """In the order of the text, which is that of the task's leaves."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif value is not None:  # which in a pytree is no leaf
        yield value
