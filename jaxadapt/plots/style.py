"""What all pictures share. No matplotlib setting is ever changed."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation, Transform

INK, GREY = "#1a1a1a", "#8c8c8c"
BLUE, ORANGE, GREEN, PINK = "#0072b2", "#d55e00", "#009e73", "#b8578f"
"""After Okabe and Ito's palette, which colour-blind readers can tell apart."""

QUERY: dict[str, Any] = {"color": INK, "markerfacecolor": "white", "markersize": 5.5, "zorder": 5}

WIDE, SQUARE = (6.4, 3.8), (5.2, 5.0)
"""Sizes of a new figure, in inches."""

_LEGEND_CHARACTERS_AN_INCH = 17
_LEGEND_KEY_CHARACTERS = 7
_AXIS_LABEL_POINTS = 22


def axes(ax: Axes | None, size: tuple[float, float] = WIDE) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot  # it picks a backend, which given axes do not need

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """`text` in the form that matplotlib shows as it is, never as a formula."""
    return str(text).replace("$", r"\$")


def shifted(ax: Axes, transform: Transform, right: float = 0, up: float = 0) -> Transform:
    """`transform`, then a shift in points."""
    return transform + ScaledTranslation(right / 72, up / 72, ax.figure.dpi_scale_trans)


def legend(ax: Axes, handles: Sequence[Artist] = ()) -> None:
    """A legend under the axes, where it hides no data, of `handles` or of all that has a label."""
    handles = handles or ax.get_legend_handles_labels()[0]
    room = ax.bbox.width / ax.figure.dpi * _LEGEND_CHARACTERS_AN_INCH
    widths = [len(str(handle.get_label())) + _LEGEND_KEY_CHARACTERS for handle in handles]
    columns = len(handles) if sum(widths) <= room else max(int(room // max(widths)), 1)
    ticks = max((label.get_window_extent().height for label in ax.get_xticklabels()), default=0)
    place: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": shifted(
            ax, ax.transAxes, up=-ticks * 72 / ax.figure.dpi - _AXIS_LABEL_POINTS
        ),
    }
    ax.legend(handles=handles, ncols=columns, frameon=False, fontsize=9, columnspacing=1.2, **place)
