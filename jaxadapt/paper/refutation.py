"""The counterexample to Theorem 4.3(iii). A refutation needs a proved upper bound, in two steps.

Exact arithmetic shows that the last query lands on the spike. Given that, the address is just a
free parameter, and the prover bounds the predictor without unfolding the hard function.
"""

from collections.abc import Iterator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, Bound
from jaxadapt.core.learners import Agent, Context
from jaxadapt.core.spaces import Box, Integers
from jaxadapt.measure.maximize import maximize
from jaxadapt.measure.worst_case import worst_case
from jaxadapt.nets.relu_net import ExactNet
from jaxadapt.paper.address_spike import SHIFT, AddressSpike, shares_of
from jaxadapt.paper.claims import Check, Status
from jaxadapt.paper.hard import Tent
from jaxadapt.paper.lemmas import claim
from jaxadapt.runtime.clock import out_of_time

_SLIP = 2.0**-40
"""How far the last query may be from the address."""


@claim(
    "Theorem 4.3(iii)",
    "For any g that is hard for m, every realizable agent errs by at least 1/2.",
    false=True,
)
def refutation(family: AddressSpike, agent: Agent, seed: int = 0) -> Iterator[Check]:
    """The verdict that a relay `agent` gives on the theorem, at its own size m."""
    weights, measured = agent.size or 0, worst_case(family, agent, seed=seed).lower
    admitted = family.hard.certificate(weights) if isinstance(family.hard, Tent) else None
    sizes = [] if callable(agent.query) else [net.size for net in agent.query]
    lands = admitted is not None and _lands_on_the_spike(family, agent)
    provable = lands and measured < 0.5 and not out_of_time()
    upper = _predictor_bound(family, agent) if provable else UNBOUNDED
    yield Check.guard(
        measured < 0.5,
        f"on {family}, an agent with query maps of sizes {sizes} and m = {weights} measures "
        f"{measured:.6g} (about {Fraction(measured).limit_denominator(100)})",
    )
    yield Check.guard(bool(admitted), admitted.evidence if admitted else "g is not hard for that m")
    yield Check.guard(
        lands, f"its last query {'is' if lands else 'is not shown to be'} on the spike"
    )
    verdict = Status.REFUTED if upper.value < 0.5 else Status.UNDECIDED
    yield Check(verdict, f"its error is at most {upper:upper}")


def _lands_on_the_spike(family: AddressSpike, agent: Agent) -> bool:
    """Whether each query map folds the number that it is handed, and hands it on, exactly."""
    hats, shift = family.hats, Fraction(SHIFT * family.delta)
    if callable(agent.query) or not isinstance(family.hard, Tent):
        return False
    if agent.first != hats.nodes[0] or agent.budget != hats.queries:
        return False
    shares = shares_of(hats, family.hard.folds)
    for n, (net, folds) in enumerate(zip(agent.query, shares, strict=True), start=1):
        # The first map reads s_1 from the first answer, the others the offset of the last query.
        column = 1 if n == 1 else 2 * n - 2
        start, span = (Fraction(0), 1) if n == 1 else (Fraction(hats.nodes[n - 1]), shift)
        if np.delete(net.layers[0][0], column, axis=1).any():
            return False
        last = n == len(shares)
        base, scale = (Fraction(2, 3), Fraction(1, 3)) if last else (Fraction(hats.nodes[n]), shift)
        exact, reads = ExactNet(net), np.eye(net.inputs, dtype=object)[column]
        # Two piecewise linear functions are furthest apart where one of them bends.
        bends = {*exact.along(reads * start, reads * (start + span))}
        for z in bends | {Fraction(j, 2**folds) for j in range(2**folds + 1)}:
            (point,) = exact(reads * (start + z * span))
            if abs(point - base - scale * Tent(folds).exact(z)) > _SLIP * last or point > 1:
                return False
    return True


def _predictor_bound(family: AddressSpike, agent: Agent) -> Bound:
    """A proved bound over every address, and every offset of the queries within their hats."""
    hats, relays = family.hats, family.queries - 2

    def error(point: dict[str, jax.Array]) -> jax.Array:
        def task(x: jax.Array) -> jax.Array:
            return hats.value(point["s"], point["address"], point["bit"], x)

        static = hats.nodes[:-1] + jnp.append(0.0, point["offsets"])
        asked = jnp.append(static, point["address"] + point["slip"])
        context = Context(asked, jnp.stack([task(x) for x in asked]))
        return jnp.abs(agent(context, point["x"]) - task(point["x"]))

    space = {
        "s": family.tasks["s"],
        "bit": Integers(2),
        "address": Box(2 / 3, 1),
        "offsets": Box(0, np.full(relays, SHIFT * hats.delta)),
        "slip": Box(-_SLIP, _SLIP),
        "x": family.domain,
    }
    return maximize(error, space, prove=True, tol=0.2).upper_bound  # 2/7 + 0.2 is below 1/2
