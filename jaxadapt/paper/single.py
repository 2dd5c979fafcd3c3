"""A family of one task, and the constant learner that bounds every regime from above."""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import InContext
from jaxadapt.core.spaces import Box
from jaxadapt.nets.building import affine, network
from jaxadapt.nets.gadgets import tent
from jaxadapt.nets.relu_net import ExactNet
from jaxadapt.paper.hard import Tent
from jaxadapt.runtime.arguments import whole_number


def midrange_lemma(dim: int, highest: float) -> Lemma:
    """For a family on a domain of dimension `dim` with values from 0 to `highest`."""
    learner = InContext([], affine(np.zeros((1, dim)), [highest / 2]))
    reason = f"the constant {highest / 2:g}, since all values lie in [0, {highest:g}]"
    return Lemma("IC_R", "upper", Bound(highest / 2, Strength.PROVED, reason), learner)


class SingleTask(Family):
    """A family of one task, `()`, on which adaptivity cannot help: a folded tent map on [0, 1].

    Args:
        folds: How often it is folded, from 0 to 10. A network takes 6 parameters a fold.

    Raises:
        ValueError: `folds` is out of range.

    >>> float(SingleTask(folds=2)((), 0.125))
    0.5
    """

    def __init__(self, folds: int = 2) -> None:
        self.task = Tent(whole_number("folds", folds, 0, 10))
        self.net = network(lambda v: tent(v[0], self.task.folds), inputs=1)
        super().__init__(lambda _, x: self.task(x), (), Box(0, 1))

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        yield midrange_lemma(1, highest=1)
        exact, pieces = ExactNet(self.net), 2**self.task.folds
        bends = {*exact.along([0], [1]), *(Fraction(j, pieces) for j in range(pieces + 1))}
        equal = all(exact([t]) == [self.task.exact(t)] for t in bends)
        if equal and (weights is None or self.net.size <= weights):
            reason = f"a network of size {self.net.size} equals the task wherever either bends"
            yield Lemma("IC_R", "upper", Bound(0, Strength.PROVED, reason), InContext([], self.net))

    def __repr__(self) -> str:
        return f"SingleTask({self.task.folds})"
