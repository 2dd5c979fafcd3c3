"""The options that commands share, and how their errors become exit statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

Seed = Annotated[int, typer.Option(min=0, help="Seed of the grids, searches and training.")]
Seconds = Annotated[float, typer.Option(help="Time to aim for in searching, training and proving.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

CHECK_FAILED, BAD_USAGE = 1, 2


@contextmanager
def reported_errors() -> Iterator[None]:
    """Show the message of an expected error, without a traceback."""
    from jaxadapt.measure.results import MeasurementError
    from jaxadapt.regimes.comparison import Contradiction

    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        failed = isinstance(error, MeasurementError | Contradiction)
        raise typer.Exit(CHECK_FAILED if failed else BAD_USAGE) from error
