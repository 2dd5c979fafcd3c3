"""An affine map on arrays that hold their features on the first axis."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.measure.kernels.sparsity import Mask
from jaxadapt.runtime.arguments import Floats

_GATHER_COST = 8
"""Gathering one term takes about as long as this many terms of a matrix product."""
_MAX_GATHERS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Affine:
    """A matrix product, or, if every row reads only a few `columns`, a sum of gathered rows."""

    weights: Any
    bias: Any
    columns: Any

    @classmethod
    def of(cls, weights: Floats, bias: Floats, pattern: Mask) -> "Affine":
        fan_in = int(pattern.sum(axis=1).max(initial=0))
        if fan_in > _MAX_GATHERS or fan_in * _GATHER_COST > weights.shape[1]:
            return cls(weights, bias, None)
        columns = np.argsort(~pattern, axis=1, kind="stable")[:, :fan_in]
        return cls(np.take_along_axis(weights, columns, axis=1), bias, columns.astype(np.int32))

    def __call__(self, values: jax.Array) -> jax.Array:
        """Map `(in, batch)` to `(out, batch)`."""
        result: jax.Array = jnp.broadcast_to(self.bias[:, None], (len(self.bias), values.shape[1]))
        if self.columns is None and len(values) > 2:
            return jnp.matmul(self.weights, values) + result
        for term in range(self.weights.shape[1]):
            read = values[term] if self.columns is None else values[self.columns[:, term]]
            result += self.weights[:, term, None] * read
        return result

    def on_rows(self, values: jax.Array) -> jax.Array:
        """Map `(batch, in)` to `(batch, out)`, the faster way round for a matrix product."""
        if self.columns is None and values.shape[1] > 2:
            return jnp.matmul(values, self.weights.T) + jnp.asarray(self.bias)
        return self(values.T).T
