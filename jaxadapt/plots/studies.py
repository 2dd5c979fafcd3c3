"""A study's results: each run's bracket against one of the settings."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from jaxadapt.core.bounds import Bound, Bracket
from jaxadapt.core.family import REGIMES
from jaxadapt.plots import brackets
from jaxadapt.plots.style import axes, literal
from jaxadapt.study.config import columns as columns_of
from jaxadapt.study.journal import read

Run = Mapping[str, Any]

_TABLES = ("family", "learner", "measure")
_MOST_NAMES = 16


def study(
    results: Iterable[Run] | str | os.PathLike[str],
    x: str | None = None,
    *,
    where: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each run's bracket against one setting.

    Each combination of the other settings is a series, except that seeds share one.

    Args:
        results: A study, its results file, or the records from `study.read`.
        x: A column, such as "learner.eps". By default the setting with the most values, numbers
            first.
        where: Keep only the runs whose columns have these values.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: No finished run is left, a column is unknown, or there are over 12 series.

    >>> from matplotlib.figure import Figure
    >>> run = {"status": "ok", "measure": "sweep", "upper": None}
    >>> run |= {"lower_strength": "numerical", "upper_strength": "estimated"}
    >>> runs = [run | {"id": n, "learner.width": n, "lower": 1 / n} for n in (1, 2, 4)]
    >>> study(runs, ax=Figure().subplots()).get_xlabel()
    'learner.width'
    """
    runs = _selected(_runs(results), where or {})
    finished = [run for run in runs if run["status"] == "ok"]
    if not finished:
        raise ValueError(f"results must hold a finished run, but all {len(runs)} failed")
    x = _default_column(finished) if x is None else _column("x", x, finished)
    shown = [run for run in finished if run.get(x) is not None]
    values = [run[x] for run in shown]
    numeric = all(map(_is_number, values))
    names = list(dict.fromkeys(map(str, values)))
    series = _series(shown, x, values if numeric else [names.index(str(v)) for v in values])

    ax = axes(ax)
    if numeric:
        brackets.number_axis(ax, values)
    else:
        _name_axis(ax, names)
    ends = [end for points in series.values() for _, b in points for end in (b.lower, b.upper)]
    if brackets.spans_decades([end for end in ends if end < math.inf]):
        ax.set_yscale("log")
    brackets.draw(ax, series)
    ax.set(xlabel=literal(x), ylabel="worst-case error")
    left_out = {"failed": len(runs) - len(finished), f"without {x}": len(finished) - len(shown)}
    if notes := [f"{count} {why}" for why, count in left_out.items() if count]:
        ax.set_title(literal(f"runs not shown: {', '.join(notes)}"), loc="right", fontsize=9)
    return ax


def _name_axis(ax: Axes, names: list[str]) -> None:
    """Names slant if they would not fit side by side, and of very many only some are written."""
    places = range(0, len(names), math.ceil(len(names) / _MOST_NAMES))
    ax.set_xticks(places, [literal(names[place]) for place in places])
    widest = max(label.get_window_extent().width for label in ax.get_xticklabels())
    if widest * len(places) > ax.bbox.width:
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor", fontsize=8)


def _runs(results: Iterable[Run] | str | os.PathLike[str]) -> list[Run]:
    """The last record of each run, which is the one that counts."""
    records = read(results) if isinstance(results, str | os.PathLike) else results
    listed = list(records) if isinstance(records, Iterable) else [records]
    if not all(isinstance(run, Mapping) and {"id", "status"} <= run.keys() for run in listed):
        raise TypeError("results must be a study's results file, or records as study.read gives")
    if not listed:
        raise ValueError("results must hold at least one run")
    latest = {run["id"]: run for run in listed}.values()
    # A line that is older than an option has no column for it.
    return [{**columns_of(run.get("settings", {})), **run} for run in latest]


def _selected(runs: list[Run], where: Mapping[str, Any]) -> list[Run]:
    for column, value in where.items():
        _column("where", column, runs)
        if not (kept := [run for run in runs if run.get(column) == value]):
            found = list(dict.fromkeys(str(run.get(column)) for run in runs))
            raise ValueError(f"where keeps no run: {column} is never {value!r}, only {found}")
        runs = kept
    return runs


def _column(argument: str, name: str, runs: list[Run]) -> str:
    if all(run.get(name) is None for run in runs):
        raise ValueError(f"{argument} must name a column, such as {_settings(runs)}, got {name!r}")
    return name


def _settings(runs: list[Run]) -> list[str]:
    columns = dict.fromkeys(column for run in runs for column in run)
    return [column for column in columns if column.split(".")[0] in _TABLES]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_seed(column: str) -> bool:
    return column.endswith(".seed")


def _count(runs: list[Run], columns: Sequence[str]) -> int:
    """How many combinations of values the runs have in these columns."""
    return len({tuple(str(run.get(column)) for column in columns) for run in runs})


def _default_column(runs: list[Run]) -> str:
    def merit(column: str) -> tuple[bool, bool, bool, int]:
        count, numeric = _count(runs, [column]), all(_is_number(run[column]) for run in runs)
        return count > 1, not _is_seed(column), numeric and count > 1, count

    shared = [name for name in _settings(runs) if all(run.get(name) is not None for run in runs)]
    return max(shared, key=merit)


def _series_columns(runs: list[Run], x: str) -> list[str]:
    """The settings that tell series apart, without those that follow from the others."""
    kept = [table for table in _TABLES if table != x and _count(runs, [table]) > 1]
    for column in _settings(runs):
        if not _is_seed(column) and _count(runs, [x, *kept, column]) > _count(runs, [x, *kept]):
            kept.append(column)
    return kept


def _series(runs: list[Run], x: str, places: list[float]) -> dict[str, brackets.Series]:
    columns = _series_columns(runs, x)
    series: dict[str, list[tuple[float, Bracket]]] = {}
    for run, place in zip(runs, places, strict=True):
        words = [f"{name} = {run[name]}" for name in columns if run.get(name) is not None]
        regimes = {f"{name}.": [name] for name in REGIMES if f"{name}.lower" in run}
        for prefix, regime in (regimes or {"": []}).items():
            label = literal(", ".join(words + regime) or run["measure"])
            series.setdefault(label, []).append((place, _bracket(run, prefix)))
    if len(series) > brackets.MAX_SERIES:
        raise ValueError(
            f"results has {len(series)} series, and a picture holds {brackets.MAX_SERIES}. "
            f"Fix some of {columns} with where="
        )
    return dict(series)


def _bracket(run: Run, prefix: str) -> Bracket:
    def end(name: str) -> Bound:
        value = run[prefix + name]
        return Bound(math.inf if value is None else value, run[f"{prefix}{name}_strength"], "")

    return Bracket(end("lower"), end("upper"))
