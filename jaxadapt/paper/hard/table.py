"""A table of random bits: more sign patterns than small networks can take."""

import math
import secrets
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.paper.hard.function import HardFunction
from jaxadapt.runtime.arguments import whole_number
from jaxadapt.runtime.precision import array_module

MAX_RESOLUTION = 24


def enough_bits(bits: int, weights: int) -> bool:
    """Whether so many random bits are hard for `weights`, except with probability 2^-64."""
    patterns = (weights - 1) // 2 + math.log2(8 * math.e * bits * (weights + 1))
    return bits >= 66 + weights * patterns


class RandomTable(HardFunction):
    """2^resolution + 1 random bits, joined linearly along `u[0]`.

    The bits come from the operating system. Keep `to_hex()` with any result that rests on them.
    With a `seed`, or read back by `from_hex`, nothing vouches for them: hardness is an assumption.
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
