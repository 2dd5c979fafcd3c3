"""Redraw the manual's pictures: `python docs/images/draw.py`."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxadapt as ja
from jaxadapt import plots

SLOPE, QUERIES = 16, 4
RAMPS = ja.gallery.ramps(SLOPE)


def centres(context, n):
    """The leftmost and the rightmost ramp that fit the first n answers."""
    known, edge = jnp.arange(QUERIES) < n, context.x - (context.y - 0.5) / SLOPE
    left = jnp.where(known & (context.y < 1), edge, 0).max()
    return left, jnp.where(known & (context.y > 0), edge, 1).min()


def midrange(context, x):
    return sum(RAMPS.fn(centre, x) for centre in centres(context, QUERIES)) / 2


def adaptivity(figure):
    fixed = ja.InContext(np.arange(1, QUERIES + 1) / (QUERIES + 1), midrange)
    agent = ja.Agent(0.5, lambda context, n: sum(centres(context, n)) / 2, midrange, QUERIES)
    left, middle, right = figure.subplots(1, 3)
    plots.task(RAMPS, 0.66, fixed, x=0.695, ax=left).set_title("Four fixed queries")
    plots.task(RAMPS, 0.66, agent, ax=middle).set_title("Four adaptive queries")
    curve = ja.compare(RAMPS, queries=[2, 4, 6, 8, 10, 12, 14, 16], seconds=240)
    plots.against_queries(curve, ax=right).set_title("The best learners, estimated")


def save(name, size, draw):
    figure = Figure(size, layout="constrained")
    draw(figure)
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    save("cubical-path", (5, 4.6), lambda figure: plots.cubical_path(ax=figure.subplots()))
    save("pointed-value", (6.4, 3.2), lambda figure: plots.pointed_value(ax=figure.subplots()))
    save("address-spike", (6.4, 3.2), lambda figure: plots.address_spike(ax=figure.subplots()))
    save("adaptivity", (12, 3.8), adaptivity)
