"""The pointed-value family, equation (9): adaptivity helps only under a weight budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, Lookalikes
from jaxadapt.core.learners import Agent, Context, InContext, Learner
from jaxadapt.core.spaces import Box
from jaxadapt.nets.building import affine
from jaxadapt.paper.hard import HardFunction, is_onto
from jaxadapt.paper.hats import (
    MAX_QUERIES,
    Formula,
    Hats,
    checked_hard,
    multiplier_each,
    multiplier_free,
    multiplier_shared,
    predictor,
)
from jaxadapt.paper.single import midrange_lemma
from jaxadapt.runtime.arguments import number_between, whole_number

Multipliers = Literal["each", "shared", "none"]

MAX_FOLDS = 24
"""Past this, a product's error is below the rounding of float64."""


class PointedValue(Family):
    """Static hats of heights (address, *s), and one of height `hard(s)` at the address.

    This is equation (9). A task is `{"s": (queries - 2,), "address": ()}`.

    Args:
        queries: The number of hats N, from 3 to 1,024.
        hard: A JAX function from the unit cube to [0, 1], such as a `HardFunction`.

    Raises:
        ValueError: `queries` is out of range, or a sample of `hard` leaves [0, 1].

    >>> from jaxadapt.paper import Tent
    >>> family, task = PointedValue(3, Tent(1)), {"s": [0.25], "address": 0.75}
    >>> float(family(task, 0.0)), float(family(task, 0.75))
    (0.75, 0.5)
    """

    def __init__(self, queries: int, hard: Callable[[jax.Array], Any]) -> None:
        self.queries, self.hard = whole_number("queries", queries, 3, MAX_QUERIES), hard
        self.hats, self._height = Hats(self.queries), checked_hard(hard, self.queries - 2)
        self.delta = self.hats.delta
        tasks = {"s": Box(0, np.ones(self.queries - 2)), "address": Box(2 / 3, 1)}
        super().__init__(self._sum_of_hats, tasks, Box(0, 1))

    def _sum_of_hats(self, task: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
        return self._with_any_height({**task, "height": self._height(task["s"])}, x)

    def _with_any_height(self, task: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
        heights = jnp.append(task["address"], task["s"])
        return self.hats.value(heights, task["address"], task["height"], x)

    def relaxed(self) -> Family:
        """With the hard value a free parameter, a bound holds for every hard function at once."""
        if not isinstance(self.hard, HardFunction):
            return self  # nothing vouches that its values lie in [0, 1]
        return Family(self._with_any_height, {**self.tasks, "height": Box(0, 1)}, self.domain)

    def adversary(self, learner: Learner) -> Lookalikes | None:
        if not isinstance(learner, InContext):
            return None
        points, zeros = learner.points.ravel(), np.zeros(self.queries - 2)
        unvisited, free = self.hats.unvisited(points), self.hats.free_addresses(points)
        if not unvisited:
            task = {"s": zeros, "address": 1.0}
            identified = Bound(0, Strength.PROVED, "these queries read every parameter of a task")
            return Lookalikes((task, task), 0.0, identified)
        if free and (hat := unvisited[-1]):
            raised = np.eye(len(zeros))[hat - 1]
            tasks = {"s": zeros, "address": free[0]}, {"s": raised, "address": free[0]}
            reason = f"no query enters static hat {hat + 1} or the moving hat"
            return Lookalikes(tasks, self.hats.nodes[hat], Bound(0.5, Strength.PROVED, reason))
        if free and free[-1] - free[0] >= self.delta and is_onto(self.hard):
            s = np.append(self.hard.preimage(1), zeros[1:])
            tasks = {"s": s, "address": free[0]}, {"s": s, "address": free[-1]}
            reason = "no query enters the hat that tells the address, or either moving hat"
            return Lookalikes(tasks, free[0], Bound(0.5, Strength.PROVED, reason))
        return None

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        known: dict[str, Learner] = {}
        if queries >= self.queries - 1:
            known["reader of the nodes"] = value_reader(self, min(queries, self.queries))
        if queries >= self.queries and weights is not None:
            fitting = (agent for agent in self._agents(weights) if (agent.size or 0) <= weights)
            if agent := next(fitting, None):
                known["value agent"] = agent
        return known

    def _agents(self, weights: int) -> Iterator[Agent]:
        """The agents that might fit in `weights`, most accurate first."""
        for folds in range(min((weights - 16 * self.queries) // 15, MAX_FOLDS), 0, -1):
            yield value_agent(self, 0.25 ** (folds + 1), multipliers="shared")
        yield value_agent(self, 0.25, multipliers="none")

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        if not self.hats.disjoint:
            return
        if queries >= self.queries - 1:
            reason = "the hats are disjoint, so the answers at the nodes are the task's parameters"
            yield Lemma("IC_G", "upper", Bound(0, Strength.PROVED, reason))
        if not isinstance(self.hard, HardFunction):
            return
        yield midrange_lemma(1, highest=1)
        # The hat that tells the address is at least 2/3 high, so a miss there needs a high g.
        if queries < self.queries - 1 - (not self.hard.onto):
            reason = f"{queries} fixed queries miss one of {self.queries - 1} static hats"
            yield Lemma("IC_G", "lower", Bound(0.5, Strength.PROVED, reason))
        if weights and self.hats.can_dodge(queries) and (why := self.hard.certificate(weights)):
            reason = f"some moving hat avoids all {queries} queries, and {why.evidence}"
            yield Lemma("IC_R", "lower", Bound(0.5, why.strength, reason))

    def __repr__(self) -> str:
        return f"PointedValue({self.queries}, {getattr(self.hard, '__name__', self.hard)})"


def value_reader(family: PointedValue, queries: int | None = None) -> InContext:
    """The learner of Theorem 4.2(i): read the task at the nodes, and compute the hard value.

    Args:
        family: The pointed value to learn.
        queries: How many nodes to read: N, as by default, or N - 1, which is enough.

    Returns:
        An `InContext` whose error is 0. Its predictor is a function, so it has no size.

    >>> from jaxadapt.paper import Tent
    >>> value_reader(PointedValue(3, Tent(4))).points.tolist()
    [0.0, 0.25, 0.5]
    """

    def predict(context: Context, x: jax.Array) -> Any:
        return family.fn({"address": context.y[0], "s": context.y[1 : family.queries - 1]}, x)

    return InContext(family.hats.nodes[:queries], predict)


def value_agent(family: PointedValue, eps: float, *, multipliers: Multipliers = "each") -> Agent:
    """The agent of Theorem 4.2(iv): read the address, query it, and draw the hats with networks.

    Args:
        family: The pointed value to learn.
        eps: The error to stay within. With k folds in a product the error is 4^-(k+1).
        multipliers: The paper has one for "each" hat. One "shared" multiplier takes
            16N + 15k + 3 parameters; "none" takes 9N - 5 and errs by 1/4.

    Returns:
        An `Agent` of ReLU networks with N queries.

    Raises:
        TypeError: `family` is not a `PointedValue`.
        ValueError: `multipliers` is unknown, or cannot reach `eps`.

    >>> from jaxadapt.paper import Tent
    >>> value_agent(PointedValue(3, Tent(4)), eps=0.25, multipliers="none").size
    22
    """
    if not isinstance(family, PointedValue):
        raise TypeError(f"family must be a PointedValue, got {family!r}")
    if multipliers not in get_args(Multipliers):
        raise ValueError(f"multipliers must be one of {get_args(Multipliers)}, got {multipliers!r}")
    most_folds = 0 if multipliers == "none" else MAX_FOLDS
    if (eps := number_between("eps", eps, 0, math.inf)) < (least := 0.25 ** (most_folds + 1)):
        raise ValueError(f"eps must be at least {least} with multipliers={multipliers!r}: {eps}")
    folds = next(k for k in range(most_folds + 1) if 0.25 ** (k + 1) <= eps)
    formulas: dict[Multipliers, Formula] = {
        "each": partial(multiplier_each, folds=folds),
        "shared": partial(multiplier_shared, folds=folds),
        "none": multiplier_free,
    }
    last, nodes = family.queries - 1, family.hats.nodes
    static = [affine(np.zeros((1, 2 * n)), [nodes[n]]) for n in range(1, last)]
    first_answer = affine(np.eye(1, 2 * last, k=1))
    predict = predictor(family.hats, formulas[multipliers])
    return Agent(nodes[0], [*static, first_answer], predict, family.queries)
