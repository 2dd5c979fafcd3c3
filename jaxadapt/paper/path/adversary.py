"""Two paths that part in cubes where a learner never looks."""

from itertools import count, islice

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lookalikes
from jaxadapt.core.learners import Agent, Learner
from jaxadapt.core.rollout import Dialogue
from jaxadapt.paper.path.cubes import Cubes
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import run

Fork = tuple[list[int], list[int]]
"""The path to a cube, and two of its children whose interiors hold no query."""


def lookalikes(family: Family, cubes: Cubes, learner: Learner) -> Lookalikes:
    adaptive = isinstance(learner, Agent) and learner.budget > 1
    with Precision.host().active():
        dialogue = Dialogue.of(family, learner)
        fork = _outplayed(cubes, dialogue) if adaptive else _overlooked(cubes, dialogue.opening)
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


def _completed(cubes: Cubes, prefix: list[int]) -> np.ndarray:
    zigzag = [0, cubes.children - 1] * cubes.depth
    return np.array([*prefix, *zigzag][: cubes.depth])


def _own_paths(cubes: Cubes, points: Floats) -> np.ndarray:
    """The child that holds each point at each level, or -1 once it is on a face or outside."""
    scaled = points[:, None, :] * 2.0 ** np.arange(1, cubes.depth + 1)[:, None]
    cells = np.floor(scaled)
    interior = ((scaled != cells) & ((points > 0) & (points < 1))[:, None]).all(axis=-1)
    return np.where(interior, cells % 2 @ 2.0 ** np.arange(cubes.dim), -1).astype(np.int64)


def _two_not_in(taken: set[int]) -> list[int]:
    return list(islice((child for child in count() if child not in taken), 2))


def _overlooked(cubes: Cubes, points: Floats) -> Fork | None:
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


def _outplayed(cubes: Cubes, dialogue: Dialogue) -> Fork | None:
    """Answer each query as if the path went elsewhere; go down when one child is left."""
    prefix: list[int] = []
    ruled_out: set[int] = set()
    task, paths = None, np.zeros(0)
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
