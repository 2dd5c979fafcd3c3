"""Networks from formulas and from other networks, laid out without skip connections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.nets.relu_net import ReluNet, parameter
from jaxadapt.runtime.arguments import Floats, whole_number

MAX_ENTRIES = 2**27
"""The most numbers, zeros included, that `network` stores: 1 GiB."""
MAX_DEPTH, MAX_INPUTS = 2**16, 2**20


class NetworkTooLarge(ValueError):
    """A network would be past one of the limits on what is stored."""


@dataclass(frozen=True, eq=False)
class _Node:
    """A network input (layer 0), or the ReLU of `source`."""

    layer: int
    source: "Signal | None" = None
    signed: bool = False

    @cached_property
    def halves(self) -> "Signal":
        """A signed input as it survives a ReLU layer: relu(x) - relu(-x)."""
        itself = Signal({self: 1.0})
        return relu(itself) - relu(-itself)


@dataclass(frozen=True, eq=False, repr=False)
class Signal:
    """A value in the formula given to `network`: an affine combination of inputs and neurons.

    Signals and numbers may be added and subtracted, and a signal scaled or divided by a number.

    Raises:
        TypeError: Two signals are multiplied (use `product`), or one is used as a condition.

    >>> network(lambda v: (v[0] - 2 * v[1]) / 4 + 1, inputs=2)([8.0, 2.0])
    array([2.])
    """

    terms: dict[_Node, float]
    offset: float = 0.0

    __array_ufunc__ = None  # so that `numpy_scalar * signal` comes here

    def __add__(self, other: "Signal | float") -> "Signal":
        return weighted_sum([1.0, 1.0], [self, other])

    def __sub__(self, other: "Signal | float") -> "Signal":
        return weighted_sum([1.0, -1.0], [self, other])

    def __rsub__(self, other: float) -> "Signal":
        return weighted_sum([-1.0, 1.0], [self, other])

    def __mul__(self, factor: float) -> "Signal":
        if isinstance(factor, Signal):
            raise TypeError("a ReLU network cannot multiply two signals; use nets.product")
        return weighted_sum([factor], [self])

    def __truediv__(self, divisor: float) -> "Signal":
        return self * (1 / divisor)

    def __neg__(self) -> "Signal":
        return self * -1.0

    def __bool__(self) -> bool:
        raise TypeError("a signal has no truth value; write the formula with relu and maximum")

    __radd__ = __add__
    __rmul__ = __mul__

    @property
    def layer(self) -> int:
        """The first layer after which all its terms are known."""
        return max((node.layer for node in self.terms), default=0)


def weighted_sum(weights: Sequence[float], parts: Sequence[Signal | float]) -> Signal:
    """The sum of `weights[i] * parts[i]`."""
    terms: dict[_Node, float] = {}
    offset = 0.0
    for weight, part in zip(map(float, weights), parts, strict=True):
        signal = part if isinstance(part, Signal) else Signal({}, float(part))
        offset += weight * signal.offset
        for node, coefficient in signal.terms.items():
            terms[node] = terms.get(node, 0.0) + weight * coefficient
    return Signal({node: weight for node, weight in terms.items() if weight}, offset)


def total(parts: Sequence[Signal | float]) -> Signal:
    """The sum of `parts`."""
    return weighted_sum([1.0] * len(parts), parts)


def relu(signal: Signal | float) -> Signal:
    """One new neuron. On a sum that cannot be negative it is the cheapest way to carry it on.

    Args:
        signal: A signal or a number.

    Returns:
        The signal max(signal, 0).

    Raises:
        ValueError: The network would be deeper than 65,536 layers.

    >>> network(lambda v: relu(v[0] - 1), inputs=1)([[0.0], [3.0]]).tolist()
    [[0.0], [2.0]]
    """
    signal = total([signal])
    if not signal.terms:
        return Signal({}, max(signal.offset, 0.0))
    if signal.layer >= MAX_DEPTH:
        raise NetworkTooLarge(f"this network is deeper than the limit of {MAX_DEPTH:,} layers")
    return Signal({_Node(signal.layer + 1, signal): 1.0})


def network(
    formula: Callable[[list[Signal]], Signal | float | Sequence[Signal | float]],
    inputs: int,
    *,
    nonnegative: bool = False,
    min_depth: int = 1,
) -> ReluNet:
    """Lay a formula out in layers.

    A value that skips layers is passed through them, and every such weight counts in the size.

    Args:
        formula: From a list of `Signal`s to a signal or a number, or to a sequence of them.
        inputs: The length of that list.
        nonnegative: A promise that no input is negative. Passing one on then takes one neuron a
            layer rather than two.
        min_depth: Pass the outputs on until there are this many layers.

    Returns:
        The `ReluNet` that computes the formula.

    Raises:
        TypeError: The formula does what a ReLU network cannot, such as multiply two signals.
        ValueError: The network would hold over 2^27 numbers, 2^16 layers or 2^20 inputs.

    >>> net = network(lambda v: relu(v[0] - v[1]) + v[1], inputs=2)
    >>> net([3.0, -5.0]), net.size
    (array([3.]), 7)
    """
    inputs = whole_number("inputs", inputs, 0, MAX_INPUTS)
    min_depth = whole_number("min_depth", min_depth, 1, MAX_DEPTH)
    sources = [_Node(0, signed=not nonnegative) for _ in range(inputs)]
    result = formula([Signal({node: 1.0}) for node in sources])
    rows = [total([part]) for part in (result if isinstance(result, Sequence) else [result])]
    depth = max([min_depth, *(row.layer + 1 for row in rows)])

    # Walk back from the outputs, so that a neuron which nothing reads is never laid out.
    plan: list[tuple[list[Signal], list[_Node]]] = []
    entries = 0
    for layer in range(depth - 1, 0, -1):
        rows = [_without_signed_inputs(row) for row in rows]
        read = list(dict.fromkeys(node for row in rows for node in row.terms))
        plan.append((rows, read))
        _require_within(entries := entries + len(rows) * len(read))
        rows = [_computed_from(node, layer) for node in read]
    plan.append((rows, sources))
    _require_within(entries + len(rows) * inputs)
    # A constant reads no neuron, but a layer must have one.
    return ReluNet.from_layers(
        _matrices(rows, read, max(len(read), int(index > 0)))
        for index, (rows, read) in enumerate(reversed(plan))
    )


def _require_within(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise NetworkTooLarge(
            f"this network has at least {entries:,} entries; the limit is {MAX_ENTRIES:,}"
        )


def _without_signed_inputs(row: Signal) -> Signal:
    parts = [node.halves if node.signed else Signal({node: 1.0}) for node in row.terms]
    return weighted_sum(list(row.terms.values()), parts) + row.offset


def _computed_from(node: _Node, layer: int) -> Signal:
    """What the neuron that holds `node` in `layer` reads: its source, or its earlier copy."""
    if node.source is not None and node.layer == layer:
        return node.source
    return Signal({node: 1.0})


def _matrices(rows: list[Signal], read: list[_Node], width: int) -> tuple[Floats, Floats]:
    column = {node: index for index, node in enumerate(read)}
    weights = np.zeros((max(len(rows), 1), width))
    bias = np.zeros(len(weights))
    for index, row in enumerate(rows):
        weights[index, [column[node] for node in row.terms]] = list(row.terms.values())
        bias[index] = row.offset
    return weights, bias


def affine(weights: ArrayLike, bias: ArrayLike | None = None) -> ReluNet:
    """The network of depth 1 that computes `weights @ x + bias`.

    Args:
        weights: Of shape (out, in).
        bias: Of shape (out,). By default it is zero.

    Raises:
        ValueError: The shapes do not match, or a number is not finite.

    >>> affine([[1, 2]], [3])([10, 100])
    array([213.])
    """
    if bias is None:
        bias = np.zeros(len(weights := parameter("weights", weights, ndim=2)))
    return ReluNet.from_layers([(weights, bias)])


def pass_through(width: int, depth: int, *, nonnegative: bool = False) -> ReluNet:
    """The identity as a network.

    Args:
        width: The number of inputs, and of outputs.
        depth: The number of affine layers.
        nonnegative: A promise that no input is negative, which halves the size.

    Raises:
        TypeError, ValueError: `width` or `depth` is not a whole number within `network`'s limits.

    >>> pass_through(2, depth=3)([-1.0, 4.0])
    array([-1.,  4.])
    """
    return network(lambda inputs: inputs, width, nonnegative=nonnegative, min_depth=depth)


def compose(outer: ReluNet, *inner: ReluNet) -> ReluNet:
    """The network that applies others in turn. Affine layers that meet are merged.

    Args:
        outer: The network that is applied last.
        *inner: Those before it. The last of them is applied first.

    Raises:
        ValueError: One network's outputs do not match the next one's inputs.

    >>> compose(affine([[2.0]]), affine([[1.0]], [3.0]))([1.0])
    array([8.])
    """
    for net in inner:
        if net.outputs != outer.inputs:
            raise ValueError(
                f"cannot compose: {outer} takes {outer.inputs} inputs and {net} gives {net.outputs}"
            )
        (weights, bias), *after = outer.layers
        *before, (last_weights, last_bias) = net.layers
        seam = (weights @ last_weights, weights @ last_bias + bias)
        outer = ReluNet.from_layers([*before, seam, *after])
    return outer


def side_by_side(*nets: ReluNet) -> ReluNet:
    """The network that applies each of several to its own slice of the inputs.

    Args:
        *nets: In the order of their inputs and outputs. Shallow ones are passed through to the end.

    Raises:
        ValueError: There is no network, or the result is past `network`'s limits.

    >>> side_by_side(affine([[2.0]]), affine([[1.0, 1.0]]))([1.0, 3.0, 4.0])
    array([2., 7.])
    """
    if not nets:
        raise ValueError("side_by_side needs at least one network")

    def formula(inputs: list[Signal]) -> list[Signal]:
        unread = iter(inputs)
        return [out for net in nets for out in _applied(net, list(islice(unread, net.inputs)))]

    return network(formula, sum(net.inputs for net in nets))


def _applied(net: ReluNet, signals: list[Signal]) -> list[Signal]:
    for index, (weights, bias) in enumerate(net.to_layers()):
        signals = [relu(signal) for signal in signals] if index else signals
        signals = [weighted_sum(row, signals) + b for row, b in zip(weights, bias, strict=True)]
    return signals
