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
    """Show the message of an expected error, or of one in the user's code, without a traceback."""
    from jaxadapt.measure.results import MeasurementError
    from jaxadapt.regimes.comparison import Contradiction
    from jaxadapt.runtime.blame import in_users_code, one_line

    try:
        yield
    except (Exception, SystemExit) as error:
        failed = isinstance(error, MeasurementError | Contradiction)
        users = in_users_code(error) and not failed
        if not (users or isinstance(error, ValueError | TypeError | OSError)):
            raise
        typer.echo(f"Error: {one_line(error) if users else error}", err=True)
        raise typer.Exit(CHECK_FAILED if failed else BAD_USAGE) from error
