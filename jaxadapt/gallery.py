"""Classical families, written with the public names only. Copy one to start your own.

Tasks always range over a box. A constraint is stated by mapping the box onto the constrained set:
sorting gives ordered values, summing gives bounded slopes, and shrinking gives a ball.
"""

from numbers import Real

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import Box, Family, Integers

__all__ = [
    "linear",
    "lipschitz",
    "monotone",
    "ramps",
    "sinusoids",
    "sparse_linear",
    "spikes",
    "thresholds",
]

_MOST = 4096


def thresholds(count: int | None = None) -> Family:
    """Steps from 0 to 1 on [0, 1], at any place, or in the middle of one of `count` equal cells.

    `count` steps take ceil(log2(count)) adaptive queries, or `count - 1` fixed ones. With any place
    allowed, no finite number of queries beats an error of 1/2.

    Args:
        count: The number of cells, or None for any place.

    Returns:
        A `Family` whose task is the cell's index, or the place.

    Raises:
        ValueError: `count` is below 1.

    >>> float(thresholds(16)(3, 0.25))
    1.0
    """
    if count is None:
        return Family(lambda place, x: jnp.where(x >= place, 1.0, 0.0), Box(0, 1), Box(0, 1))
    cells = Integers(count)
    return Family(lambda cell, x: jnp.where(x * count >= cell + 0.5, 1.0, 0.0), cells, Box(0, 1))


def ramps(slope: float = 16) -> Family:
    """Ramps from 0 to 1 on [0, 1], centred anywhere. One query on the ramp reveals the task.

    At slope 16, four fixed queries err by 1/2 and four adaptive ones by 1/32.

    Args:
        slope: How steeply they rise.

    Returns:
        A `Family` whose task is the ramp's centre.

    Raises:
        ValueError: `slope` is not a positive number.

    >>> float(ramps(4)(0.5, 0.5625))
    0.75
    """
    if not (isinstance(slope, Real) and 0 < float(slope) < np.inf):
        raise ValueError(f"slope must be a positive number, got {slope!r}")
    return Family(lambda a, x: jnp.clip(slope * (x - a) + 0.5, 0, 1), Box(0, 1), Box(0, 1))


def spikes(count: int = 8) -> Family:
    """A flat-topped spike of height 1 in one of `count` equal cells of [0, 1].

    A miss rules out one cell, so it takes `count - 1` queries, adaptive or not.

    Args:
        count: The number of cells.

    Returns:
        A `Family` whose task is the cell's index.

    Raises:
        ValueError: `count` is below 1.

    >>> float(spikes(4)(1, 0.375)), float(spikes(4)(2, 0.375))
    (1.0, 0.0)
    """

    def spike(cell: Array, x: Array) -> Array:
        return jnp.clip(2 - 4 * abs(x * count - cell - 0.5), 0, 1)

    return Family(spike, Integers(count), Box(0, 1))


def lipschitz(pieces: int = 45) -> Family:
    """Functions on [0, 1] with f(0) = 0 and a slope in [-1, 1] on each of `pieces` equal cells.

    The family is convex and symmetric, so adaptivity cannot help. When 2N + 1 divides `pieces`, the
    best error with N queries is 1 / (2N + 1), as for all Lipschitz functions.

    Args:
        pieces: The number of cells, from 1 to 4,096.

    Returns:
        A `Family` whose task is the vector of slopes.

    Raises:
        ValueError: `pieces` is out of range.

    >>> float(lipschitz(2)([1.0, -1.0], 0.75))
    0.25
    """
    slopes = _cube("pieces", pieces)

    def integral(slopes: Array, x: Array) -> Array:
        return slopes @ jnp.clip(x * pieces - np.arange(pieces), 0, 1) / pieces

    return Family(integral, slopes, Box(0, 1))


def monotone(steps: int = 4) -> Family:
    """Rising functions on [0, 1]: linear between `steps` ordered breakpoints, from 0 to 1.

    The function reaches k / (steps + 1) at the k-th breakpoint. Sorting the task orders them.

    Args:
        steps: The number of breakpoints, from 1 to 4,096.

    Returns:
        A `Family` whose task is the breakpoints, in any order.

    Raises:
        ValueError: `steps` is out of range.

    >>> float(monotone(1)([0.25], 0.25))
    0.5
    """
    places = Box(0, _cube("steps", steps).upper)
    levels = np.linspace(0, 1, steps + 2)

    def interpolant(places: Array, x: Array) -> Array:
        return jnp.interp(x, jnp.concatenate([jnp.zeros(1), jnp.sort(places), jnp.ones(1)]), levels)

    return Family(interpolant, places, Box(0, 1))


def sinusoids() -> Family:
    """Waves a sin(w x + p) on [0, 1], with a in [1/2, 1], w in [pi, 4 pi] and any phase p.

    Returns:
        A `Family` whose task is a dict of "amplitude", "frequency" and "phase".

    >>> float(sinusoids()({"amplitude": 0.5, "frequency": np.pi, "phase": 0.0}, 0.5))
    0.5
    """

    def wave(task: dict[str, Array], x: Array) -> Array:
        return task["amplitude"] * jnp.sin(task["frequency"] * x + task["phase"])

    tasks = {
        "amplitude": Box(0.5, 1),
        "frequency": Box(np.pi, 4 * np.pi),
        "phase": Box(-np.pi, np.pi),
    }
    return Family(wave, tasks, Box(0, 1))


def linear(dim: int = 4) -> Family:
    """The functions x -> w . x, with w and x in the unit ball.

    Fewer than `dim` queries leave a direction unseen and an error of 1, adaptive or not.

    Args:
        dim: The dimension, from 1 to 4,096.

    Returns:
        A `Family` whose tasks and inputs lie in [-1, 1]^dim, and are projected onto the ball.

    Raises:
        ValueError: `dim` is out of range.

    >>> float(linear(2)([0.5, 0.0], [0.5, 0.5]))
    0.25
    """
    cube = _cube("dim", dim)
    return Family(lambda w, x: _into_ball(w) @ _into_ball(x), cube, cube)


def sparse_linear(dim: int = 6, nonzeros: int = 1) -> Family:
    """The functions x -> w . x on [-1, 1]^dim, where w is a sum of `nonzeros` weighted axes.

    2 * `nonzeros` fixed queries in general position identify w, however large `dim` is.

    Args:
        dim: The dimension, from 1 to 4,096.
        nonzeros: The number of axes in the sum, likewise.

    Returns:
        A `Family` whose task is a dict of "axes" and their "weights", in [-1, 1].

    Raises:
        ValueError: An argument is out of range.

    >>> float(sparse_linear(3)({"axes": [2], "weights": [0.5]}, [0.0, 0.0, 1.0]))
    0.5
    """
    cube, weights = _cube("dim", dim), _cube("nonzeros", nonzeros)
    tasks = {"axes": Integers(dim, weights.shape), "weights": weights}
    return Family(lambda task, x: task["weights"] @ x[task["axes"]], tasks, cube)


def _into_ball(point: Array) -> Array:
    """The nearest point of the unit ball. Unlike `norm`, this form has a derivative at 0."""
    return point / jnp.sqrt(jnp.maximum(point @ point, 1))


def _cube(name: str, dim: int) -> Box:
    if isinstance(dim, bool) or not isinstance(dim, int | np.integer):
        raise TypeError(f"{name} must be a whole number, got {dim!r}")
    if not 1 <= dim <= _MOST:
        raise ValueError(f"{name} must be from 1 to {_MOST:,}, got {dim:,}")
    return Box(-np.ones(dim), np.ones(dim))
