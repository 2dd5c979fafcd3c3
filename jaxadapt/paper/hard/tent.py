"""The folded tent map: too many monotone pieces for a small network."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.paper.hard.function import HardFunction
from jaxadapt.runtime.arguments import whole_number
from jaxadapt.runtime.precision import PrecisionError, array_module, under_transform

MAX_FOLDS = 52


def fold(t: Any) -> Any:
    """The tent map. In this form it is exact in floats, unlike 1 - |2t - 1|."""
    return 2 * array_module().minimum(t, 1 - t)


@dataclass(frozen=True, repr=False)
class Tent(HardFunction):
    """The tent map applied `folds` times to `u[0]`.

    >>> float(Tent(2)([0.125])), Tent(12).max_weights
    (0.5, 32)
    """

    folds: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "folds", whole_number("folds", self.folds))
        object.__setattr__(self, "resolution", self.folds)
        if self.folds > MAX_FOLDS:
            raise PrecisionError(
                f"folds must be at most {MAX_FOLDS}, all that float64 resolves, got {self.folds}. "
                "hard_for(weights) gives a random table for larger budgets."
            )

    def certificate(self, weights: int, *, chained: int = 1) -> Bound | None:
        if chained == 1:
            # The first test spares the second a huge power.
            hard = weights - 2 < 4 * self.folds and 3 ** (weights - 2) < 16**self.folds
            reason = (
                f"{self} has 2^{self.folds} monotone pieces, and a network of size {weights} "
                f"has at most max(1, 3^(({weights} - 2)/4)) on non-negative inputs"
            )
        else:
            exponent = chained * ((weights - 1) // 2)
            hard = self.folds >= exponent
            reason = (
                f"{self}, folded once more, has 2^{self.folds + 1} monotone pieces, and "
                f"{chained} chained networks of size {weights} have at most 2^{exponent} on "
                "non-negative inputs"
            )
        return Bound(0.5, Strength.PROVED, reason) if hard and self.folds else None

    def _bit(self, node: int) -> int:
        return node % 2

    def _along_first_axis(self, t: Any) -> Any:
        if under_transform():
            return jax.lax.fori_loop(0, self.folds, lambda _, t: fold(t), t)
        return reduce(lambda t, _: fold(t), range(self.folds), t)

    def __repr__(self) -> str:
        return f"Tent({self.folds})"
