"""The multi-head transformer of Definition A.2, and Proposition A.1's conversion."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.nets.relu_net import ReluNet, count_nonzero, parameter, rectify
from jaxadapt.runtime.arguments import number_between
from jaxadapt.runtime.precision import array_module
from jaxadapt.runtime.settings import STANDARD_PROMOTION, using


class Head(NamedTuple):
    """One attention head of a `Transformer`.

    Attributes:
        query, key: Matrices of shape (key width, in).
        value: A matrix of shape (out, in).

    >>> averaging = Head(query=np.zeros((1, 1)), key=np.zeros((1, 1)), value=np.eye(1))
    >>> averaging.attend(np.array([[1.0], [3.0]]), sharpness=1.0).tolist()
    [[2.0], [2.0]]
    """

    query: Any
    key: Any
    value: Any

    def attend(self, tokens: Any, sharpness: float) -> Any:
        """Equation (12) on tokens of shape (..., count, in)."""
        xp = array_module()
        queries, keys, values = (tokens @ xp.asarray(matrix).T for matrix in self)
        scores = sharpness / math.sqrt(keys.shape[-1]) * (queries @ keys.mT)
        weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ values


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Transformer:
    """Layers of attention, bias and ReLU, then an affine map on each token (Definition A.2).

    Build one with `from_layers` or `from_relu_net`. It is a pytree.

    Attributes:
        layers: For each layer, its `Head`s and its bias.
        readout: The last affine map.
        sharpness: The factor lambda on the attention scores.

    >>> averaging = [[0.0]], [[0.0]], [[1.0]]
    >>> transformer = Transformer.from_layers([([averaging], [0.0])], readout=([[10.0]], [0.0]))
    >>> transformer([[1.0], [3.0]]).tolist(), transformer.size
    ([[20.0], [20.0]], 2)
    """

    layers: tuple[tuple[tuple[Head, ...], Any], ...]
    readout: ReluNet
    sharpness: float = field(metadata={"static": True})

    @classmethod
    def from_layers(
        cls,
        layers: Iterable[tuple[Sequence[tuple[ArrayLike, ArrayLike, ArrayLike]], ArrayLike]],
        readout: tuple[ArrayLike, ArrayLike],
        sharpness: float = 1.0,
    ) -> "Transformer":
        """A transformer with float64 copies of these matrices.

        Args:
            layers: `[(heads, bias), ...]`, each head `(Q, K, V)`. The heads' outputs are joined,
                so the bias has an entry for each row of each V.
            readout: The last `(W, b)`.
            sharpness: The factor lambda on the attention scores.

        Raises:
            ValueError: Shapes do not match, a number is not finite, or `sharpness` is not positive.
        """
        last = ReluNet.from_layers([readout])
        checked = [_layer(f"layers[{index}]", *layer) for index, layer in enumerate(layers)]
        reads = [*(heads[0].value.shape[1] for heads, _ in checked), last.inputs]
        for index, ((_, bias), width) in enumerate(zip(checked, reads[1:], strict=True)):
            if len(bias) != width:
                raise ValueError(
                    f"layers[{index}] gives {len(bias)} values; the next reads {width}"
                )
        return cls(tuple(checked), last, number_between("sharpness", sharpness, 0, math.inf))

    @classmethod
    def from_relu_net(cls, net: ReluNet, sharpness: float = 1.0) -> "Transformer":
        """Proposition A.1: the transformer of the same depth and size that is `net` on one token.

        It has one head a layer, whose zero queries and keys average several tokens.

        >>> Transformer.from_relu_net(ReluNet.from_layers([([[2]], [0]), ([[3]], [1])]))([[1.0]])
        array([[7.]])
        """
        *hidden, readout = net.layers
        layers = []
        for weights, bias in hidden:
            zero = np.zeros((1, weights.shape[1]))
            layers.append(([(zero, zero, weights)], bias))
        return cls.from_layers(layers, readout, sharpness)

    @property
    def size(self) -> int:
        """The number of non-zero parameters."""
        return count_nonzero(self)

    @property
    def depth(self) -> int:
        """The number of attention layers, and one for the readout."""
        return len(self.layers) + 1

    @property
    def inputs(self) -> int:
        """The width of a token."""
        return int(self.layers[0][0][0].value.shape[-1]) if self.layers else self.readout.inputs

    @using(STANDARD_PROMOTION)
    def __call__(self, tokens: Any) -> Any:
        """Map `(..., count, inputs)` to `(..., count, outputs)`."""
        xp = array_module()
        tokens = xp.asarray(tokens, float)
        if tokens.ndim < 2 or tokens.shape[-1] != self.inputs:
            raise ValueError(f"tokens must have shape (..., count, {self.inputs}): {tokens.shape}")
        for heads, bias in self.layers:
            attended = xp.concatenate([head.attend(tokens, self.sharpness) for head in heads], -1)
            tokens = rectify(attended + xp.asarray(bias))
        return self.readout(tokens)

    def __repr__(self) -> str:
        return f"Transformer(heads={[len(heads) for heads, _ in self.layers]})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TransformerPredictor:
    """A transformer as a learner's `predict`: tokens (x_n, y_n, x, 1), read out at the last one.

    Definition A.2 has no skip connections, so every token carries the input x. The constant
    entry lets the first layer's queries have an offset.

    Args:
        transformer: For a domain of d coordinates, one with 2 d + 2 inputs and 1 output.

    Raises:
        TypeError: It is no `Transformer`.
        ValueError: When called, its shape does not suit the domain, or the context is empty.

    >>> from jaxadapt import Context
    >>> net = ReluNet.from_layers([([[0, 1, 0, 0]], [0]), ([[1]], [0])])
    >>> mean_answer = TransformerPredictor(Transformer.from_relu_net(net))
    >>> float(mean_answer(Context(x=[0.0, 1.0], y=[2.0, 4.0]), 0.5))
    3.0
    """

    transformer: Transformer

    def __post_init__(self) -> None:
        if not isinstance(self.transformer, Transformer):
            raise TypeError(f"transformer must be a Transformer, got {self.transformer!r}")

    @property
    def size(self) -> int:
        """The number of non-zero parameters."""
        return self.transformer.size

    @using(STANDARD_PROMOTION)
    def __call__(self, context: Any, x: ArrayLike) -> Any:
        xp = array_module()
        count, shared = len(context.y), xp.append(xp.asarray(x, float), 1.0)
        found = self.transformer.inputs, self.transformer.readout.outputs
        if count == 0 or found != (2 * len(shared), 1):
            raise ValueError(
                f"to predict on this domain a transformer needs {2 * len(shared)} inputs, 1 output "
                f"and at least 1 query, got {found[0]}, {found[1]} and {count}"
            )
        rows = context.flat().reshape(count, -1)
        tokens = xp.concatenate([rows, xp.broadcast_to(shared, rows.shape)], axis=1)
        return self.transformer(tokens)[-1, 0]


def _layer(name: str, heads: Sequence[Any], bias: ArrayLike) -> tuple[tuple[Head, ...], Any]:
    checked = tuple(
        Head(*(parameter(f"each matrix in {name}", matrix, ndim=2) for matrix in head))
        for head in heads
    )
    bias = parameter(f"the bias of {name}", bias, ndim=1)
    if len({matrix.shape[1] for head in checked for matrix in head}) != 1:
        raise ValueError(f"{name} needs at least one head, and matrices that all read one width")
    if any(head.query.shape != head.key.shape for head in checked):
        raise ValueError(f"in {name}, each head's query and key must have the same shape")
    if len(bias) != (width := sum(len(head.value) for head in checked)):
        raise ValueError(f"the bias of {name} must have {width} entries, one for each value row")
    return checked, bias
