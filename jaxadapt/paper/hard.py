"""Explicit functions that no small network approximates (Remark 3.4), each with its certificate."""

import math
import secrets
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, Self, TypeGuard

import jax
import numpy as np
from numpy.typing import NDArray

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.nets.relu_net import ExactNet, ReluNet
from jaxadapt.runtime.arguments import Floats, whole_number
from jaxadapt.runtime.precision import PrecisionError, array_module, require_bits, under_transform

MAX_FOLDS, MAX_RESOLUTION = 52, 24


@dataclass(frozen=True, eq=False)
class Defeat:
    """Where a network misses a hard function, from `HardFunction.defeat`.

    Attributes:
        u: The input.
        prediction: The network's value there, in exact arithmetic.
        target: The hard function's.
        error: Their distance, at least 1/2.

    >>> from jaxadapt import nets
    >>> Tent(4).defeat(nets.affine([[0.0]], [0.5])).error
    Fraction(1, 2)
    """

    u: Floats
    prediction: Fraction
    target: Fraction

    @property
    def error(self) -> Fraction:
        return abs(self.prediction - self.target)


class HardFunction(ABC):
    """The base of `Tent` and `RandomTable`: evenly spaced bits along `u[0]`, joined linearly.

    Call it on a point `u` of the unit cube. Too narrow a float type raises `PrecisionError`.

    Attributes:
        resolution: The bits stand at the multiples of 2^-resolution.
        max_weights: The largest size of network that `certificate` proves it hard for.

    >>> hard = hard_for(20)
    >>> hard.certificate(20).value, float(hard([hard.preimage(0.375)]))
    (0.5, 0.375)
    """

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
        # The network is right on too few stretches to be right at many nodes. A golden-ratio
        # stride visits every node evenly, so it meets a wrong one within a few steps.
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


def fold(t: Any) -> Any:
    """The tent map. In this form it is exact in floats, unlike 1 - |2t - 1|."""
    return 2 * array_module().minimum(t, 1 - t)


@dataclass(frozen=True, repr=False)
class Tent(HardFunction):
    """The tent map applied `folds` times to `u[0]`: too many monotone pieces for a small network.

    Args:
        folds: From 0 to 52.

    Raises:
        PrecisionError: `folds` is more than float64 resolves.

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


def enough_bits(bits: int, weights: int) -> bool:
    """Whether so many random bits are hard for `weights`, except with probability 2^-64."""
    patterns = (weights - 1) // 2 + math.log2(8 * math.e * bits * (weights + 1))
    return bits >= 66 + weights * patterns


class RandomTable(HardFunction):
    """2^resolution + 1 random bits, joined linearly along `u[0]`.

    The bits come from the operating system. Keep `to_hex()` with any result that rests on them.

    Args:
        resolution: From 7 to 24.
        seed: Draw the bits from this instead. Then, as after `from_hex`, nothing vouches for them,
            and hardness is an assumption.

    Raises:
        ValueError: `resolution` is out of range.

    >>> table = RandomTable(8)
    >>> table.max_weights, RandomTable.from_hex(table.to_hex()).to_hex() == table.to_hex()
    (9, True)
    """

    def __init__(self, resolution: int, *, seed: int | None = None) -> None:
        self.resolution = whole_number("resolution", resolution, 7, MAX_RESOLUTION)
        self.from_entropy = seed is None
        draw = secrets.token_bytes if seed is None else np.random.default_rng(seed).bytes
        self.bits = self._unpacked(draw(2**self.resolution // 8 + 1))

    @classmethod
    def hard_for(cls, weights: int) -> Self:
        """The smallest table that is hard for `weights`."""
        for resolution in range(7, MAX_RESOLUTION + 1):
            if enough_bits(2**resolution + 1, weights):
                return cls(resolution)
        raise ValueError(
            f"a table that is hard for {weights:,} weights needs over 2^{MAX_RESOLUTION} bits, "
            "which is the limit"
        )

    @classmethod
    def from_hex(cls, text: str) -> Self:
        """The table that `to_hex` wrote."""
        packed = bytes.fromhex(text)
        resolution = max(8 * (len(packed) - 1), 1).bit_length() - 1
        if resolution < 7 or len(packed) != 2**resolution // 8 + 1:
            raise ValueError(f"text must come from to_hex, but holds {len(packed)} bytes")
        table = cls(resolution, seed=0)
        table.bits = table._unpacked(packed)
        return table

    def to_hex(self) -> str:
        return np.packbits(self.bits).tobytes().hex()

    def certificate(self, weights: int, *, chained: int = 1) -> Bound | None:
        count, size = len(self.bits), weights * chained
        if not enough_bits(count, size) or not self.onto:
            return None
        reason = f"networks of size {size} fit a share below 2^-64 of all tables of {count:,} bits"
        if self.from_entropy:
            return Bound(0.5, Strength.PROVED, f"except with probability 2^-64: {reason}")
        return Bound(0.5, Strength.ESTIMATED, f"assuming that the given bits are random: {reason}")

    def _unpacked(self, packed: bytes) -> NDArray[np.uint8]:
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=2**self.resolution + 1)

    def _first_slope(self) -> int | None:
        node = int(np.argmax(self.bits != self.bits[0]))
        return node - 1 if node else None

    def _bit(self, node: int) -> int:
        return int(self.bits[node])

    def _along_first_axis(self, t: Any) -> Any:
        xp, last = array_module(), 2**self.resolution
        node = xp.clip(xp.floor(t * last), 0, last - 1)
        left, right = (xp.asarray(self.bits)[node.astype(int) + i].astype(float) for i in (0, 1))
        return left + (right - left) * (t * last - node)

    def __repr__(self) -> str:
        return f"RandomTable({self.resolution})"


def hard_for(weights: int, *, chained: int = 1) -> HardFunction:
    """The simplest function that every network of a given size misses by 1/2 (Remark 3.4).

    Args:
        weights: The networks' size m.
        chained: Make it hard for this many such networks, which read each other's results.

    Returns:
        A `Tent` if float64 holds one, and otherwise a fresh `RandomTable`.

    Raises:
        ValueError: The table would need over 2^24 bits, at about 5,700 weights in all.

    >>> hard_for(131), hard_for(31, chained=3)
    (Tent(52), Tent(45))
    """
    weights, chained = whole_number("weights", weights, 1), whole_number("chained", chained, 1)
    for tent in map(Tent, range(1, MAX_FOLDS + 1)):
        if tent.certificate(weights, chained=chained):
            return tent
    return RandomTable.hard_for(weights * chained)
