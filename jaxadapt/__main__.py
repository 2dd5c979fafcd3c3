"""`python -m jaxadapt`."""

from jaxadapt.cli import app

app(prog_name="jaxadapt")
