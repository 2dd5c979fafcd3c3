"""Functions, queries and gaps over a line."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.optimize import isotonic_regression

from jaxadapt.core.context import Context
from jaxadapt.measure.grid import Indices
from jaxadapt.plots.slices import Slice
from jaxadapt.plots.style import BLUE, GREY, INK, ORANGE, QUERY
from jaxadapt.runtime.arguments import Floats

_ROLES: dict[str, dict[str, Any]] = {
    "alone": {"color": INK, "linewidth": 1.4, "marker": "s", "markersize": 3},
    "under": {"color": "#b3b3b3", "linewidth": 3.6, "marker": "s", "markersize": 7},
    "over": {"color": BLUE, "linewidth": 1.4, "linestyle": (0, (3.5, 1.5)), "marker": "+"},
}
_NUMBER_POINTS = 13
"""The width that a query's number needs."""
_HEADROOM = 0.2
"""The share of the data's height that is kept free for the numbers."""


def curve(ax: Axes, view: Slice, values: Floats, label: str, role: str = "alone") -> None:
    """Of two curves, one is wide and one dashed, so that both show where they agree."""
    (drawn,) = ax.plot(view.ticks[0], values, label=label, **_ROLES[role])
    if view.discrete:
        drawn.set_linestyle("none")
        ax.locator_params(axis="x", integer=True)
    else:
        drawn.set_marker("")
    ax.set_xlabel(view.names[0])


def gap(ax: Axes, place: float, ends: tuple[float, float], label: str) -> None:
    """A vertical bar between two values at one input."""
    style: dict[str, Any] = {"linewidth": 2.2, "marker": "X", "markersize": 9, "mec": "white"}
    ax.plot([place, place], ends, color=ORANGE, label=label, zorder=4, **style)


def queries(ax: Axes, view: Slice, context: Context, seen: Indices, label: str) -> None:
    """A dot at each answer that is `seen`, tied to its number in a row above. Draw it last."""
    places, answers = view.project(context.x)[:, 0], context.y
    room = max(int(ax.bbox.width / ax.figure.dpi * 72 / _NUMBER_POINTS), 1)
    label += f", the first {room} numbered" * (len(seen) > room)
    ax.plot(places[seen], answers[seen], "o", label=label, **QUERY)
    if not len(seen):
        return

    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    ax.set_ylim(bottom, top + _HEADROOM * (top - bottom))
    numbered = seen[:room][np.argsort(places[seen[:room]], kind="stable")]
    slots = _spread((places[numbered] - left) / (right - left), 1 / room)
    for index, slot in zip(numbered, slots, strict=True):
        ax.annotate(
            str(index + 1),
            (places[index], answers[index]),
            (slot, 0.96),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=8.5,
            arrowprops={"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (0.5, 0)},
        )


def _spread(wanted: Floats, distance: float) -> Floats:
    """The places in [0, 1] nearest to the sorted `wanted` that keep `distance` from each other."""
    steps = distance * np.arange(len(wanted))
    starts = isotonic_regression(wanted - steps).x
    return np.asarray(np.clip(starts, distance / 2, 1 - distance / 2 - steps[-1]) + steps, float)
