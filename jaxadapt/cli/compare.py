"""`jaxadapt compare`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from jaxadapt.cli.common import AsJson, Seconds, Seed, reported_errors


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
    with reported_errors(), redirect_stdout(sys.stderr), UserCode(Path()) as code:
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
