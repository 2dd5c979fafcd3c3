"""`jaxadapt verify`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from jaxadapt.cli.common import CHECK_FAILED, AsJson, Seconds, Seed, reported_errors


class ScenarioName(StrEnum):
    NO_ADVANTAGE = "no-advantage"
    CUBICAL_PATH = "cubical-path"
    POINTED_VALUE = "pointed-value"
    ADDRESS_SPIKE = "address-spike"


def verify(
    scenario: Annotated[ScenarioName | None, typer.Option(help="Run only this one.")] = None,
    queries: Annotated[int | None, typer.Option(min=0, help="The query budget N.")] = None,
    weights: Annotated[int | None, typer.Option(min=1, help="The weight budget m.")] = None,
    dim: Annotated[int, typer.Option(help="The cubical path's dimension d.")] = 1,
    depth: Annotated[int, typer.Option(help="The cubical path's depth L.")] = 5,
    eta: Annotated[float, typer.Option(help="The half-width of a bump's plateau.")] = 0.25,
    seconds: Seconds = 30.0,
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

    with reported_errors():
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
    if folder is not None:
        with reported_errors():
            typer.echo(f"Wrote {report.write(folder, verification)}", err=True)
    if not verification.as_documented:
        raise typer.Exit(CHECK_FAILED)
