"""The statements that the theorems build on: conversions, gadgets and hard functions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import wraps
from itertools import pairwise
from typing import ParamSpec, cast

import numpy as np

from jaxadapt.core.bounds import CUT_SHORT, Strength
from jaxadapt.core.learners import InContext
from jaxadapt.core.spaces import Box
from jaxadapt.measure.maximize import maximize
from jaxadapt.nets.building import network
from jaxadapt.nets.gadgets import bump, product, tent
from jaxadapt.nets.relu_net import ExactNet, ReluNet
from jaxadapt.nets.transformer import Transformer
from jaxadapt.paper.claims import Check, Claim, Status
from jaxadapt.paper.hard import HardFunction
from jaxadapt.paper.path_learners import Cubes
from jaxadapt.paper.pointed_value import PointedValue
from jaxadapt.paper.theorems import Setting
from jaxadapt.regimes.comparison import ROUNDING
from jaxadapt.runtime.clock import out_of_time, time_limit

Arguments = ParamSpec("Arguments")


def claim(
    id: str, statement: str, *, false: bool = False
) -> Callable[[Callable[Arguments, Iterable[Check]]], Callable[Arguments, Claim]]:
    """Turn a function that gives checks into one that judges a claim by them, under the clock."""

    def decorate(checks: Callable[Arguments, Iterable[Check]]) -> Callable[Arguments, Claim]:
        @wraps(checks)
        def judged(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Claim:
            with time_limit(None) as clock:
                skipped = [Check(Status.UNDECIDED, "it was not checked")]
                made = skipped if out_of_time() else checks(*args, **kwargs)
                found = Claim.judged(id, statement, *made, false=false)
            return marked_cut_short(found) if clock.cut_short else found

        return judged

    return decorate


def marked_cut_short(claim: Claim) -> Claim:
    """A proof or a refutation rests on proved bounds, which hold however early the work stopped."""
    if claim.status in (Status.PROVED, Status.REFUTED):
        return claim
    return replace(claim, evidence=(*claim.evidence, f"{CUT_SHORT}, so evidence may be missing"))


def claims(pointed_value: Setting, eta: float, seed: int) -> list[Claim]:
    """Remark 3.4 is judged on the hard function of the pointed-value scenario."""
    hard = cast(HardFunction, cast(PointedValue, pointed_value.family).hard)
    return [
        hardness(hard, pointed_value.weights),
        embedding(seed),
        transformer_conversion(seed),
        multiplication(),
        cubical_bump(seed, eta),
    ]


@claim("Proposition 4.1", "An agent can imitate any in-context learner, with networks once m >= d.")
def embedding(seed: int) -> Iterator[Check]:
    rng, queries, dim = np.random.default_rng(seed), 5, 3
    predict = _random_net(rng, queries * (dim + 1) + dim, 8, 1)
    learner = InContext(rng.random((queries, dim)), predict)
    agent = learner.as_agent()
    maps = [] if callable(agent.query) else agent.query
    asked = [agent.first, *(net(rng.normal(size=net.inputs)) for net in maps)]
    yield Check.of(
        np.array_equal(asked, learner.points)
        and agent.predict is predict
        and all(net.size <= dim for net in maps),
        Strength.NUMERICAL,
        f"a random learner in {dim} dimensions, as an agent, asks the same {queries} points "
        f"with maps of size {max(net.size for net in maps)}, and keeps its predictor",
    )


@claim(
    "Proposition A.1",
    "On one token, a transformer of the same depth and size equals any ReLU network.",
)
def transformer_conversion(seed: int) -> Iterator[Check]:
    rng = np.random.default_rng(seed)
    net, points = _random_net(rng, 4, 16, 16, 2), rng.normal(size=(1000, 4))
    transformer, expected = Transformer.from_relu_net(net), net(points)
    gap = abs(transformer(points[:, None])[:, 0] - expected).max()
    yield Check.of(
        gap <= ROUNDING * abs(expected).max()
        and (transformer.size, transformer.depth) == (net.size, net.depth),
        Strength.NUMERICAL,
        f"a random network of size {net.size} and its transformer of size {transformer.size} "
        f"differ by {gap:.2g} on {len(points):,} tokens",
    )


@claim("Lemma B.1", "A network of size O(log(1/eps)) multiplies on [0, 1]^2 to within eps.")
def multiplication(folds: int = 3) -> Iterator[Check]:
    def multiplier(folds: int) -> ReluNet:
        return network(lambda v: product(v[0], v[1], folds), inputs=2)

    error, net = 0.25 ** (folds + 1), multiplier(folds)
    proof = maximize(lambda x: abs(net(x)[0] - x[0] * x[1]), Box(0, [1, 1]), prove=True, tol=1e-9)
    sizes = [multiplier(k).size for k in range(1, 25)]
    yield Check.of(
        proof.upper <= error + 2e-9,
        proof.upper_bound.strength,
        f"with k = {folds} folds its error is in [{proof.lower:.6g}, "
        f"{proof.upper:.6g}], where 4^-(k+1) = {error:.6g}",
    )
    yield Check.guard(
        np.ptp(np.diff(sizes)) == 0,
        f"each fold up to {len(sizes)} adds {max(np.diff(sizes))} parameters",
    )


@claim("Lemma C.1", "A network of size O(d) computes a cubical bump exactly.")
def cubical_bump(seed: int, eta: float) -> Iterator[Check]:
    rng, gaps, sizes = np.random.default_rng(seed), [], {}
    for dim in (1, 2, 3, 8, 16):
        cubes = Cubes(dim, 1, eta)
        path = rng.integers(cubes.children, size=1)
        centre = cubes.centres(path)[0]
        net = network(lambda x, centre=centre: bump(x, centre, 0.5, eta), dim)  # type: ignore[misc]
        # Distances from the centre are spread evenly, so the flank is sampled in any dimension.
        offsets = rng.uniform(-1, 1, (64, dim))
        offsets *= rng.uniform(0, 0.3, (64, 1)) / abs(offsets).max(axis=1, keepdims=True)
        exact = ExactNet(net)
        gaps += [abs(exact(x)[0] - cubes.exact_value(path, x)) for x in centre + offsets]
        sizes[dim] = net.size
    yield Check.of(
        max(gaps) <= ROUNDING / (0.5 - eta) and all(size <= 16 * d for d, size in sizes.items()),
        Strength.NUMERICAL,
        f"sizes {list(sizes.values())} for d = {list(sizes)}, and a largest difference of "
        f"{float(max(gaps)):.2g} on {len(gaps)} points, in exact arithmetic",
    )


@claim("Remark 3.4", "Some continuous function into [0, 1] defeats every network of size m by 1/2.")
def hardness(hard: HardFunction, weights: int) -> Iterator[Check]:
    if (certificate := hard.certificate(weights)) is None:
        yield Check.guard(False, f"{hard} is certified only up to m = {hard.max_weights}")
        return
    rival = network(lambda u: tent(u[0], min((weights - 1) // 6, hard.resolution)), 1)
    found = hard.defeat(rival)
    yield Check.of(True, certificate.strength, certificate.evidence)
    yield Check.guard(
        abs(ExactNet(rival)(found.u)[0] - hard.exact(Fraction(found.u[0]))) >= Fraction(1, 2),
        f"a folding network of size {rival.size} errs by {float(found.error):.6g} "
        f"at {float(found.u[0])!r}, in exact arithmetic",
    )


def _random_net(rng: np.random.Generator, *widths: int) -> ReluNet:
    return ReluNet.from_layers(
        (rng.normal(size=(after, before)), rng.normal(size=after))
        for before, after in pairwise(widths)
    )
