"""The cubical-path family, equation (6), and its adversary."""

import copy
from collections.abc import Iterable, Mapping
from itertools import count, islice

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, Lookalikes, RegimeName
from jaxadapt.core.learners import Agent, Learner
from jaxadapt.core.rollout import Dialogue
from jaxadapt.core.spaces import Box, Integers
from jaxadapt.nets.building import NetworkTooLarge
from jaxadapt.paper import path_learners
from jaxadapt.paper.path_learners import Cubes
from jaxadapt.paper.single import midrange_lemma
from jaxadapt.runtime.arguments import Floats, Indices, number_between, whole_number
from jaxadapt.runtime.clock import OutOfTime
from jaxadapt.runtime.precision import Precision, require_bits
from jaxadapt.runtime.tracing import run

Fork = tuple[list[int], list[int]]
"""The path to a cube, and two of its children whose interiors hold no query."""


class CubicalPath(Family):
    """The sum of the bumps on `depth` nested dyadic cubes in [0, 1]^dim, equation (6).

    A task is `depth` child indices, where bit i selects the upper half of axis i.

    Args:
        dim: The dimension d, from 1 to 24.
        depth: The number of cubes L, from 1 to 52.
        eta: The half-width of a bump's plateau, as a share of its cube's side, below 1/2.

    Raises:
        ValueError: An argument is out of range.

    >>> float(CubicalPath(dim=1, depth=2)([0, 1], [0.375]))
    2.0
    """

    def __init__(self, dim: int, depth: int, eta: float = 0.25) -> None:
        self.dim, self.depth = whole_number("dim", dim, 1, 24), whole_number("depth", depth, 1, 52)
        self.eta = number_between("eta", eta, 0, 0.5)
        self.cubes = Cubes(self.dim, self.depth, self.eta)
        self._agents: dict[tuple[int, bool], Agent | None] = {}
        unit_cube = Box(np.zeros(self.dim), np.ones(self.dim))
        super().__init__(self._sum_of_bumps, Integers(self.cubes.children, self.depth), unit_cube)

    def _sum_of_bumps(self, path: jax.Array, x: jax.Array) -> ArrayLike:
        require_bits(x, self.depth, repr(self))
        centres = self.cubes.centres(path)
        return sum(self.cubes.bump(n + 1, centres[n], x) for n in range(self.depth))

    def adversary(self, learner: Learner) -> Lookalikes | None:
        return _lookalikes(self, self.cubes, learner)

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        """The agent that finds the most levels, and if that is too large, the best that fits."""
        levels = self.cubes.levels_found(queries, adaptive=True)
        known: dict[str, Learner] = {}
        designs = [(False, self.depth)] * (queries >= self.cubes.children * self.depth)
        for frugal, found in designs + [(True, found) for found in range(levels, 0, -1)]:
            if not (agent := self._agent(found, frugal=frugal)):
                continue
            fits = weights is None or (agent.size or 0) <= weights
            if fits or not known:
                known[f"frugal agent for {found} levels" if frugal else "path agent"] = agent
            if fits:
                break
        return known

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        yield midrange_lemma(self.dim, highest=self.depth)
        for regime in RegimeName.IC_G, RegimeName.A_G:
            adaptive = regime.adaptive
            lower, upper = self.cubes.best_error(queries, adaptive=adaptive)
            levels = self.cubes.levels_found(queries, adaptive=adaptive)
            reason = (
                f"the staircase: {queries} {'adaptive' if adaptive else 'fixed'} queries "
                f"determine {levels} of {self.depth} levels"
            )
            learner: Learner | None
            if adaptive and levels:
                learner = self._agent(levels, frugal=True)
            else:
                learner = path_learners.covering_learner(self.cubes, levels)
            yield Lemma(regime, "lower", Bound(lower, Strength.PROVED, reason))
            yield Lemma(regime, "upper", Bound(upper, Strength.PROVED, reason), learner)

    def _agent(self, levels: int, *, frugal: bool) -> Agent | None:
        """None if it is too large, or time ran out. Building may take seconds, so it is cached."""
        if (key := (levels, frugal)) not in self._agents:
            try:
                agent = path_learners.descending_agent(self.cubes, levels, frugal=frugal)
            except NetworkTooLarge:
                agent = None
            except OutOfTime:
                return None
            self._agents[key] = agent
        # A shallow copy, since `compare` would not measure the very learner that a lemma names.
        return copy.copy(self._agents[key])

    def __repr__(self) -> str:
        return f"CubicalPath(dim={self.dim}, depth={self.depth}, eta={self.eta})"


