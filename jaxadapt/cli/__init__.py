"""The command line. Each command imports JAX only when it runs, so `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

Seed = Annotated[int, typer.Option(min=0, help="Seed of the grids, searches and training.")]
Seconds = Annotated[float, typer.Option(help="Stop after this long with what was found.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

CHECK_FAILED, BAD_USAGE = 1, 2

app = typer.Typer(
    help="How wrong can a learner be on a family of tasks, and do adaptive queries help?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class ScenarioName(StrEnum):
    NO_ADVANTAGE = "no-advantage"
    CUBICAL_PATH = "cubical-path"
    POINTED_VALUE = "pointed-value"
    ADDRESS_SPIKE = "address-spike"


@contextmanager
def _reported_errors() -> Iterator[None]:
    """Show the message of an expected error, or of one in the user's code, without a traceback."""
    from jaxadapt.regimes.comparison import Contradiction
    from jaxadapt.runtime.errors import in_users_code, one_line
    from jaxadapt.solvers.objective import MeasurementError

    try:
        yield
    except (Exception, SystemExit) as error:
        failed = isinstance(error, MeasurementError | Contradiction)
        users = in_users_code(error) and not failed
        if not (users or isinstance(error, ValueError | TypeError | OSError)):
            raise
        typer.echo(f"Error: {one_line(error) if users else error}", err=True)
        raise typer.Exit(CHECK_FAILED if failed else BAD_USAGE) from error


@app.command()
def verify(
    scenario: Annotated[ScenarioName | None, typer.Option(help="Run only this one.")] = None,
    queries: Annotated[int | None, typer.Option(min=0, help="The query budget N.")] = None,
    weights: Annotated[int | None, typer.Option(min=1, help="The weight budget m.")] = None,
    dim: Annotated[int, typer.Option(help="The cubical path's dimension d.")] = 1,
    depth: Annotated[int, typer.Option(help="The cubical path's depth L.")] = 5,
    eta: Annotated[float, typer.Option(help="The half-width of a bump's plateau.")] = 0.25,
    seconds: Seconds = 120.0,
    seed: Seed = 0,
    as_json: AsJson = False,
    folder: Annotated[
        Path | None,
        typer.Option("--report", metavar="DIR", help="Write report.html and report.json here."),
    ] = None,
) -> None:
    """Measure the paper's four scenarios and judge each of its claims.

    Budgets that are left out are chosen so that each theorem applies.
    """
    from jaxadapt import paper
    from jaxadapt.cli.tables import show_verification
    from jaxadapt.records import to_json, verification_record

    with _reported_errors():
        if folder is not None:
            from jaxadapt import report  # it loads matplotlib, which nothing else here needs

            report.prepare(folder)
        verification = paper.verify(
            scenario and scenario.value,
            queries=queries,
            weights=weights,
            dim=dim,
            depth=depth,
            eta=eta,
            seconds=seconds,
            seed=seed,
        )
    if as_json:
        typer.echo(to_json(verification_record(verification)))
    else:
        show_verification(verification)
    if verification.cut_short:
        typer.echo(f"Cut short after {seconds:g} s; raise --seconds.", err=True)
    if folder is not None:
        with _reported_errors():
            typer.echo(f"Wrote {report.write(folder, verification)}", err=True)
    if not verification.as_documented:
        raise typer.Exit(CHECK_FAILED)


@app.command()
def compare(
    family: Annotated[str, typer.Argument(help="A Family, as file.py:name or module:name.")],
    queries: Annotated[list[int], typer.Option(min=0, help="The query budget N; may repeat.")],
    weights: Annotated[
        list[int] | None, typer.Option(min=1, help="The weight budget m; may repeat.")
    ] = None,
    learner: Annotated[
        list[str] | None, typer.Option(help="A learner of your own, as file.py:name; may repeat.")
    ] = None,
    candidates: Annotated[
        int | None, typer.Option(min=1, help="How many query points to choose from.")
    ] = None,
    seconds: Seconds = 60.0,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Ask whether adaptive queries help on a family of your own."""
    import jaxadapt
    from jaxadapt.cli.tables import show_comparison
    from jaxadapt.loading import UserCode
    from jaxadapt.records import comparison_record, to_json

    # Whatever the user's code prints must not end up in the JSON.
    with _reported_errors(), redirect_stdout(sys.stderr), UserCode(Path()) as code:
        comparisons = jaxadapt.compare(
            code.load(family),
            queries,
            weights or None,
            learners={name: code.load(name) for name in learner or []},
            candidates=candidates,
            seconds=seconds,
            seed=seed,
        )
    if as_json:
        records = [comparison_record(comparison) for comparison in comparisons]
        typer.echo(to_json({"family": family, "comparisons": records}))
    else:
        for comparison in comparisons:
            show_comparison(family, comparison)


@app.command()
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

    with _reported_errors():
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


@app.command()
def replay(
    path: Annotated[Path, typer.Argument(metavar="RESULTS", help="A results file, or its study.")],
) -> None:
    """Recompute the saved witnesses of a study, and fail if one does not hold."""
    from jaxadapt import study

    with _reported_errors():
        report = study.replay(path)
    typer.echo(report)
    if not report:
        raise typer.Exit(BAD_USAGE if report.broken_code else CHECK_FAILED)


def _failure(record: dict[str, Any]) -> str:
    error = " ".join(record["error"].split())
    return f"{error} ({place})" if (place := record.get("error_at")) else error


def _show(record: dict[str, Any]) -> None:
    from jaxadapt.records import comparison_line
    from jaxadapt.study import Run

    if record["status"] == "failed":
        outcome = f"failed with {_failure(record)}"
    elif "comparison" in record:
        outcome = comparison_line(record["comparison"])
    else:
        upper = "inf" if record["upper"] is None else f"{record['upper']:.6g}"
        outcome = f"[{record['lower']:.6g}, {upper}]"
        outcome += ", cut short by seconds" * bool(record.get("cut_short"))
    typer.echo(f"{Run(record['settings'], record['sources'])}: {outcome}")
