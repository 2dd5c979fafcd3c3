"""The three figures of *Adaptivity Under Realizability Constraints*, drawn from its families."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from jaxadapt.paper.address_spike import AddressSpike
from jaxadapt.paper.cubical_path import CubicalPath
from jaxadapt.paper.hard import Tent
from jaxadapt.paper.pointed_value import PointedValue
from jaxadapt.plots import tasks
from jaxadapt.plots.slices import Slice
from jaxadapt.plots.style import BLUE, ORANGE, axes, legend
from jaxadapt.runtime.arguments import PyTree

_QUERIES, _HARD = 6, Tent(12)


def cubical_path(*, ax: Axes | None = None) -> Axes:
    """Figure 1: a task of the cubical-path family with d = 2 and L = 3, and its nested cubes.

    Args:
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> from matplotlib.figure import Figure
    >>> cubical_path(ax=Figure().subplots()).get_title()
    'Cubical path: nested bumps'
    """
    family, path = CubicalPath(dim=2, depth=3), np.array([1, 2, 1])
    ax = tasks.task(family, path, ax=ax)
    dashes = ("-", "--", ":")
    for level, centre in enumerate(family.cubes.centres(path), start=1):
        side = 0.5**level
        cube = Rectangle(tuple(centre - side / 2), side, side, fill=False, color=ORANGE)
        cube.set(linestyle=dashes[level - 1], linewidth=1.8, label=f"$Q^{{({level})}}$")
        ax.add_patch(cube).set(clip_on=False, zorder=3)
    ax.set(title="Cubical path: nested bumps", xlim=(0, 1), ylim=(0, 1))
    ax.set(xticks=np.linspace(0, 1, 5), yticks=np.linspace(0, 1, 5))
    legend(ax)
    return ax


def pointed_value(*, ax: Axes | None = None) -> Axes:
    """Figure 2: a task of the pointed-value family with N = 6.

    Args:
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> from matplotlib.figure import Figure
    >>> pointed_value(ax=Figure().subplots()).get_title()
    'Pointed value: an easy address, a hard height'
    """
    family, address = PointedValue(_QUERIES, _HARD), 0.82
    task = {"s": np.array([0.35, 0.6, 0.25, 0.5]), "address": address}
    heights = ["q^*", *(f"s_{n}" for n in range(2, _QUERIES)), "g(s)"]
    ax = _hats(axes(ax), family, task, address, "q^*", heights)
    _arrow(ax, (0.025, address + 0.05), (address - 0.02, 0.03), "the first height\nis the address")
    ax.set_title("Pointed value: an easy address, a hard height")
    return ax


def address_spike(*, ax: Axes | None = None) -> Axes:
    """Figure 3: a task of the address-spike family with N = 6.

    Args:
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> from matplotlib.figure import Figure
    >>> address_spike(ax=Figure().subplots()).get_title()
    'Address spike: a hard address, a hidden bit'
    """
    family, s = AddressSpike(_QUERIES, _HARD), np.array([0.45, 0.7, 0.3, 0.6, 0.4])
    address = float(family.address(s))
    heights = [*(f"s_{n}" for n in range(1, _QUERIES)), r"\beta"]
    ax = _hats(axes(ax), family, {"s": s, "bit": 1}, address, "q^*(s)", heights)
    ax.plot([0, 0, 0.4, 0.4], [0.8, 0.84, 0.84, 0.8], color=BLUE, linewidth=1)
    _arrow(ax, (0.4, 0.84), (address - 0.02, 0.03), "the address is a hard\nfunction of s")
    ax.set_title("Address spike: a hard address, a hidden bit")
    return ax


def _hats(
    ax: Axes,
    family: PointedValue | AddressSpike,
    task: PyTree,
    address: float,
    address_name: str,
    heights: Sequence[str],
) -> Axes:
    """The task, with each hat's height named above it and its centre below."""
    nodes = family.hats.nodes
    centres = np.append(nodes[:-1], address)
    view = Slice.of(family.domain, landmarks=centres)
    values, inputs = view.target(family, task), view.ticks[0]
    ax.axvspan(2 / 3, 1, color="#f0f0f0")
    tasks.curve(ax, view, values, "task")
    moving = abs(inputs - address) <= family.delta
    ax.fill_between(inputs[moving], values[moving], color=ORANGE, alpha=0.6, linewidth=0)
    for centre, name in zip(centres, heights, strict=True):
        top = (centre, float(np.interp(centre, inputs, values)))
        ax.annotate(f"${name}$", top, (0, 4), textcoords="offset points", ha="center")
    names = [*(f"$q_{n}$" for n in range(1, len(nodes) + 1)), "2/3", f"${address_name}$", "1"]
    ax.set_xticks([*nodes, 2 / 3, address, 1], names)
    ax.set(ylim=(-0.03, 1.15), ylabel="task")
    return ax


def _arrow(ax: Axes, start: tuple[float, float], end: tuple[float, float], text: str) -> None:
    bend = {"arrowstyle": "->", "color": BLUE, "connectionstyle": "arc3,rad=-0.3"}
    ax.annotate("", end, start, arrowprops=bend)
    ax.text(0.42, 0.98, text, color=BLUE, fontsize=9, ha="center", va="center")
