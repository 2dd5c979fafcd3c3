"""New networks from old ones."""

from itertools import islice
from typing import Any

import numpy as np

from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.signals import Signal, network, relu, weighted_sum


def affine(weights: Any, bias: Any = None) -> ReluNet:
    """The network of depth 1 that computes `weights @ x + bias`."""
    return ReluNet.from_layers([(weights, np.zeros(len(weights)) if bias is None else bias)])


def pass_through(width: int, depth: int, *, nonnegative: bool = False) -> ReluNet:
    """The identity in `depth` layers; half the size if only for `nonnegative` inputs."""
    return network(lambda inputs: inputs, width, nonnegative=nonnegative, min_depth=depth)


def compose(outer: ReluNet, *inner: ReluNet) -> ReluNet:
    """`outer` after the others, the last of them first. Affine layers that meet are merged.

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
    """Each network on its own slice of the inputs. Shallow ones are passed through to the end."""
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
