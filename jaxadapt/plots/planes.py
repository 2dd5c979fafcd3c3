"""Functions, queries and gaps over a plane."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patheffects import withStroke

from jaxadapt.core.context import Context
from jaxadapt.measure.grid import Indices
from jaxadapt.plots.slices import Slice
from jaxadapt.plots.style import BLUE, ORANGE, QUERY
from jaxadapt.runtime.arguments import Floats

_SHADES = ListedColormap(colormaps["Greys"](np.linspace(0.02, 0.7, 256))).with_extremes(bad=ORANGE)
"""Short of black, so that marks show on it. A value that is not finite stands out."""
_MOST_NUMBERED = 32
_CROWDED = 0.04
"""Queries closer than this share of the picture get one label."""
_CONTOURS = 5
_UNCLIPPED: dict[str, Any] = {"clip_on": False, "in_layout": False}
"""For marks, which often lie on the domain's edge."""


def shade(ax: Axes, view: Slice, values: Floats, label: str) -> None:
    """Darker for larger values, with a scale beside the axes."""
    mesh = ax.pcolormesh(*view.ticks, values, cmap=_SHADES, shading="nearest", rasterized=True)
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1.04, 0, 0.04, 1)), label=label)
    ax.set(xlabel=view.names[0], ylabel=view.names[1], box_aspect=1)
    ax.spines[:].set_visible(True)
    if view.discrete:
        ax.locator_params(integer=True)


def contours(ax: Axes, view: Slice, values: Floats, label: str) -> None:
    """Dashed level lines with their values. A constant has none, so its label gives its value."""
    finite = values[np.isfinite(values)]
    if finite.size and np.ptp(finite) == 0:
        label += f": {finite[0]:.3g} everywhere"
    elif finite.size and min(values.shape) > 1:
        # Levels between round values keep off the plateaus, where rounding would draw noise.
        levels = finite.min() + np.ptp(finite) * (np.arange(_CONTOURS) + 0.45) / _CONTOURS
        lines = ax.contour(
            *view.ticks, values, np.unique(levels), colors=BLUE, linestyles="--", linewidths=1
        )
        ax.clabel(lines, fmt="%.2g", fontsize=7)
    ax.plot([], [], "--", color=BLUE, linewidth=1, label=label)


def cross(ax: Axes, place: Floats, label: str) -> None:
    ax.plot(*place, "X", color=ORANGE, mec="white", ms=11, label=label, zorder=6, **_UNCLIPPED)


def queries(ax: Axes, view: Slice, context: Context, seen: Indices, label: str) -> None:
    """A dot at each query that is `seen`, with its number beside it."""
    places = view.project(context.x)
    reach = _CROWDED * np.array([np.ptp(ticks) for ticks in view.ticks])
    label += f", the first {_MOST_NUMBERED} numbered" * (len(seen) > _MOST_NUMBERED)
    ax.plot(*places[seen].T, "o", label=label, **QUERY, **_UNCLIPPED)

    groups: dict[int, list[str]] = {}
    for index in seen[:_MOST_NUMBERED]:
        near = (first for first in groups if (abs(places[first] - places[index]) <= reach).all())
        groups.setdefault(next(near, index), []).append(str(index + 1))
    for first, numbers in groups.items():
        ax.annotate(
            ",".join(numbers),
            tuple(places[first]),
            (3, 3),
            textcoords="offset points",
            fontsize=8.5,
            zorder=7,
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
        )
