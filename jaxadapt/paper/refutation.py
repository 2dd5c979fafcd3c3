"""The counterexample to Theorem 4.3(iii). A refutation needs a proved upper bound, in two steps.

Exact arithmetic shows that the last query lands on the spike. Given that, the address is just a
free parameter, and `certify` bounds the predictor without unfolding the hard function.
"""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, Bound
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Agent, Context, InContext
from jaxadapt.core.spaces import Box, Integers
from jaxadapt.measure.worst_case import certify, worst_case
from jaxadapt.nets.relu_net import ExactNet
from jaxadapt.paper.address_spike import SHIFT, AddressSpike, shares_of
from jaxadapt.paper.claims import Check, Claim, Status
from jaxadapt.paper.hard import Tent

_SLIP = 2.0**-40
"""How far the last query may be from the address."""


def refutation(family: AddressSpike, agent: Agent, seed: int = 0) -> Claim:
    """The verdict that a relay `agent` gives on the theorem, at its own size m."""
    weights, measured = agent.size or 0, worst_case(family, agent, seed=seed).lower
    admitted = family.hard.certificate(weights) if isinstance(family.hard, Tent) else None
    sizes = [] if callable(agent.query) else [net.size for net in agent.query]
    lands = admitted is not None and _lands_on_the_spike(family, agent)
    upper = _predictor_bound(family, agent) if lands and measured < 0.5 else UNBOUNDED
    checks = [
        Check.guard(
            measured < 0.5,
            f"on {family}, an agent with query maps of sizes {sizes} and m = {weights} measures "
            f"{measured:.6g} (about {Fraction(measured).limit_denominator(100)})",
        ),
        Check.guard(bool(admitted), admitted.evidence if admitted else "g is not hard for that m"),
        Check.guard(
            lands, f"its last query {'is' if lands else 'is not shown to be'} on the spike"
        ),
        Check(
            Status.REFUTED if upper.value < 0.5 else Status.UNDECIDED,
            f"its error is at most {upper:upper}",
        ),
    ]
    statement = "For any g that is hard for m, every realizable agent errs by at least 1/2."
    return Claim.judged("Theorem 4.3(iii)", statement, *checks, false=True)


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

    def error(task: Any, x: Any) -> Any:
        def value(point: Any) -> Any:
            return hats.value(task["s"], task["address"], task["bit"], point)

        static = hats.nodes[:-1] + jnp.append(0.0, task["offsets"])
        asked = jnp.append(static, task["address"] + task["slip"])
        return agent(Context(asked, jnp.stack([value(point) for point in asked])), x) - value(x)

    tasks = {
        "s": family.tasks["s"],
        "bit": Integers(2),
        "address": Box(2 / 3, 1),
        "offsets": Box(0, np.full(relays, SHIFT * hats.delta)),
        "slip": Box(-_SLIP, _SLIP),
    }
    silent = InContext([], lambda context, x: 0.0)
    return certify(Family(error, tasks, family.domain), silent, tol=0.2, seconds=120).upper_bound
