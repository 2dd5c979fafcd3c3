"""The loop of a study: what is left to do, and a line for each run as it ends."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from jaxadapt.core.learners import Learner
from jaxadapt.records import Record
from jaxadapt.regimes.comparison import Comparison
from jaxadapt.runtime.blame import is_broken_code, where
from jaxadapt.runtime.hosts import OutOfStep, on_all, on_first, require_same
from jaxadapt.runtime.progress import progress
from jaxadapt.study.building import Workshop
from jaxadapt.study.catalogue import is_checkpoint
from jaxadapt.study.journal import Journal
from jaxadapt.study.kept import CannotWrite, Kept
from jaxadapt.study.measuring import environment, measured, result_record
from jaxadapt.study.plan import Plan, Run
from jaxadapt.study.product import flat
from jaxadapt.study.resuming import finished
from jaxadapt.study.sources import Sources, digest
from jaxadapt.study.vetting import vetted


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Where a study stands."""

    results: Path
    records: list[Record]
    """The latest line of each run, in the study's order."""
    ran: int
    """How many of them this call made."""

    @property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record["status"] == "failed"]

    def __repr__(self) -> str:
        total, failed = len(self.records), len(self.failed)
        counts = f"{self.ran:,} made now, {total - self.ran:,} already saved, {failed:,} failed"
        return f"{total:,} runs in {self.results.name}: {counts}"


def run(
    path: str | os.PathLike[str],
    results: str | os.PathLike[str] | None = None,
    *,
    retry_failed: bool = False,
    on_record: Callable[[Record], None] | None = None,
) -> Summary:
    """Make the runs of a study that `results`, by default `<study>.jsonl`, does not yet hold.

    A run that raises is saved as failed, and made again only with `retry_failed`. `on_record` is
    called with each line once it is on the disk. Under `jax.distributed` every process calls
    this, and process 0 alone writes.
    """
    study = Path(path).absolute()
    with Sources(study.parent) as sources:
        plan = on_all("a study", lambda: vetted(study, sources))
        return _run(plan, sources, results, retry_failed, on_record)


def _run(
    plan: Plan,
    sources: Sources,
    results: str | os.PathLike[str] | None,
    retry_failed: bool,
    on_record: Callable[[Record], None] | None,
) -> Summary:
    checksum = int(digest([run.id for run in plan.runs])[:8], 16)
    require_same("studies", checksum, "Give each the same files.")
    target = Path(results or plan.path.with_suffix(".jsonl")).resolve()
    if target.suffix != ".jsonl":
        raise ValueError(f"results must name a .jsonl file, got {results}")
    workshop = Workshop(sources, Kept(target, writable=True))
    study = _seen_from(target.parent, plan.path)
    learners = Counter(_origin(table) for table in _distinct_learners(plan))

    with closing(Journal(target)) as journal:
        latest = on_first("saved runs", lambda: finished(plan, sources, journal, retry_failed))
        pending = [run for run in plan.runs if run.id not in latest]
        for run in progress(pending, plan.path.name):
            origin = _origin(run.settings.get("learner", {}))
            attempt = _attempt(run, workshop, bool(origin) and learners[origin] > 1)
            save = partial(_save, journal, workshop.kept, run, study, *attempt)
            latest[run.id] = on_first("a result", save)
            if on_record:
                on_record(latest[run.id])
    return Summary(target, [latest[run.id] for run in plan.runs], len(pending))


def _seen_from(folder: Path, path: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # no relative path leads to another Windows drive
        return path.as_posix()


def _distinct_learners(plan: Plan) -> list[Record]:
    tables = (run.settings.get("learner", {}) for run in plan.runs)
    return list({id(table): table for table in tables}.values())


def _origin(learner: Record) -> str | None:
    """Learners of one origin, if there are several, are a population."""
    use = learner.get("use", "")
    return "saved" if is_checkpoint(use) else "trained" if use == "train" else None


def _attempt(
    run: Run, workshop: Workshop, population: bool
) -> tuple[Record, list[str], dict[str, Learner]]:
    """The outcome, the kept files that it rests on, and the learners that are still to be kept."""
    start = time.perf_counter()
    files: list[str] = []
    fitted: dict[str, Learner] = {}
    try:
        family, learner, files = workshop.build(run.settings)
        result = measured(run.settings["measure"], family, learner, population)
        outcome = {"status": "ok", **result_record(result)}
        if learner is not None:
            outcome |= {"budget": learner.budget, "size": learner.size}
        if isinstance(result, Comparison):
            known = family.known_learners(result.queries, result.weights)
            for number, entry in enumerate(outcome["comparison"]["learners"]):
                if entry["size"] is not None and entry["name"] not in known:
                    entry["file"] = f"learner-{run.id}-{number}.safetensors"
                    fitted[entry["file"]] = result.measured[entry["name"]][0]
    except (CannotWrite, OutOfStep):
        raise
    except (Exception, SystemExit) as error:
        outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        outcome |= {"error_at": where(error), "broken_code": is_broken_code(error)}
    outcome |= {"elapsed": time.perf_counter() - start, **environment(run.settings["measure"])}
    return outcome, files, fitted


def _save(
    journal: Journal,
    kept: Kept,
    run: Run,
    study: str,
    outcome: Record,
    files: list[str],
    fitted: dict[str, Learner],
) -> Record:
    for name, learner in fitted.items():
        kept.save(name, learner)
    journal.append(
        {"id": run.id, "study": study, **flat(run.settings), **outcome}
        | {"finished_at": datetime.now(UTC).isoformat(timespec="seconds")}
        | {"settings": run.settings, "sources": run.sources}
        | {"kept": {name: kept.digests[name] for name in [*files, *fitted]}}
    )
    return journal.records[-1]
