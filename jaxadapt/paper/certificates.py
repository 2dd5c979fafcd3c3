"""The paper's upper bounds, proved by `certify` on instances small enough to take a second."""

from jaxadapt.core.family import Family
from jaxadapt.core.learners import InContext, Learner
from jaxadapt.core.spaces import Box
from jaxadapt.measure.certify import Certificate, certify
from jaxadapt.nets import network, product
from jaxadapt.paper.hats.value import PointedValue
from jaxadapt.paper.path.family import CubicalPath, path_agent


def certify_product(folds: int = 3, tol: float = 1e-9) -> Certificate:
    """Lemma B.1: the product network's error on the unit square, which is 4^-(folds + 1)."""
    multiplication = Family(lambda _, x: x[0] * x[1], (), Box(0, [1, 1]))
    net = network(lambda v: product(v[0], v[1], folds), inputs=2)
    return certify(multiplication, InContext([], net), tol=tol)


def certify_path_agent(family: CubicalPath, tol: float = 1e-9) -> Certificate:
    """Theorem 4.1(i): the path agent's error, which is 0, on every task and at every input."""
    return certify(family, path_agent(family), tol=tol)


def certify_for_every_hard(family: PointedValue, learner: Learner, tol: float) -> Certificate:
    """Theorem 4.2(iv): the error of `learner` when the moving hat may have any height in [0, 1].

    Those tasks include those of every `HardFunction`, so the upper end holds for all of
    them at once, and no box has to resolve a fold. The lower end need not hold for `family`.
    """
    return certify(family.relaxed(), learner, tol=tol)
