"""The regimes' brackets, at one budget and against a budget."""

from collections.abc import Iterable
from typing import Literal

from matplotlib.axes import Axes

from jaxadapt.core.family import REGIMES
from jaxadapt.plots import brackets
from jaxadapt.plots.style import axes
from jaxadapt.regimes.comparison import Comparison

_ERROR = "least worst-case error"
_BUDGETS = {"queries": "queries N", "weights": "weights m"}


def regimes(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """The brackets of one `compare`, side by side, with the relations between them."""
    if not isinstance(comparison, Comparison):
        raise TypeError(
            f"comparison must be one result of compare, got {type(comparison).__name__}. "
            "For a list, use against_queries or against_weights."
        )
    ax, names = axes(ax), list(comparison)
    series = {name: [(place, comparison[name])] for place, name in enumerate(names)}
    brackets.draw(ax, series, apart=True)
    ax.set_xticks(range(len(names)), names)
    relations = [
        f"{first} {relation.symbol} {second}" + f" ({relation.strength})" * (relation.symbol != "?")
        for first, second, relation in zip(
            names[::2], names[1::2], comparison.relations().values(), strict=True
        )
    ]
    ax.set(xlim=(-0.5, len(names) - 0.5), xlabel=",   ".join(relations), ylabel=_ERROR)
    return _from_zero(ax, [comparison])


def against_queries(comparisons: Iterable[Comparison], *, ax: Axes | None = None) -> Axes:
    """Each regime's bracket against N, from `compare(family, queries=[...])`."""
    return _against(comparisons, "queries", "weights", ax)


def against_weights(comparisons: Iterable[Comparison], *, ax: Axes | None = None) -> Axes:
    """Each regime's bracket against m, from `compare(family, queries=N, weights=[...])`."""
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
    series: dict[str, brackets.Series] = {
        name: [(budget, c[name]) for budget, c in zip(budgets, listed, strict=True)]
        for name in REGIMES
        if name in listed[0]
    }
    brackets.number_axis(ax, budgets)
    brackets.draw(ax, series)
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
