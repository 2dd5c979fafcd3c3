"""A PyTorch `Sequential` as a `ReluNet`. PyTorch itself is never imported."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxadapt.nets.building import affine, compose
from jaxadapt.nets.relu_net import ReluNet

# The pre-forward hooks of these modules compute a layer's weights, and leave its input alone.
_WEIGHT_HOOKS = {f"torch.nn.utils.{name}" for name in ("prune", "weight_norm", "spectral_norm")}
_SAME_IN_TRAINING = {"ParametrizationList", "_WeightNorm", "_Orthogonal"}


def from_torch(model: Any) -> ReluNet:
    """An exact copy of a PyTorch model, which is not changed.

    Args:
        model: A `Sequential` of `Linear` and `ReLU` layers. It may nest, and may hold `Identity`,
            `Flatten` and, in evaluation mode, `Dropout`.

    Returns:
        A `ReluNet`. Pruned, normalised and parametrized weights are those that the next forward
        pass would use.

    Raises:
        TypeError: There is a layer of another kind.
        ValueError: There is any other forward hook, which may compute anything; a layer needs
            `model.eval()`; or the layers' shapes do not match.

    >>> from torch import nn  # doctest: +SKIP
    >>> from_torch(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)))  # doctest: +SKIP
    ReluNet(3-8-1)
    """
    _require_no_global_hooks()
    net, rectified = None, False
    for name, layer in _layers("model", model):
        if _kind(layer) == "ReLU":
            rectified = True
            continue
        linear = affine(*_current_weights(name, layer))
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
    if (kind := _kind(module)) is not None:
        _require_own_forward(name, module)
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
    cls = type(module)
    if cls.__module__ == "torch.nn.utils.parametrize":  # a subclass that only adds properties
        cls = cls.__mro__[1]
    return cls.__name__ if cls.__module__.startswith("torch.nn.modules.") else None


def _require_no_global_hooks() -> None:
    registry = sys.modules.get("torch.nn.modules.module")
    for hook in _hooks(registry, "_global_forward_pre_hooks", "_global_forward_hooks"):
        raise ValueError(
            f"a global forward hook, {_name(hook)}, may change what every layer computes; "
            "remove it first"
        )
    if getattr(sys.modules.get("torch.nn.utils.parametrize"), "_cache_enabled", False):
        raise ValueError("call from_torch outside parametrize.cached(), whose weights may be stale")


def _require_own_forward(name: str, module: Any) -> None:
    """Refuse whatever would run in place of the `forward` of PyTorch's class, or around it."""
    if forward := getattr(module, "forward", None):
        # Unlike `__module__`, its globals are not copied by `functools.wraps`.
        home = getattr(forward, "__globals__", {}).get("__name__", "")
        if not home.startswith("torch.nn.modules.") or forward != type(module).forward.__get__(
            module
        ):
            raise ValueError(
                f"{name} has its forward replaced by {_name(forward)}, which may compute anything. "
                "Restore it, or write the model as a JAX function."
            )
    before = _hooks(module, "_forward_pre_hooks")
    if _kind(module) == "Linear":
        before = [hook for hook in before if _home(hook) not in _WEIGHT_HOOKS]
    for hook in before + _hooks(module, "_forward_hooks"):
        raise ValueError(
            f"{name} has a forward hook, {_name(hook)}, which may change what it computes. "
            "Remove the hook, or write the model as a JAX function."
        )


def _current_weights(name: str, layer: Any) -> tuple[Any, Any]:
    """The weight and the bias of the next forward pass. `layer.weight` is that of the last one."""
    if not (_hooks(layer, "_forward_pre_hooks") or hasattr(layer, "parametrizations")):
        return _weights(layer)
    _require_evaluation_mode(name, layer)
    # Hooks write to their layer, so they get a copy. Tensors that they computed cannot be copied.
    computed = {
        id(value): value.detach()
        for part in layer.modules()
        for value in vars(part).values()
        if hasattr(value, "grad_fn")
    }
    replica = copy.deepcopy(layer, computed)
    if (weights := _weights(replica)) != _weights(replica):
        raise ValueError(f"{name} has weights that are NaN or change from one call to the next")
    return weights


def _require_evaluation_mode(name: str, layer: Any) -> None:
    """In training, `spectral_norm` iterates at each call, and a parametrization may draw noise."""
    hooks = _hooks(layer, "_forward_pre_hooks") if layer.training else []
    moving = [hook for hook in hooks if _home(hook) == "torch.nn.utils.spectral_norm"]
    moving += [
        part
        for chain in getattr(layer, "parametrizations", {}).values()
        for part in chain.modules()
        if part.training and type(part).__name__ not in _SAME_IN_TRAINING
    ]
    for part in moving:
        raise ValueError(f"{name} has a {_name(part)} in training mode; call model.eval() first")


def _weights(layer: Any) -> tuple[Any, Any]:
    for hook in _hooks(layer, "_forward_pre_hooks"):
        hook(layer, ())
    weight, bias = layer.weight, layer.bias
    return weight.tolist(), None if bias is None else bias.tolist()


def _hooks(owner: Any, *registries: str) -> list[Any]:
    return [hook for registry in registries for hook in getattr(owner, registry, {}).values()]


def _home(hook: Any) -> str | None:
    """The module that defines how a hook is called. A user's pruning method inherits PyTorch's."""
    return getattr(type(hook).__call__, "__module__", None)


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).lstrip("_")
