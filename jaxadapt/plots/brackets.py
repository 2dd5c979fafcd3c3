"""Series of brackets. A series has its own mark and dashes; a mark's fill is its strength."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Transform

from jaxadapt.core.bounds import Bound, Bracket, Strength
from jaxadapt.plots.style import BLUE, GREEN, GREY, INK, ORANGE, PINK, axes, legend, shifted
from jaxadapt.regimes.comparison import Comparison

Series = Sequence[tuple[float, Bracket]]

MAX_SERIES = 12
_MARKS = "soD^vPX<>ph*"
_COLOURS = (INK, BLUE, ORANGE, GREEN, PINK)
_DASHES = ("-", "--", "-.", ":")
_FILLS: dict[Strength, dict[str, str]] = {
    Strength.PROVED: {},
    Strength.NUMERICAL: {"fillstyle": "left", "markerfacecoloralt": "white"},
    Strength.ESTIMATED: {"markerfacecolor": "white"},
}
_ARROW: dict[str, Any] = {"linestyle": "", "marker": r"$\uparrow$", "markersize": 11, "mew": 0}
_DODGE, _WIDEST_DODGE = 6, 30
"""In points: between two series, and across all of them."""
_LOG_RATIO = 100
_MOST_TICKS = 12


def draw(ax: Axes, series: Mapping[str, Series], *, apart: bool = False) -> None:
    """Draw each bracket as a bar between two marks, and join a series by its upper ends.

    Series that share an x are moved a few points sideways. If each is `apart`, at an x of its own
    that names it, they stay in place and the legend leaves them out.
    """
    step = 0 if apart else min(_DODGE, _WIDEST_DODGE / len(series))
    handles = []
    for index, (label, points) in enumerate(series.items()):
        colour, mark = _COLOURS[index % len(_COLOURS)], _MARKS[index]
        dashes: Any = _DASHES[index % len(_DASHES)]
        place = shifted(ax, ax.transData, right=step * (index - (len(series) - 1) / 2))
        ax.plot(*_trend(points), color=colour, linestyle=dashes, linewidth=1, transform=place)
        _bars(ax, points, place, colour, mark)
        handles.append(Line2D([], [], color=colour, marker=mark, linestyle=dashes, label=label))

    everything = [point for points in series.values() for point in points]
    ends = _ends(everything)
    ax.update_datalim([(x, end.value) for x, end in ends])  # shifted marks do not count themselves
    unbounded = any(bracket.upper == math.inf for _, bracket in everything)
    ax.margins(x=0.08, y=0.14 if unbounded else 0.06)
    ax.grid(axis="y", color="#e6e6e6", linewidth=0.6)
    ax.set_axisbelow(True)
    key = _key({end.strength for _, end in ends}, unbounded)
    legend(ax, key if apart else handles + key)


def number_axis(ax: Axes, values: Sequence[float]) -> None:
    """Make x logarithmic if `values` span decades, with a tick at each if they are few and even."""
    distinct = np.unique(values)
    if logarithmic := spans_decades(values):
        ax.set_xscale("log")
    gaps = np.diff(np.log(distinct) if logarithmic else distinct)
    if (gaps >= gaps.sum() / _MOST_TICKS).all():
        ax.set_xticks(distinct, [f"{value:g}" for value in distinct])
        ax.xaxis.set_minor_locator(NullLocator())
    elif not logarithmic:
        ax.locator_params(axis="x", integer=all(distinct == distinct.round()))


def spans_decades(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) >= _LOG_RATIO * min(values)


def _ends(points: Series) -> list[tuple[float, Bound]]:
    ends = ((x, end) for x, bracket in points for end in (bracket.lower_bound, bracket.upper_bound))
    return [(x, end) for x, end in ends if end.value < math.inf]


def _trend(points: Series) -> tuple[list[float], list[float]]:
    """The upper ends, or the lower ones if it has no other; the median where several share an x."""
    bounded = any(bracket.upper < math.inf for _, bracket in points)
    values: dict[float, list[float]] = {}
    for x, bracket in sorted(points, key=lambda point: point[0]):
        values.setdefault(x, []).append(bracket.upper if bounded else bracket.lower)
    return list(values), [float(np.median(group)) for group in values.values()]


def _bars(ax: Axes, points: Series, place: Transform, colour: str, mark: str) -> None:
    style: dict[str, Any] = {"color": colour, "transform": place}
    bars = [
        corner
        for x, bracket in points
        if bracket.upper < math.inf
        for corner in ((x, bracket.lower), (x, bracket.upper), (x, math.nan))
    ]
    ax.plot(*np.reshape(bars, (-1, 2)).T, linewidth=4, alpha=0.35, solid_capstyle="butt", **style)

    open_ended = [(x, bracket.lower) for x, bracket in points if bracket.upper == math.inf]
    above = shifted(ax, place, up=10)
    ax.plot(*np.reshape(open_ended, (-1, 2)).T, color=colour, transform=above, **_ARROW)
    # Where both ends meet, the weaker one is drawn on top.
    for strength in Strength:
        ends = [(x, end.value) for x, end in _ends(points) if end.strength == strength]
        ax.plot(*np.reshape(ends, (-1, 2)).T, **_mark(mark, strength), **style, zorder=3)


def _mark(mark: str, strength: Strength) -> dict[str, Any]:
    return {"linestyle": "", "marker": mark, "markersize": 6, **_FILLS[strength]}


def _key(strengths: set[Strength], unbounded: bool) -> list[Line2D]:
    key = [
        Line2D([], [], color=GREY, label=f"{strength} end", **_mark("o", strength))
        for strength in Strength
        if strength in strengths
    ]
    return key + [Line2D([], [], color=GREY, label="no upper end", **_ARROW)] * unbounded


_ERROR = "least worst-case error"
_BUDGETS = {"queries": "queries N", "weights": "weights m"}


def regimes(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """The brackets of one `compare`, side by side, with the relations between them.

    Args:
        comparison: What `compare` returns for one pair of budgets.
        ax: The axes to draw in, by default new ones. They are returned.

    Raises:
        TypeError: It is a list. Use `against_queries` or `against_weights`.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> regimes(ja.compare(ja.paper.SingleTask(), 1), ax=Figure().subplots()).get_xlabel()
    'IC_G = A_G (proved)'
    """
    if not isinstance(comparison, Comparison):
        raise TypeError(
            f"comparison must be one result of compare, got {type(comparison).__name__}. "
            "For a list, use against_queries or against_weights."
        )
    ax, names = axes(ax), list(comparison)
    series = {name: [(place, comparison[name])] for place, name in enumerate(names)}
    draw(ax, series, apart=True)
    ax.set_xticks(range(len(names)), names)
    relations = [relation.title for relation in comparison.relations().values()]
    ax.set(xlim=(-0.5, len(names) - 0.5), xlabel=",   ".join(relations), ylabel=_ERROR)
    return _from_zero(ax, [comparison])


def against_queries(comparisons: Iterable[Comparison], *, ax: Axes | None = None) -> Axes:
    """Each regime's bracket against N, from `compare(family, queries=[...])`.

    Args:
        comparisons: The list that `compare` returns.
        ax: The axes to draw in, by default new ones. They are returned.

    Raises:
        TypeError: It is not a list of comparisons.
        ValueError: They differ in their weights.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> curve = ja.compare(ja.paper.SingleTask(), [1, 2])
    >>> against_queries(curve, ax=Figure().subplots()).get_xlabel()
    'queries N'
    """
    return _against(comparisons, "queries", "weights", ax)


def against_weights(comparisons: Iterable[Comparison], *, ax: Axes | None = None) -> Axes:
    """Each regime's bracket against m, from `compare(family, queries=N, weights=[...])`.

    Args:
        comparisons: The list that `compare` returns.
        ax: The axes to draw in, by default new ones. They are returned.

    Raises:
        TypeError: It is not a list of comparisons.
        ValueError: They differ in their queries, or have no weight budget.

    >>> import jaxadapt as ja
    >>> from matplotlib.figure import Figure
    >>> curve = ja.compare(ja.paper.SingleTask(), 1, [16, 32])
    >>> against_weights(curve, ax=Figure().subplots()).get_xlabel()
    'weights m, with 1 queries'
    """
    return _against(comparisons, "weights", "queries", ax)


def _against(
    comparisons: Iterable[Comparison],
    varied: Literal["queries", "weights"],
    fixed: Literal["queries", "weights"],
    ax: Axes | None,
) -> Axes:
    several = isinstance(comparisons, Iterable) and not isinstance(comparisons, Comparison)
    found = list(comparisons) if several else [comparisons]
    listed = [comparison for comparison in found if isinstance(comparison, Comparison)]
    if not listed or len(listed) < len(found):
        raise TypeError(f"comparisons must be the list that compare(..., {varied}=[...]) returns")
    budgets = [getattr(comparison, varied) for comparison in listed]
    if None in budgets:
        raise ValueError("comparisons must have a weight budget: pass weights=[...] to compare")
    if len(others := {getattr(comparison, fixed) for comparison in listed}) > 1:
        raise ValueError(
            f"comparisons must share one budget of {fixed}, got {sorted(others, key=str)}. "
            f"Keep those with c.{fixed} == {getattr(listed[0], fixed)}, say."
        )

    ax = axes(ax)
    series: dict[str, Series] = {
        name: [(budget, c[name]) for budget, c in zip(budgets, listed, strict=True)]
        for name in listed[0]
    }
    number_axis(ax, budgets)
    draw(ax, series)
    (other,) = others
    held = "" if other is None else f", with {other} {fixed}"
    ax.set(xlabel=_BUDGETS[varied] + held, ylabel=_ERROR)
    return _from_zero(ax, listed)


def _from_zero(ax: Axes, comparisons: list[Comparison]) -> Axes:
    """Show 0 and a fair share of the family's range, or rounding would look like a difference."""
    height = max(comparison.scale for comparison in comparisons) or 1
    ax.update_datalim([(1, 0), (1, height / 100)], updatex=False)
    ax.autoscale(axis="y")
    return ax
