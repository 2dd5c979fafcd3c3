"""Whether a results file is this study's to continue."""

from pathlib import Path

from jaxadapt.records import Record
from jaxadapt.study.building import Workshop
from jaxadapt.study.journal import Journal
from jaxadapt.study.kept import Kept
from jaxadapt.study.plan import Plan, difference
from jaxadapt.study.replaying import replayed
from jaxadapt.study.sources import Sources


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
