"""`jaxadapt run` and `jaxadapt replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxadapt.cli.common import BAD_USAGE, CHECK_FAILED, reported_errors


def run(
    path: Annotated[Path, typer.Argument(metavar="STUDY", help="A study, as a TOML file.")],
    results: Annotated[
        Path | None, typer.Option(help="The .jsonl file to append to, if not the study's own name.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Make the runs that failed again.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the study and list its runs.")
    ] = False,
) -> None:
    """Make the runs of a study that are not yet saved, one JSON line for each."""
    from jaxadapt import study

    with reported_errors():
        if dry_run:
            plan = study.check(path)
            typer.echo("\n".join(map(str, [*plan.runs, plan])))
            return
        summary = study.run(path, results, retry_failed=retry_failed, on_record=_show)
    typer.echo(summary)
    if summary.failed:
        typer.echo(f"The first failure: {_failure(summary.failed[0])}", err=True)
        typer.echo("Pass --retry-failed to make the failed runs again.", err=True)
        broken = any(record.get("broken_code") for record in summary.failed)
        raise typer.Exit(BAD_USAGE if broken else CHECK_FAILED)


def replay(
    path: Annotated[Path, typer.Argument(metavar="RESULTS", help="A results file, or its study.")],
) -> None:
    """Recompute the saved witnesses of a study, and fail if one does not hold."""
    from jaxadapt import study

    with reported_errors():
        report = study.replay(path)
    typer.echo(report)
    if not report:
        raise typer.Exit(BAD_USAGE if report.broken_code else CHECK_FAILED)


def _failure(record: dict[str, Any]) -> str:
    error = " ".join(record["error"].split())
    return f"{error} ({place})" if (place := record.get("error_at")) else error


def _show(record: dict[str, Any]) -> None:
    from tqdm import tqdm

    from jaxadapt.study import Run

    if record["status"] == "failed":
        outcome = f"failed with {_failure(record)}"
    elif "comparison" in record:
        kinds = [kind for kind in ("general", "realizable") if kind in record]
        outcome = ", ".join(f"{k} {record[k]} ({record[f'{k}.strength']})" for k in kinds)
    else:
        upper = "inf" if record["upper"] is None else f"{record['upper']:.6g}"
        outcome = f"[{record['lower']:.6g}, {upper}]"
    tqdm.write(f"{Run(record['settings'], record['sources'])}: {outcome}")
