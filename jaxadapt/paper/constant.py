"""The learner that asks nothing, which bounds every regime from above."""

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Lemma
from jaxadapt.core.learners import InContext
from jaxadapt.nets.algebra import affine


def midrange_lemma(dim: int, highest: float) -> Lemma:
    """For a family on a domain of dimension `dim` with values from 0 to `highest`."""
    learner = InContext([], affine(np.zeros((1, dim)), [highest / 2]))
    reason = f"the constant {highest / 2:g}, since all values lie in [0, {highest:g}]"
    return Lemma("IC_R", "upper", Bound(highest / 2, Strength.PROVED, reason), learner)
