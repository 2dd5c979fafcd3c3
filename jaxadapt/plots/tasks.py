"""Tasks and learners along a line or on a plane."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Context, Learner, require_learner
from jaxadapt.core.rollout import rollout
from jaxadapt.core.spaces import Box
from jaxadapt.measure.results import Witness, WorstCase
from jaxadapt.plots.slices import Slice
from jaxadapt.plots.style import BLUE, GREY, INK, ORANGE, QUERY, SQUARE, WIDE, axes, legend
from jaxadapt.regimes.two_tasks import TwoTasks
from jaxadapt.runtime.arguments import Floats, Indices, PyTree

Along = int | Sequence[int] | None
Shown = Literal["task", "prediction", "error"]

_ROLES: dict[str, dict[str, Any]] = {
    "alone": {"color": INK, "linewidth": 1.4, "marker": "s", "markersize": 3},
    "under": {"color": "#b3b3b3", "linewidth": 3.6, "marker": "s", "markersize": 7},
    "over": {"color": BLUE, "linewidth": 1.4, "linestyle": (0, (3.5, 1.5)), "marker": "+"},
}
_NUMBER_POINTS = 13
"""The width that a query's number needs."""
_HEADROOM = 0.2
"""The share of the data's height that is kept free for the numbers."""

_SHADES = ListedColormap(colormaps["Greys"](np.linspace(0.02, 0.7, 256))).with_extremes(bad=ORANGE)
"""Short of black, so that marks show on it. A value that is not finite stands out."""
_MOST_NUMBERED = 32
_CROWDED = 0.04
"""Queries closer than this share of the picture get one label."""
_CONTOURS = 5
_UNCLIPPED: dict[str, Any] = {"clip_on": False, "in_layout": False}
"""For marks, which often lie on the domain's edge."""


