"""The statements that the theorems build on: conversions, gadgets and hard functions."""

from fractions import Fraction
from itertools import pairwise
from typing import cast

import numpy as np

from jaxadapt.core.bounds import Strength
from jaxadapt.core.family import Family
from jaxadapt.core.learners import InContext
from jaxadapt.core.spaces import Box
from jaxadapt.measure.worst_case import certify
from jaxadapt.nets.building import network
from jaxadapt.nets.gadgets import bump, product, tent
from jaxadapt.nets.relu_net import ExactNet, ReluNet
from jaxadapt.nets.transformer import Transformer
from jaxadapt.paper.claims import Check, Claim
from jaxadapt.paper.hard import HardFunction
from jaxadapt.paper.path_learners import Cubes
from jaxadapt.paper.pointed_value import PointedValue
from jaxadapt.paper.theorems import Setting
from jaxadapt.regimes.comparison import ROUNDING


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


def _random_net(rng: np.random.Generator, *widths: int) -> ReluNet:
    return ReluNet.from_layers(
        (rng.normal(size=(after, before)), rng.normal(size=after))
        for before, after in pairwise(widths)
    )


def embedding(seed: int) -> Claim:
    rng, queries, dim = np.random.default_rng(seed), 5, 3
    predict = _random_net(rng, queries * (dim + 1) + dim, 8, 1)
    learner = InContext(rng.random((queries, dim)), predict)
    agent = learner.as_agent()
    maps = [] if callable(agent.query) else agent.query
    asked = [agent.first, *(net(rng.normal(size=net.inputs)) for net in maps)]
    return Claim.judged(
        "Proposition 4.1",
        "An agent can imitate any in-context learner, with networks once m >= d.",
        Check.of(
            np.array_equal(asked, learner.points)
            and agent.predict is predict
            and all(net.size <= dim for net in maps),
            Strength.NUMERICAL,
            f"a random learner in {dim} dimensions, as an agent, asks the same {queries} points "
            f"with maps of size {max(net.size for net in maps)}, and keeps its predictor",
        ),
    )


def transformer_conversion(seed: int) -> Claim:
    rng = np.random.default_rng(seed)
    net, points = _random_net(rng, 4, 16, 16, 2), rng.normal(size=(1000, 4))
    transformer, expected = Transformer.from_relu_net(net), net(points)
    gap = abs(transformer(points[:, None])[:, 0] - expected).max()
    return Claim.judged(
        "Proposition A.1",
        "On one token, a transformer of the same depth and size equals any ReLU network.",
        Check.of(
            gap <= ROUNDING * abs(expected).max()
            and (transformer.size, transformer.depth) == (net.size, net.depth),
            Strength.NUMERICAL,
            f"a random network of size {net.size} and its transformer of size {transformer.size} "
            f"differ by {gap:.2g} on {len(points):,} tokens",
        ),
    )


def multiplication(folds: int = 3) -> Claim:
    def multiplier(folds: int) -> ReluNet:
        return network(lambda v: product(v[0], v[1], folds), inputs=2)

    error, products = 0.25 ** (folds + 1), Family(lambda _, x: x[0] * x[1], (), Box(0, [1, 1]))
    certificate = certify(products, InContext([], multiplier(folds)), tol=1e-9)
    sizes = [multiplier(k).size for k in range(1, 25)]
    return Claim.judged(
        "Lemma B.1",
        "A network of size O(log(1/eps)) multiplies on [0, 1]^2 to within eps.",
        Check.of(
            certificate.upper <= error + 2e-9,
            certificate.upper_bound.strength,
            f"with k = {folds} folds its error is in [{certificate.lower:.6g}, "
            f"{certificate.upper:.6g}], where 4^-(k+1) = {error:.6g}",
        ),
        Check.guard(
            np.ptp(np.diff(sizes)) == 0,
            f"each fold up to {len(sizes)} adds {max(np.diff(sizes))} parameters",
        ),
    )


def cubical_bump(seed: int, eta: float) -> Claim:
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
    return Claim.judged(
        "Lemma C.1",
        "A network of size O(d) computes a cubical bump exactly.",
        Check.of(
            max(gaps) <= ROUNDING / (0.5 - eta)
            and all(size <= 16 * d for d, size in sizes.items()),
            Strength.NUMERICAL,
            f"sizes {list(sizes.values())} for d = {list(sizes)}, and a largest difference of "
            f"{float(max(gaps)):.2g} on {len(gaps)} points, in exact arithmetic",
        ),
    )


def hardness(hard: HardFunction, weights: int) -> Claim:
    statement = "Some continuous function into [0, 1] defeats every network of size m by 1/2."
    if (certificate := hard.certificate(weights)) is None:
        unknown = Check.guard(False, f"{hard} is certified only up to m = {hard.max_weights}")
        return Claim.judged("Remark 3.4", statement, unknown)
    rival = network(lambda u: tent(u[0], min((weights - 1) // 6, hard.resolution)), 1)
    found = hard.defeat(rival)
    return Claim.judged(
        "Remark 3.4",
        statement,
        Check.of(True, certificate.strength, certificate.evidence),
        Check.guard(
            abs(ExactNet(rival)(found.u)[0] - hard.exact(Fraction(found.u[0]))) >= Fraction(1, 2),
            f"a folding network of size {rival.size} errs by {float(found.error):.6g} "
            f"at {float(found.u[0])!r}, in exact arithmetic",
        ),
    )
