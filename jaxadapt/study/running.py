"""The loop of a study: what is left to do, and a line for each run as it ends."""

import copy
import json
import os
import platform
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, nullcontext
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
from jaxadapt.runtime.progress import erase_bars, progress
from jaxadapt.study.building import Builder, validated
from jaxadapt.study.config import Settings, built_in, columns, is_checkpoint
from jaxadapt.study.journal import Artifacts, CannotWrite, Journal
from jaxadapt.study.plan import Plan, Run, Sources, difference, digest
from jaxadapt.study.replaying import replayed

_SEARCHES = ("sweep", "worst_case")
"""The measurements that take a `dtype`, use the networks' kernels, and can span hosts."""


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """Where a study stands, from `run`.

    Attributes:
        results: The results file.
        records: The latest line of each run, in the study's order.
        ran: How many of them this call made.
        failed: The lines of the runs that raised.

    >>> Summary(Path("a.jsonl"), [{"status": "ok"}, {"status": "failed"}], ran=1)
    2 runs in a.jsonl: 1 made now, 1 already saved, 1 failed
    """

    results: Path
    records: list[Record]
    ran: int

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
    """Make the runs of a study that are not yet saved, and append a JSON line for each.

    Under `jax.distributed` every process calls this, and process 0 alone writes.

    Args:
        path: The study's TOML file. The scripts that it names are run.
        results: The `.jsonl` file to append to. By default it has the study's name.
        retry_failed: Make the runs that raised again. They are saved as failed, and the rest go on.
        on_record: Called with each new line, once it is on the disk.

    Returns:
        A `Summary`.

    Raises:
        ValueError: A key is at fault, as for `check`; or the results are damaged, in use, or from
            other settings or code.
        OSError: The disk refused a result. Every run that was saved is safe.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := Path(folder, "path.toml")).write_text(
    ...         'family = { use = "CubicalPath", dim = 1, depth = 1 }\\n'
    ...         'learner.use = "path_agent"\\n'
    ...         'measure = { use = "sweep", inputs = 16 }'
    ...     )
    ...     run(path).ran, run(path).ran
    (1, 0)
    """
    study = Path(path).absolute()
    with Sources(study.parent) as sources:
        plan = on_all("a study", lambda: validated(study, sources))
        checksum = int(digest([run.id for run in plan.runs])[:8], 16)
        require_same("studies", checksum, "Give each the same files.")
        target = Path(results or plan.path.with_suffix(".jsonl")).resolve()
        if target.suffix != ".jsonl":
            raise ValueError(f"results must name a .jsonl file, got {results}")
        builder = Builder(sources, Artifacts(target, writable=True))
        name = _seen_from(target.parent, study)
        learners = Counter(_origin(table) for table in _distinct_learners(plan))

        with closing(Journal(target)) as journal:
            latest = on_first("saved runs", lambda: _finished(plan, sources, journal, retry_failed))
            pending = [run for run in plan.runs if run.id not in latest]
            for run in progress(pending, plan.path.name):
                origin = _origin(run.settings.get("learner", {}))
                attempt = _attempt(run, builder, bool(origin) and learners[origin] > 1)
                save = partial(_save, journal, builder.artifacts, run, name, *attempt)
                latest[run.id] = on_first("a result", save)
                if on_record:
                    erase_bars()  # it may print
                    on_record(latest[run.id])
        return Summary(target, [latest[run.id] for run in plan.runs], len(pending))


def _finished(
    plan: Plan, sources: Sources, journal: Journal, retry_failed: bool
) -> dict[str, Record]:
    """Open `journal` and give the runs that need not be made, by id. A refusal changes nothing."""
    journal.open()
    artifacts = Artifacts(journal.path, writable=False)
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
            artifacts.require(record["kept"])
        if len(latest) < len(wanted):
            _require_reproducible(results, Builder(sources, artifacts))
    except ValueError as error:
        raise ValueError(
            f"cannot add to {journal.path}: {error}. Undo the change, give the study another "
            f"results file, or move this one and any {artifacts.folder.name} away to start afresh."
        ) from error
    journal.repair()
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