def task(
    family: Family,
    task: PyTree,
    learner: Learner | None = None,
    *,
    x: ArrayLike | None = None,
    show: Shown = "task",
    along: Along = None,
    within: Box | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one task, with a learner's numbered queries and its prediction.

    Args:
        family: The tasks.
        task: The one to draw.
        learner: An `InContext` or an `Agent`, or None for the task alone.
        x: An input at which to mark the learner's error.
        show: "prediction" or "error" to draw that alone.
        along: The one or two coordinates to draw, by default the first two that vary. The others
            are held at `x`, or at the domain's centre.
        within: A `Box` to zoom in on.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: `task` or `x` has the wrong shape, `show` needs a learner, or `along` or
            `within` misses the domain.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> task(ja.gallery.ramps(), 0.5, ax=Figure().subplots()).get_xlabel()
    'x'
    """
    task = require_family(family).as_task(task)
    if show not in get_args(Shown):
        raise ValueError(f"show must be one of {get_args(Shown)}, got {show!r}")
    if learner is None and show != "task":
        raise ValueError(f"show={show!r} needs a learner")
    if learner is None:
        view = Slice.of(family.domain, x, along, within)
        return _finished(_drawn(ax, view, {"task": view.target(family, task)}), view)

    context = rollout(family, learner, task)
    view = Slice.of(family.domain, x, along, within, context.x)
    target, prediction = view.target(family, task), view.prediction(learner, context)
    with np.errstate(invalid="ignore"):
        shown = {
            "task": {"task": target, "prediction": prediction},
            "prediction": {"prediction": prediction},
            "error": {"error": abs(prediction - target)},
        }
    ax = _drawn(ax, view, shown[show])
    if x is not None:
        x = view.domain.point(view.anchor)
        ends = float(family(task, x)), float(learner(context, x))
        error = abs(ends[0] - ends[1])
        _mark(ax, view, (0, error) if show == "error" else ends, f"error {error:.3g}")
    if show == "error":  # the answers have another scale, so the dots sit on the axis
        context = Context(context.x, np.zeros(learner.budget))
    _queries(ax, view, context)
    return _finished(ax, view)


def witness(
    family: Family,
    learner: Learner,
    result: WorstCase | Witness,
    *,
    show: Shown = "task",
    along: Along = None,
    within: Box | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the worst task and input that a measurement found, as `task` does.

    Args:
        family: The tasks.
        learner: The learner that was measured.
        result: What `sweep`, `worst_case` or `certify` returned, or one of its `.witnesses`.
        show: As for `task`.
        along: As for `task`.
        within: As for `task`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `result` is something else.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> family, zero = ja.gallery.spikes(2), ja.InContext([], lambda context, x: 0.0)
    >>> ax = witness(family, zero, ja.sweep(family, zero, inputs=16), ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['task', 'prediction', 'error 1']
    """
    found = result.witness if isinstance(result, WorstCase) else result
    if not isinstance(found, Witness):
        raise TypeError(f"result must come from sweep, worst_case or certify, got {result!r}")
    learner = require_learner("learner", learner)
    return task(
        family, found.task, learner, x=found.x, show=show, along=along, within=within, ax=ax
    )


def two_tasks(
    family: Family,
    learner: Learner,
    pair: TwoTasks,
    *,
    along: Along = None,
    within: Box | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw two tasks that agree at all of a learner's queries. Over a plane, shade their gap.

    Args:
        family: The tasks.
        learner: The learner whose queries they share.
        pair: What `indistinguishable` returned.
        along: As for `task`.
        within: As for `task`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `pair` is something else.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> family, zero = ja.paper.CubicalPath(1, 1), ja.InContext([], lambda context, x: 0.0)
    >>> ax = two_tasks(family, zero, ja.indistinguishable(family, zero), ax=Figure().subplots())
    >>> ax.get_legend_handles_labels()[1]
    ['one task', 'the other', 'gap 1']
    """
    if not isinstance(pair, TwoTasks):
        raise TypeError(f"pair must come from indistinguishable, got {pair!r}")
    context = rollout(family, learner, pair.tasks[0])
    view = Slice.of(family.domain, pair.x, along, within, context.x)
    first, second = (view.target(family, task) for task in pair.tasks)
    if view.is_line:
        ax = _drawn(ax, view, {"one task": first, "the other": second})
    else:
        ax = _drawn(ax, view, {"gap between the two tasks": abs(first - second)})
    _mark(ax, view, pair.values, f"gap {abs(pair.values[0] - pair.values[1]):.3g}")
    _queries(ax, view, context)
    return _finished(ax, view)


def _drawn(ax: Axes | None, view: Slice, functions: dict[str, Floats]) -> Axes:
    """One named function, or two to compare."""
    ax = axes(ax, WIDE if view.is_line else SQUARE)
    (name, values), *others = functions.items()
    if view.is_line:
        curve(ax, view, values, name, "under" if others else "alone")
        for other, other_values in others:
            curve(ax, view, other_values, other, "over")
    else:
        _shade(ax, view, values, name)
        for other, other_values in others:
            _contours(ax, view, other_values, other)
    return ax


def _mark(ax: Axes, view: Slice, ends: tuple[float, float], label: str) -> None:
    """Mark the input that the view passes through, unless a zoom leaves it out."""
    if not view.shows(view.anchor).all():
        return
    (place,) = view.project(view.anchor)
    if view.is_line:
        _gap(ax, place[0], ends, label)
    else:
        _cross(ax, place, label)


def _queries(ax: Axes, view: Slice, context: Context) -> None:
    """The legend counts those beyond a zoom, outside the domain, or without a finite answer."""
    if not len(context.y):
        return
    seen = np.flatnonzero(view.shows(context.x) & np.isfinite(context.y))
    hidden = len(context.y) - len(seen)
    label = "queries" if view.holds(context.x) else "queries, projected"
    label += f", {hidden} not in view" * (hidden > 0)
    (_queries_on_line if view.is_line else _queries_on_plane)(ax, view, context, seen, label)


def _finished(ax: Axes, view: Slice) -> Axes:
    if len(view.along) < view.domain.dim:
        ax.set_xlabel(f"{view.names[0]} (a slice of {view.domain.dim} coordinates)")
    if len(ax.get_legend_handles_labels()[0]) > view.is_line:
        legend(ax)
    return ax


def curve(ax: Axes, view: Slice, values: Floats, label: str, role: str = "alone") -> None:
    """Of two curves, one is wide and one dashed, so that both show where they agree."""
    (drawn,) = ax.plot(view.ticks[0], values, label=label, **_ROLES[role])
    if view.discrete:
        drawn.set_linestyle("none")
        ax.locator_params(axis="x", integer=True)
    else:
        drawn.set_marker("")
    ax.set_xlabel(view.names[0])


def _gap(ax: Axes, place: float, ends: tuple[float, float], label: str) -> None:
    """A vertical bar between two values at one input."""
    style: dict[str, Any] = {"linewidth": 2.2, "marker": "X", "markersize": 9, "mec": "white"}
    ax.plot([place, place], ends, color=ORANGE, label=label, zorder=4, **style)


def _queries_on_line(ax: Axes, view: Slice, context: Context, seen: Indices, label: str) -> None:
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
    """The places in [0, 1] nearest to the sorted `wanted` that are `distance` apart."""
    steps = distance * np.arange(len(wanted))
    starts = isotonic_regression(wanted - steps).x
    return np.asarray(np.clip(starts, distance / 2, 1 - distance / 2 - steps[-1]) + steps, float)


def _shade(ax: Axes, view: Slice, values: Floats, label: str) -> None:
    """Darker for larger values, with a scale beside the axes."""
    mesh = ax.pcolormesh(*view.ticks, values, cmap=_SHADES, shading="nearest", rasterized=True)
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1.04, 0, 0.04, 1)), label=label)
    ax.set(xlabel=view.names[0], ylabel=view.names[1], box_aspect=1)
    ax.spines[:].set_visible(True)
    if view.discrete:
        ax.locator_params(integer=True)


def _contours(ax: Axes, view: Slice, values: Floats, label: str) -> None:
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


def _cross(ax: Axes, place: Floats, label: str) -> None:
    ax.plot(*place, "X", color=ORANGE, mec="white", ms=11, label=label, zorder=6, **_UNCLIPPED)


def _queries_on_plane(ax: Axes, view: Slice, context: Context, seen: Indices, label: str) -> None:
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
