"""The command line. Each command imports JAX only when it runs, so `--help` is quick."""

import typer

from jaxadapt.cli.compare import compare
from jaxadapt.cli.study import replay, run
from jaxadapt.cli.verify import verify

app = typer.Typer(
    help="How wrong can a learner be on a family of tasks, and do adaptive queries help?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (verify, compare, run, replay):
    app.command()(command)