def path_agent(family: CubicalPath, *, frugal: bool = False) -> Agent:
    """The agent of Theorem 4.1(i), which reconstructs every path with ReLU networks.

    Args:
        family: The cubical path to learn.
        frugal: Skip each cube's last child, which takes (2^d - 1) L queries in place of 2^d L.

    Returns:
        An `Agent` whose error is 0.

    Raises:
        ValueError: It would take over 1,024 queries, or too large a network.

    >>> path_agent(CubicalPath(dim=2, depth=2), frugal=True).budget
    6
    """
    if not isinstance(family, CubicalPath):
        raise TypeError(f"family must be a CubicalPath, got {family!r}")
    return path_learners.descending_agent(family.cubes, family.depth, frugal=frugal)


def _lookalikes(family: Family, cubes: Cubes, learner: Learner) -> Lookalikes:
    adaptive = isinstance(learner, Agent) and learner.budget > 1
    with Precision.host().active():
        dialogue = Dialogue.of(family, learner)
        fork = (
            _fork_against_agent(cubes, dialogue)
            if adaptive
            else _fork_against_points(cubes, dialogue.opening)
        )
    if fork is None:
        path = _completed(cubes, [])
        identified = Bound(0, Strength.PROVED, "these queries enter all but one child of each cube")
        return Lookalikes((path, path), np.zeros(cubes.dim), None if adaptive else identified)

    prefix, children = fork
    first, second = (_completed(cubes, [*prefix, child]) for child in children)
    centre, side = cubes.centres(first)[len(prefix)], 0.5 ** (len(prefix) + 1)
    # A zigzag path closes in on the point a third of the way across, where its bumps stack.
    gaps = [
        (cubes.exact_value(first, x) - cubes.exact_value(second, x), x)
        for x in (centre, centre - side / 6)
    ]
    gap, x = max(gaps, key=lambda pair: pair[0])
    half = float(gap / 2)
    half = np.nextafter(half, 0) if half > gap / 2 else half
    if not adaptive:
        reason = f"no query enters either of two sibling cubes at level {len(prefix) + 1}"
        return Lookalikes((first, second), x, Bound(half, Strength.PROVED, reason))
    # An agent's queries are known only as floats. What holds for every agent is the staircase.
    proved = half <= cubes.best_error(learner.budget, adaptive=True)[0]
    reason = f"the staircase: each of {learner.budget} adaptive queries rules out one child at most"
    return Lookalikes((first, second), x, Bound(half, Strength.PROVED, reason) if proved else None)


def _completed(cubes: Cubes, prefix: list[int]) -> Indices:
    zigzag = [0, cubes.children - 1] * cubes.depth
    return np.array([*prefix, *zigzag][: cubes.depth])


def _own_paths(cubes: Cubes, points: Floats) -> Indices:
    """The child that holds each point at each level, or -1 once it is on a face or outside."""
    scaled = points[:, None, :] * 2.0 ** np.arange(1, cubes.depth + 1)[:, None]
    cells = np.floor(scaled)
    interior = ((scaled != cells) & ((points > 0) & (points < 1))[:, None]).all(axis=-1)
    return np.where(interior, cells % 2 @ 2.0 ** np.arange(cubes.dim), -1).astype(np.int64)


def _two_not_in(taken: set[int]) -> list[int]:
    return list(islice((child for child in count() if child not in taken), 2))


def _fork_against_points(cubes: Cubes, points: Floats) -> Fork | None:
    """The highest fork that fixed queries leave open. It is met before the cubes outnumber them."""
    paths, numbers = _own_paths(cubes, points), np.zeros(len(points), np.int64)
    for level in range(cubes.depth):
        inside = paths[:, level] >= 0
        paths, numbers = paths[inside], numbers[inside] << cubes.dim | paths[inside, level]
        parents, children = np.divmod(np.unique(numbers), cubes.children)
        entered = np.bincount(parents, minlength=cubes.children**level)
        if entered[parent := int(entered.argmin())] <= cubes.children - 2:
            prefix = [parent >> cubes.dim * up & cubes.children - 1 for up in range(level)][::-1]
            return prefix, _two_not_in(set(children[parents == parent].tolist()))
    return None


def _fork_against_agent(cubes: Cubes, dialogue: Dialogue) -> Fork | None:
    """A resisting oracle: rule out each child that is queried, and go down when one is left."""
    prefix: list[int] = []
    ruled_out: set[int] = set()
    task, paths = None, np.zeros((0, 0), np.int64)
    for step in range(dialogue.budget):
        # Any task that agrees with the answers so far leads to the same next query.
        if task is None:
            task = _completed(cubes, [*prefix, _two_not_in(ruled_out)[1]])
            paths = _own_paths(cubes, run(dialogue, task)[1])
        *above, child = paths[step, : len(prefix) + 1].tolist()
        if above != prefix or child < 0:
            continue
        ruled_out.add(child)
        task = None if child == task[len(prefix)] else task
        if len(ruled_out) == cubes.children - 1:
            prefix, ruled_out = [*prefix, _two_not_in(ruled_out)[0]], set()
            if len(prefix) == cubes.depth:
                return None
    return prefix, _two_not_in(ruled_out)
