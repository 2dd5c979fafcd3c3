"""A PyTorch `Sequential` as a `ReluNet`. PyTorch itself is never imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxadapt.nets.algebra import affine, compose
from jaxadapt.nets.relu_net import ReluNet


def from_torch(model: Any) -> ReluNet:
    """An exact copy of a `Sequential` of `Linear` and `ReLU` layers.

    It may nest, and may hold `Identity`, `Flatten` and, in evaluation mode, `Dropout`.
    """
    net, rectified = None, False
    for name, layer in _layers("model", model):
        if _kind(layer) == "ReLU":
            rectified = True
            continue
        linear = affine(layer.weight.tolist(), None if layer.bias is None else layer.bias.tolist())
        if net is None and rectified:
            net = affine(np.eye(linear.inputs))
        if net is None:
            net = linear
        elif net.outputs != linear.inputs:
            raise ValueError(f"{name} takes {linear.inputs} inputs but is given {net.outputs}")
        else:
            net = ReluNet(net.layers + linear.layers) if rectified else compose(linear, net)
        rectified = False
    if net is None:
        raise ValueError("model must hold at least one Linear layer")
    # A `ReluNet` ends with an affine layer.
    return ReluNet(net.layers + affine(np.eye(net.outputs)).layers) if rectified else net


def _layers(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    """The `Linear` and `ReLU` layers in the order that they run."""
    kind = _kind(module)
    if kind == "Sequential":
        for index, child in enumerate(module):
            yield from _layers(f"{name}[{index}]", child)
    elif kind in ("Linear", "ReLU"):
        yield name, module
    elif kind == "Dropout" and module.training:
        raise ValueError(f"{name} is a Dropout in training mode; call model.eval() first")
    elif kind not in ("Dropout", "Flatten", "Identity"):
        raise TypeError(
            f"{name} must be a torch.nn Sequential, Linear or ReLU, got {type(module).__name__}. "
            "Write any other model as a JAX function."
        )


def _kind(module: Any) -> str | None:
    """The name of one of PyTorch's own classes. A subclass may compute anything, so it has none."""
    own = type(module).__module__.startswith("torch.nn.modules.")
    return type(module).__name__ if own else None
