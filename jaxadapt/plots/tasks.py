"""A task with a learner's queries and prediction, a witness, and two indistinguishable tasks."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from matplotlib.axes import Axes

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.core.rollout import rollout
from jaxadapt.core.spaces import Box
from jaxadapt.measure.results import Witness, WorstCase
from jaxadapt.plots import lines, planes
from jaxadapt.plots.slices import Slice
from jaxadapt.plots.style import SQUARE, WIDE, axes, legend
from jaxadapt.regimes.indistinguishable import TwoTasks
from jaxadapt.runtime.arguments import Floats

Along = int | Sequence[int] | None
Shown = Literal["task", "prediction", "error"]


def task(
    family: Family,
    task: Any,
    learner: Learner | None = None,
    *,
    x: Any = None,
    show: Shown = "task",
    along: Along = None,
    within: Box | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One task, with `learner`'s numbered queries, its prediction, and its error at `x`.

    `show` may ask for the "prediction" or the "error" alone. `along` names the one or two
    coordinates to draw, by default the first two that vary; the others are held at `x`, or at
    the domain's centre. `within` zooms in.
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
    """The worst task and input that `sweep`, `worst_case` or `certify` found for `learner`."""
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
    """What `indistinguishable` found: two tasks that agree at all of `learner`'s queries.

    Over a plane it shades their difference.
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
        lines.curve(ax, view, values, name, "under" if others else "alone")
        for other, other_values in others:
            lines.curve(ax, view, other_values, other, "over")
    else:
        planes.shade(ax, view, values, name)
        for other, other_values in others:
            planes.contours(ax, view, other_values, other)
    return ax


def _mark(ax: Axes, view: Slice, ends: tuple[float, float], label: str) -> None:
    """Mark the input that the view passes through, unless a zoom leaves it out."""
    if not view.shows(view.anchor).all():
        return
    (place,) = view.project(view.anchor)
    if view.is_line:
        lines.gap(ax, place[0], ends, label)
    else:
        planes.cross(ax, place, label)


def _queries(ax: Axes, view: Slice, context: Context) -> None:
    """The legend counts those beyond a zoom, outside the domain, or without a finite answer."""
    if not len(context.y):
        return
    seen = np.flatnonzero(view.shows(context.x) & np.isfinite(context.y))
    hidden = len(context.y) - len(seen)
    label = "queries" if view.holds(context.x) else "queries, projected"
    label += f", {hidden} not in view" * (hidden > 0)
    (lines.queries if view.is_line else planes.queries)(ax, view, context, seen, label)


def _finished(ax: Axes, view: Slice) -> Axes:
    if len(view.along) < view.domain.dim:
        ax.set_xlabel(f"{view.names[0]} (a slice of {view.domain.dim} coordinates)")
    if len(ax.get_legend_handles_labels()[0]) > view.is_line:
        legend(ax)
    return ax
