"""The fully connected ReLU network of Definition A.1: as a pytree, in a stack, and in fractions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.runtime.arguments import Floats, PyTree, finite_array
from jaxadapt.runtime.precision import array_module, under_transform
from jaxadapt.runtime.settings import STANDARD_PROMOTION, using


def rectify(a: Any) -> Any:
    """ReLU. This form keeps NaN, and on the CPU it is faster than `maximum`.

    Its slope at 0 is 1/2, so that `rectify(a) - rectify(-a)` has slope 1 there too.
    """
    return _rectify(a) if under_transform() else np.where(a < 0, 0.0, a)


@jax.custom_jvp
def _rectify(a: jax.Array) -> jax.Array:
    return jax.lax.select(a < 0, jax.lax.full_like(a, 0), a)


_rectify.defjvps(lambda tangent, _, a: tangent * (1 + jax.lax.sign(a)) / 2)


def parameter(name: str, value: ArrayLike, ndim: int) -> Any:
    """A checked float64 copy of a weight matrix or bias vector; a tracer stays as it is."""
    array = value if isinstance(value, jax.core.Tracer) else finite_array(name, value)
    if array.ndim != ndim or array.shape[0] == 0:
        kind = "matrix of shape (out, in)" if ndim == 2 else "vector of shape (out,)"
        raise ValueError(f"{name} must be a {kind} with out >= 1, got shape {array.shape}")
    return array


def count_nonzero(parameters: PyTree) -> int:
    """The size of Definition 3.1: how many numbers in a pytree are not zero."""
    return sum(int(np.count_nonzero(np.asarray(leaf))) for leaf in jax.tree.leaves(parameters))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ReluNet:
    """Affine layers with a ReLU between each two, and no skip connections (Definition A.1).

    Build one with `from_layers`, `nets.network` or `nets.from_torch`. It is a pytree.

    Attributes:
        layers: The pairs (W, b), first layer first.

    >>> absolute = ReluNet.from_layers([([[1], [-1]], [0, 0]), ([[1, 1]], [0])])
    >>> absolute([-3.0]), absolute.size, absolute.depth
    (array([3.]), 4, 2)
    """

    layers: tuple[tuple[Any, Any], ...]

    @classmethod
    def from_layers(cls, layers: Iterable[tuple[ArrayLike, ArrayLike]]) -> "ReluNet":
        """A network with float64 copies of these layers.

        Args:
            layers: `[(W, b), ...]`, each W of shape (out, in) and each b of shape (out,).

        Raises:
            TypeError: A layer is not a pair of real arrays.
            ValueError: There is no layer, the shapes do not match, or a number is not finite.

        >>> ReluNet.from_layers([(np.ones((4, 2)), np.zeros(4)), (np.ones((1, 4)), [0])])
        ReluNet(2-4-1)
        """
        checked: list[tuple[Any, Any]] = []
        for index, layer in enumerate(layers):
            if not isinstance(layer, tuple | list) or len(layer) != 2:
                raise TypeError(f"layers[{index}] must be a pair (W, b), got {layer!r}")
            weights = parameter(f"W of layers[{index}]", layer[0], ndim=2)
            bias = parameter(f"b of layers[{index}]", layer[1], ndim=1)
            expected = (len(bias), len(checked[-1][1]) if checked else weights.shape[1])
            if weights.shape != expected:
                raise ValueError(
                    f"W of layers[{index}] must have shape (out, in) = {expected}, to match its "
                    f"bias and the layer before, got {weights.shape}"
                )
            checked.append((weights, bias))
        if not checked:
            raise ValueError("layers must hold at least one pair (W, b)")
        return cls(tuple(checked))

    def to_layers(self) -> list[tuple[Floats, Floats]]:
        """Float64 copies of `[(W, b), ...]`."""
        return [(np.array(w, np.float64), np.array(b, np.float64)) for w, b in self.layers]

    @property
    def size(self) -> int:
        """The number of non-zero weights and biases."""
        return count_nonzero(self.layers)

    @property
    def depth(self) -> int:
        """The number of affine layers."""
        return len(self.layers)

    @property
    def inputs(self) -> int:
        """The number of values that it reads."""
        return int(self.layers[0][0].shape[-1])

    @property
    def outputs(self) -> int:
        """The number of values that it gives."""
        return int(self.layers[-1][0].shape[-2])

    @using(STANDARD_PROMOTION)
    def __call__(self, x: ArrayLike) -> Any:
        """Map `x` of shape (..., inputs) to (..., outputs). A scalar stands for a single input.

        Returns:
            NumPy's float64 on concrete values, and under a transform an array in its precision.

        Raises:
            ValueError: The last axis of `x` has another length.
        """
        xp = array_module()
        values = xp.atleast_1d(xp.asarray(x, float))
        if values.shape[-1] != self.inputs:
            raise ValueError(f"x must have shape (..., {self.inputs}), got {np.shape(x)}")
        for index, (weights, bias) in enumerate(self.layers):
            values = rectify(values) if index else values
            values = values @ xp.asarray(weights).T + xp.asarray(bias)
        return values

    def __repr__(self) -> str:
        widths = [self.inputs, *(weights.shape[-2] for weights, _ in self.layers)]
        return f"ReluNet({'-'.join(map(str, widths))})"


@jax.tree_util.register_pytree_node_class
class NetStack:
    """Networks with equal outputs, each reading a prefix of one input vector.

    Those of like shape are padded with zeros and stacked, so that one branch serves them all and
    a small network never pays for a large one.
    """

    def __init__(self, groups: list[ReluNet], places: Any) -> None:
        self.groups = groups
        self.places = places  # (group, position in it) for each network

    @classmethod
    def of(cls, nets: Sequence[ReluNet]) -> "NetStack":
        members: dict[tuple[int, int], list[ReluNet]] = defaultdict(list)
        places = []
        for net in nets:
            widest = max(len(bias) for _, bias in net.layers)
            kind = (net.depth, widest.bit_length() // 2)
            members[kind].append(net)
            places.append((list(members).index(kind), len(members[kind]) - 1))
        groups = [jax.tree.map(_padded_stack, *group) for group in members.values()]
        return cls(groups, array_module().asarray(places, "int32"))

    def __call__(self, index: jax.Array, inputs: jax.Array) -> jax.Array:
        group, position = jnp.asarray(self.places)[index]
        branches = [partial(_apply, stacked) for stacked in self.groups]
        outputs: jax.Array = jax.lax.switch(group, branches, position, inputs)
        return outputs

    def tree_flatten(self) -> tuple[tuple[list[ReluNet], Any], None]:
        return (self.groups, self.places), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[list[ReluNet], Any]) -> "NetStack":
        return cls(*children)


def _padded_stack(*arrays: Any) -> Any:
    xp = array_module()
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    return xp.stack(
        [xp.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)]) for a in arrays]
    )


def _apply(stacked: ReluNet, position: jax.Array, inputs: jax.Array) -> Any:
    net = jax.tree.map(lambda leaf: jnp.asarray(leaf)[position], stacked)
    return net(inputs[: net.inputs])


Vector = list[Fraction]


class ExactNet:
    """The real function that a network's stored weights define."""

    def __init__(self, net: ReluNet) -> None:
        self._layers = [
            [
                ([(int(i), Fraction(row[i])) for i in np.flatnonzero(row)], Fraction(offset))
                for row, offset in zip(weights, bias, strict=True)
            ]
            for weights, bias in net.to_layers()
        ]

    def __call__(self, x: Iterable[Any]) -> Vector:
        values = [Fraction(value) for value in x]
        for index in range(len(self._layers)):
            values = self._apply(index, values)
        return values

    def along(self, start: Sequence[Any], end: Sequence[Any]) -> dict[Fraction, Vector]:
        """Its outputs from `start` (at 0) to `end` (at 1), at every point where they may bend."""
        knots = {Fraction(at): [Fraction(v) for v in x] for at, x in enumerate((start, end))}
        for index in range(len(self._layers)):
            knots = _with_crossings(knots) if index else knots
            knots = {at: self._apply(index, values) for at, values in knots.items()}
        return knots

    def _apply(self, index: int, values: Vector) -> Vector:
        values = [max(value, Fraction(0)) for value in values] if index else values
        return [sum((w * values[i] for i, w in terms), bias) for terms, bias in self._layers[index]]


def _with_crossings(knots: dict[Fraction, Vector]) -> dict[Fraction, Vector]:
    """Add a knot wherever a coordinate changes sign between two."""
    refined = dict(knots)
    for (left, before), (right, after) in pairwise(knots.items()):
        ends = list(zip(before, after, strict=True))
        for share in {a / (a - b) for a, b in ends if a * b < 0}:
            refined[left + share * (right - left)] = [a + share * (b - a) for a, b in ends]
    return dict(sorted(refined.items()))
