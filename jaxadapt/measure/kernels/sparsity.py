"""A network as sparse matrices, without the neurons that its output does not depend on."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.arguments import Floats

Mask = NDArray[np.bool_]

DENSE_SHARE = 0.9
"""Above this share of non-zero weights the zeros are ignored, so new weights never recompile."""

cached_by_weights = lru_cache(maxsize=8)


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Layers `(weights, bias, pattern)`, where `pattern` marks the weights that are read.

    Two of these are equal when their weights are, which makes them a key that is never stale.
    """

    layers: list[tuple[Floats, Floats, Mask]]
    dense: bool

    @classmethod
    def of(cls, net: ReluNet) -> "Sparsity":
        layers = [(np.asarray(w, np.float64), np.asarray(b, np.float64)) for w, b in net.layers]
        patterns = [weights != 0 for weights, _ in layers]
        dense = sum(map(np.count_nonzero, patterns)) > DENSE_SHARE * sum(p.size for p in patterns)
        if dense:
            patterns = [np.ones_like(pattern) for pattern in patterns]
        return cls([(*layer, p) for layer, p in zip(layers, patterns, strict=True)], dense)

    def needed(self) -> list[Mask]:
        """For each layer, the neurons from which a path leads to the output."""
        masks: list[Mask] = [np.ones(1, bool)]
        for _, _, pattern in self.layers[:0:-1]:
            masks.append(np.count_nonzero(pattern[masks[-1]], axis=0) > 0)
        return masks[::-1]

    @cached_property
    def _key(self) -> tuple[object, ...]:
        places = [np.flatnonzero(pattern) for _, _, pattern in self.layers]
        return tuple(
            (weights.shape, at.tobytes(), weights.take(at).tobytes(), bias.tobytes())
            for (weights, bias, _), at in zip(self.layers, places, strict=True)
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparsity) and self._key == other._key
