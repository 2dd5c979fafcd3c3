"""The loop of a study: what is left to do, and a line for each run as it ends."""

import copy
import json
import os
import platform
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Context, Learner
from jaxadapt.measure.results import Certificate
from jaxadapt.nets.relu_net import ReluNet, rectify
from jaxadapt.records import (
    Record,
    bracket_record,
    comparison_record,
    point_record,
    to_json,
    witness_record,
)
from jaxadapt.regimes.comparison import Comparison
from jaxadapt.regimes.two_tasks import TwoTasks
from jaxadapt.runtime.errors import is_broken_code, where
from jaxadapt.runtime.hosts import OutOfStep, on_all, on_first, on_this_host, require_same
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.study.building import Workshop, vetted
from jaxadapt.study.config import Settings, built_in, flat, is_checkpoint
from jaxadapt.study.journal import CannotWrite, Journal, Kept
from jaxadapt.study.plan import Plan, Run, Sources, difference, digest
from jaxadapt.study.replaying import replayed

_ON_ALL_HOSTS = ("sweep", "worst_case")


def measured(table: Settings, family: Family, learner: Learner | None, population: bool) -> Any:
    """The result of the measurement that `table` names."""
    options = {key: value for key, value in table.items() if key != "use"}
    measure = built_in("measure", table["use"])
    if learner is not None and table["use"] in _ON_ALL_HOSTS:
        return measure(family, _blind_to_zeros(learner) if population else learner, **options)
    with on_this_host():
        return measure(family, *([] if learner is None else [learner]), **options)


def result_record(result: Any) -> Record:
    if isinstance(result, Comparison):
        record = comparison_record(result)
        columns: Record = {}
        for kind, relation in result.relations().items():
            columns |= {kind: relation.symbol, f"{kind}.strength": relation.strength}
        for name, regime in record["regimes"].items():
            ends = ("lower", "upper", "lower_strength", "upper_strength")
            columns |= {f"{name}.{end}": regime[end] for end in ends}
        record = columns | {"comparison": record}
    elif isinstance(result, TwoTasks):
        pair = {"tasks": point_record(result.tasks), "x": point_record(result.x)}
        pair |= {"values": result.values, "mismatch": result.mismatch}
        record = bracket_record(result) | {"witness": pair}
    else:
        record = bracket_record(result) | {"witness": witness_record(result.witness)}
        record["exhaustive"] = result.exhaustive
        if isinstance(result, Certificate):
            record |= {"stopped": result.stopped, "boxes": result.boxes}
    # Just as it will be read back.
    return dict(json.loads(to_json(record)))


def environment(table: Settings) -> Record:
    """The versions, and the devices that a measurement is given."""
    use = table["use"]
    precision = Precision.choose(table.get("dtype") if use in _ON_ALL_HOSTS else "float64")
    devices = [Precision.host().device] if use == "certify" else precision.devices
    if use not in _ON_ALL_HOSTS:
        devices = [device for device in devices if device.process_index == jax.process_index()]
    return {
        "versions": {name: version(name) for name in ("jaxadapt", "jax", "jaxlib", "numpy")}
        | {"python": platform.python_version()},
        "device": {
            "platform": devices[0].platform,
            "kind": devices[0].device_kind,
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
            "host": f"{platform.system()} {platform.machine()}",
        },
    }


def _blind_to_zeros(learner: Learner) -> Learner:
    """The same learner, in a form whose compiled code depends on its shape alone.

    A sparse network gets a kernel made for its zeros, which each member of a population has in
    other places. As a plain function its weights are just arguments.
    """
    if not isinstance(net := learner.predict, ReluNet):
        return learner

    def predict(context: Context, x: Any) -> Any:
        (weights, bias), *others = net.layers
        known, x = context.flat(), jnp.ravel(x)
        if weights.shape[1] != len(known) + len(x):
            raise ValueError(f"predict must have {len(known) + len(x)} inputs, got {net.inputs}")
        # The context's share is a term of its own, so it is computed once for each task.
        values = weights[:, : len(known)] @ known + bias + weights[:, len(known) :] @ x
        for weights, bias in others:
            values = weights @ rectify(values) + bias
        return values[0]

    plain_learner = copy.copy(learner)
    plain_learner.predict = predict
    return plain_learner


def finished(
    plan: Plan, sources: Sources, journal: Journal, retry_failed: bool
) -> dict[str, Record]:
    """Open `journal` and give the runs that need not be made, by id. A refusal changes nothing."""
    journal.open()
    kept = Kept(journal.path, writable=False)
    results = [record for record in journal.records if record["status"] == "ok"]
    wanted = {run.id for run in plan.runs}
    latest = {
        record["id"]: record
        for record in (results if retry_failed else journal.records)
        if record["id"] in wanted
    }
    try:
        _require_own(plan, journal, wanted)
        for record in results:
            kept.require(record["kept"])
        if len(latest) < len(wanted):
            _require_reproducible(results, Workshop(sources, kept))
    except ValueError as error:
        raise ValueError(
            f"cannot add to {journal.path}: {error}. Undo the change, give the study another "
            f"results file, or move this one and any {kept.folder.name} away to start afresh."
        ) from error
    journal.mend()
    return latest


def _require_own(plan: Plan, journal: Journal, wanted: set[str]) -> None:
    by_default = journal.path == plan.path.with_suffix(".jsonl").resolve()
    for record in journal.records:
        owner = journal.path.parent / Path(record["study"])
        # A study and its results may be renamed or moved together.
        if owner.resolve() != plan.path.resolve() and owner.exists() and not by_default:
            raise ValueError(f"it belongs to the study {record['study']}")
        if record["status"] == "ok" and record["id"] not in wanted:
            changes = difference(record["settings"], record["sources"], plan.runs)
            raise ValueError(f"it holds a run that the study no longer has ({changes})")


def _require_reproducible(results: list[Record], workshop: Workshop) -> None:
    """Replay one run of each family and learner, for what no fingerprint sees.

    That is a data file that a script opens by itself, an unseeded generator, or a new library.
    """
    samples = {}
    for record in results:
        learner = record.get("learner", "")
        samples[record["family"], "saved" if learner.endswith(".safetensors") else learner] = record
    if broken := replayed(list(samples.values()), workshop).broken:
        raise ValueError(f"a saved witness no longer holds, so something changed: {broken[0]}")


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