def _require_reproducible(results: list[Record], builder: Builder) -> None:
    """Replay one run of each family and learner, for what no fingerprint sees.

    That is a data file that a script opens by itself, an unseeded generator, or a new library.
    """
    samples = {}
    for record in results:
        learner = record.get("learner", "")
        samples[record["family"], "saved" if learner.endswith(".safetensors") else learner] = record
    if broken := replayed(list(samples.values()), builder).broken:
        raise ValueError(f"a saved witness no longer holds, so something changed: {broken[0]}")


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
    run: Run, builder: Builder, population: bool
) -> tuple[Record, list[str], dict[str, Learner]]:
    """The outcome, the kept files that it rests on, and the learners that are still to be kept."""
    start = time.perf_counter()
    files: list[str] = []
    fitted: dict[str, Learner] = {}
    try:
        family, learner, files = builder.build(run.settings)
        result = _measured(run.settings["measure"], family, learner, population)
        outcome = {"status": "ok", **_result_record(result, run.settings["measure"])}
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
    outcome |= {"elapsed": time.perf_counter() - start, **_environment(run.settings["measure"])}
    return outcome, files, fitted


def _save(
    journal: Journal,
    artifacts: Artifacts,
    run: Run,
    study: str,
    outcome: Record,
    files: list[str],
    fitted: dict[str, Learner],
) -> Record:
    for name, learner in fitted.items():
        artifacts.save(name, learner)
    journal.append(
        {"id": run.id, "study": study, **columns(run.settings), **outcome}
        | {"finished_at": datetime.now(UTC).isoformat(timespec="seconds")}
        | {"settings": run.settings, "sources": run.sources}
        | {"kept": {name: artifacts.digests[name] for name in [*files, *fitted]}}
    )
    return journal.records[-1]


def _on_all_hosts(table: Settings) -> bool:
    """Under a time limit each process would stop at another step, so each then works alone."""
    return table["use"] in _SEARCHES and "seconds" not in table


def _measured(table: Settings, family: Family, learner: Learner | None, population: bool) -> Any:
    """The result of the measurement that `table` names."""
    options = {key: value for key, value in table.items() if key != "use"}
    measure = built_in("measure", table["use"])
    if learner is not None and population and table["use"] in _SEARCHES:
        learner = _as_dense_function(learner)
    with nullcontext() if _on_all_hosts(table) else on_this_host():
        return measure(family, *([] if learner is None else [learner]), **options)


def _result_record(result: Any, table: Settings) -> Record:
    if isinstance(result, Comparison):
        record = comparison_record(result)
        flat: Record = {}
        for kind, relation in result.relations().items():
            flat |= {kind: relation.symbol, f"{kind}.strength": relation.strength}
        for name, regime in record["regimes"].items():
            ends = ("lower", "upper", "lower_strength", "upper_strength")
            flat |= {f"{name}.{end}": regime[end] for end in ends}
        record = flat | {"comparison": record}
    elif isinstance(result, TwoTasks):
        pair = {"tasks": point_record(result.tasks), "x": point_record(result.x)}
        pair |= {"values": result.values, "mismatch": result.mismatch}
        record = bracket_record(result) | {"witness": pair}
    else:
        record = bracket_record(result) | {"witness": witness_record(result.witness)}
        record["exhaustive"] = result.exhaustive
        if table.get("top", 1) > 1:
            record["witnesses"] = [witness_record(witness) for witness in result.witnesses]
        if isinstance(result, Certificate):
            record |= {"stopped": result.stopped, "boxes": result.boxes}
    if (cut_short := getattr(result, "cut_short", None)) is not None:
        record["cut_short"] = cut_short
    # Just as it will be read back.
    return dict(json.loads(to_json(record)))


def _environment(table: Settings) -> Record:
    """The versions, and the devices that a measurement is given."""
    use = table["use"]
    precision = Precision.choose(table.get("dtype") if use in _SEARCHES else "float64")
    devices = [Precision.host().device] if use == "certify" else precision.devices
    if not _on_all_hosts(table):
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


def _as_dense_function(learner: Learner) -> Learner:
    """The same learner, in a form whose compiled code depends on its shape alone.

    A sparse network gets a kernel made for its zeros, which each member of a population has in
    other places. As a plain function its weights are just arguments.
    """
    if not isinstance(net := learner.predict, ReluNet):
        return learner

    def predict(context: Context, x: jax.Array) -> Any:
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
