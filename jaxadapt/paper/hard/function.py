"""What the hard functions have in common."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeGuard

import numpy as np

from jaxadapt.core.bounds import Bound
from jaxadapt.nets.exact import ExactNet
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import array_module, require_bits


@dataclass(frozen=True, eq=False)
class Defeat:
    """An input `u` at which a network misses a hard function by `error`, in exact arithmetic."""

    u: Floats
    prediction: Fraction
    target: Fraction

    @property
    def error(self) -> Fraction:
        return abs(self.prediction - self.target)


class HardFunction(ABC):
    """A function of `u[0]` in [0, 1] that joins bits at the multiples of 2^-resolution."""

    resolution: int

    def __call__(self, u: Any) -> Any:
        t = array_module().asarray(u, float).ravel()[0]
        require_bits(t, self.resolution, repr(self))
        return self._along_first_axis(t)

    def exact(self, t: Fraction) -> Fraction:
        """Its value at `u[0] = t`."""
        node, rest = divmod(t * 2**self.resolution, 1)
        left = self._bit(node)
        return Fraction(left + rest * (self._bit(node + 1) - left) if rest else left)

    @property
    def onto(self) -> bool:
        """Whether it takes every value in [0, 1], as it does unless all its bits are equal."""
        return self._first_slope() is not None

    def _first_slope(self) -> int | None:
        nodes = range(2**self.resolution)
        return next((n for n in nodes if self._bit(n) != self._bit(n + 1)), None)

    def preimage(self, value: float) -> float:
        """A `u[0]` at which it takes `value`, on its first slope."""
        if not 0 <= value <= 1:
            raise ValueError(f"value must lie in [0, 1], got {value}")
        if (node := self._first_slope()) is None:
            raise ValueError(f"{self} is constant, so it has no slope")
        return math.ldexp(node + (1 - value if self._bit(node) else value), -self.resolution)

    @abstractmethod
    def certificate(self, weights: int, *, chained: int = 1) -> Bound | None:
        """Why every network of size `weights` errs by 1/2 on it, or None if that is not known.

        That holds along `u = (t, 0, ..., 0)`, where the network's inputs are not negative.
        With `chained`, the same for that many networks, each free to read all earlier results.
        """

    @property
    def max_weights(self) -> int:
        """The largest size that it is certified for, or 0."""
        return bisect_left(range(1, 2**16), True, key=lambda m: self.certificate(m) is None)

    def defeat(self, net: ReluNet) -> Defeat:
        """An input where `net`, which must be within the certified size, errs by at least 1/2."""
        if not isinstance(net, ReluNet) or net.outputs != 1:
            raise TypeError(f"net must be a ReluNet with one output, got {net!r}")
        if self.certificate(max(net.size, 1)) is None:
            raise ValueError(
                f"net has size {net.size}, and {self} is certified only up to {self.max_weights}"
            )
        # The network is right on too few stretches to be right at many nodes. A golden stride
        # visits every node and spreads evenly, so it meets a wrong one within a few steps.
        exact, last = ExactNet(net), 2**self.resolution
        stride = (math.isqrt(5 * last**2) - last) // 2 | 1
        for step in range(-1, last):
            node = last if step < 0 else step * stride % last
            u = np.zeros(net.inputs)
            u[0] = node / last
            found = Defeat(u, exact(u)[0], Fraction(self._bit(node)))
            if found.error >= Fraction(1, 2):
                return found
        raise ArithmeticError(f"{net} fits {self} at every node, against its certificate")

    @abstractmethod
    def _bit(self, node: int) -> int:
        """Its value at `node * 2^-resolution`."""

    @abstractmethod
    def _along_first_axis(self, t: Any) -> Any:
        """Its value at `u[0] = t`, in JAX under a transform and otherwise in NumPy."""


def is_onto(hard: object) -> TypeGuard[HardFunction]:
    """Whether it is known to take every value in [0, 1], and no other."""
    return isinstance(hard, HardFunction) and hard.onto
