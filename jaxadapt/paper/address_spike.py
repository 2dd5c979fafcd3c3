"""The address-spike family, equation (11): a weight budget takes adaptivity's advantage away."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, Lookalikes
from jaxadapt.core.learners import Agent, Context, InContext, Learner
from jaxadapt.core.rollout import rollout
from jaxadapt.core.spaces import Box, Integers, Region
from jaxadapt.nets.building import Signal, network, relu
from jaxadapt.nets.gadgets import tent
from jaxadapt.paper.hard import HardFunction, Tent, fold, is_onto
from jaxadapt.paper.hats import MAX_QUERIES, Hats, checked_hard, multiplier_free, predictor
from jaxadapt.paper.single import midrange_lemma
from jaxadapt.runtime.arguments import Floats, PyTree, whole_number
from jaxadapt.runtime.precision import array_module
from jaxadapt.runtime.tracing import evaluate
from jaxadapt.solvers.sampling import Grid

SHIFT = 1 / 8
"""How far a query may stray from its node, in half-widths."""
_SAMPLED_TASKS = 1024
"""How many the adversary tries against an agent."""


class AddressSpike(Family):
    """Static hats of heights s, and one of height `bit` at an address that is hard to compute.

    This is equation (11). A task is `{"s": (queries - 1,), "bit": ()}`.

    Args:
        queries: The number of hats N, from 3 to 1,024.
        hard: A JAX function from the unit cube to [0, 1], such as a `HardFunction`.

    Raises:
        ValueError: `queries` is out of range, or a sample of `hard` leaves [0, 1].

    >>> family, s = AddressSpike(3, Tent(1)), [0.25, 0.5]
    >>> float(family.address(s)), float(family({"s": s, "bit": 1}, 0.0))
    (1.0, 0.25)
    """

    def __init__(self, queries: int, hard: Callable[[jax.Array], Any]) -> None:
        self.queries, self.hard = whole_number("queries", queries, 3, MAX_QUERIES), hard
        self.hats, self._position = Hats(self.queries), checked_hard(hard, self.queries - 1)
        self.delta = self.hats.delta
        tasks = {"s": Box(0, np.ones(self.queries - 1)), "bit": Integers(2)}
        super().__init__(self._sum_of_hats, tasks, Box(0, 1))

    def address(self, s: ArrayLike) -> Any:
        """Where the spike stands: `hard` of the folded s, rescaled to [2/3, 1]."""
        return evaluate(self._address, array_module().asarray(s, float))

    def _address(self, s: jax.Array) -> Any:
        return (2 + self._position(fold(s))) / 3

    def _sum_of_hats(self, task: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
        return self.hats.value(task["s"], self._address(task["s"]), task["bit"], x)

    def adversary(self, learner: Learner) -> Lookalikes | None:
        zeros = np.zeros(self.queries - 1)
        fixed = isinstance(learner, InContext)
        points = rollout(self, learner, {"s": zeros, "bit": 0}).x
        if fixed and is_onto(self.hard) and (free := self.hats.free_addresses(points)):
            s = np.append(self.hard.preimage(3 * free[0] - 2) / 2, zeros[1:])
            if (2 + self.hard.exact(2 * Fraction(s[0]))) / 3 == free[0]:
                reason = "no query enters the spike, so its bit is unseen"
                return Lookalikes(_both_bits(s), free[0], Bound(0.5, Strength.PROVED, reason))
        if unvisited := self.hats.unvisited(points):
            # The tent map takes 0 and 1 to one value, so the address stays where it is.
            hat = unvisited[0]
            tasks = {"s": zeros, "bit": 0}, {"s": np.eye(len(zeros))[hat], "bit": 0}
            proof = Bound(0.5, Strength.PROVED, f"no query enters static hat {hat + 1}")
            proved = fixed or learner.budget < self.queries
            return Lookalikes(tasks, self.hats.nodes[hat], proof if proved else None)
        return self._missed_spike(learner)

    def _missed_spike(self, learner: Learner) -> Lookalikes | None:
        """Of a sample of tasks, the one whose spike the learner misses most widely, if any."""

        def miss(s: jax.Array) -> Any:
            return abs(rollout(self, learner, {"s": s, "bit": 0}).x - self._address(s)).min()

        sample = Grid.spread(Region.of(self.tasks["s"]), _SAMPLED_TASKS).all_rows()
        misses = evaluate(jax.vmap(miss), sample)
        s = sample[misses.argmax()]
        return Lookalikes(_both_bits(s), self.address(s)) if misses.max() >= self.delta else None

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        if queries < self.queries:
            return {}
        known: dict[str, Learner] = {"address agent": address_agent(self)}
        if weights is not None and isinstance(self.hard, Tent):
            relay = relay_agent(self.hats, self.hard.folds)
            known |= {"relay agent": relay} if (relay.size or 0) <= weights else {}
        return known

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        if isinstance(self.hard, HardFunction):
            return self._lemmas(queries, weights)
        # Only a sample says that the spike stays clear of the static hats.
        return [
            replace(lemma, bound=replace(lemma.bound, strength=Strength.ESTIMATED))
            for lemma in self._lemmas(queries, weights)
        ]

    def _lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        yield midrange_lemma(1, highest=1)
        if not self.hats.disjoint:
            return
        if queries >= self.queries:
            reason = "the hats are disjoint, so the nodes give s, and the address then the bit"
            yield Lemma("A_G", "upper", Bound(0, Strength.PROVED, reason))
        else:
            reason = f"{queries} queries miss one of {self.queries} disjoint hats"
            yield Lemma("A_G", "lower", Bound(0.5, Strength.PROVED, reason))
        if not is_onto(self.hard):
            return
        if self.hats.can_dodge(queries):
            reason = f"every address occurs, and some spike avoids all {queries} fixed queries"
            yield Lemma("IC_G", "lower", Bound(0.5, Strength.PROVED, reason))
        chained = self.queries - 1
        why = weights and self.hard.certificate(weights, chained=chained)
        if why and queries <= self.queries:
            reason = f"one query must follow the address, but {why.evidence}"
            yield Lemma("A_R", "lower", Bound(0.5, why.strength, reason))

    def __repr__(self) -> str:
        return f"AddressSpike({self.queries}, {getattr(self.hard, '__name__', self.hard)})"


def _both_bits(s: Floats) -> tuple[PyTree, PyTree]:
    return {"s": s, "bit": 0}, {"s": s, "bit": 1}


def address_agent(family: AddressSpike) -> Agent:
    """The agent of Theorem 4.3(i): read s at the nodes, compute the address, and query it.

    Args:
        family: The address spike to learn.

    Returns:
        An `Agent` whose error is 0. It is made of functions, so it has no size.

    Raises:
        TypeError: `family` is not an `AddressSpike`.

    >>> address_agent(AddressSpike(3, Tent(4))).budget
    3
    """
    if not isinstance(family, AddressSpike):
        raise TypeError(f"family must be an AddressSpike, got {family!r}")
    last, nodes = family.queries - 1, family.hats.nodes

    def query(context: Context, n: jax.Array) -> jax.Array:
        return jnp.where(n < last, jnp.asarray(nodes)[n], family.address(context.y[:last]))

    def predict(context: Context, x: jax.Array) -> jax.Array:
        return family.hats.value(context.y[:last], context.x[last], context.y[last], x)

    return Agent(nodes[0], query, predict, family.queries)


def shares_of(hats: Hats, folds: int) -> list[int]:
    """How often each query map folds, for the address 2/3 + T^(folds + 1)(s_1)/3."""
    return [len(part) for part in np.array_split(np.arange(folds + 1), hats.queries - 1)]


def relay_agent(hats: Hats, folds: int) -> Agent:
    """The agent for `AddressSpike(hats.queries, Tent(folds))`."""
    maps, shift, shares = hats.queries - 1, SHIFT * hats.delta, shares_of(hats, folds)

    def next_query(inputs: list[Signal], n: int) -> Signal:
        carried = inputs[1] if n == 1 else (inputs[-2] - hats.nodes[n - 1]) / shift
        folded = tent(carried, shares[n - 1])
        # The last query is clamped, since a rounded 1/3 could otherwise take it past 1.
        return hats.nodes[n] + shift * folded if n < maps else 1 - relu(1 - folded) / 3

    query = [network(partial(next_query, n=n), 2 * n) for n in range(1, maps + 1)]
    predict = predictor(hats, multiplier_free)
    return Agent(hats.nodes[0], query, predict, hats.queries)


def counterexample() -> tuple[AddressSpike, Agent]:
    """The counterexample to Theorem 4.3(iii).

    Returns:
        A family that the theorem admits at N = 4 and m = 31, and an agent with error 2/7.

    >>> family, agent = counterexample()
    >>> family, agent.budget, agent.size
    (AddressSpike(4, Tent(12)), 4, 31)
    """
    hard = Tent(12)
    family = AddressSpike(4, hard)
    return family, relay_agent(family.hats, hard.folds)
