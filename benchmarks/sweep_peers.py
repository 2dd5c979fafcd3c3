"""A network's largest error on a grid, written by hand for NumPy, PyTorch and plain JAX.

Each peer is handed the contexts and the true values for free. It computes the context's share of
the first layer once for each task, and takes a few tasks at a time, so that it works in cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

Layers = list[tuple[Any, Any]]
Block = Callable[[Any, Any, Any], Any]
"""From the first layer's two shares, and the true values, to the largest error in the block."""


def numpy_block(layers: Layers) -> Block:
    transposed = [(np.ascontiguousarray(weights.T), bias) for weights, bias in layers]

    def block(of_tasks: Any, of_inputs: Any, targets: Any) -> Any:
        values = (of_tasks[:, None] + of_inputs).reshape(targets.size, -1)
        for weights, bias in transposed:
            values = np.maximum(values, 0, out=values) @ weights
            values += bias
        return abs(values[:, 0] - targets.ravel()).max()

    return block


def torch_block(layers: Layers, *, compile: bool = False) -> Block:
    tensors = [(torch.from_numpy(weights), torch.from_numpy(bias)) for weights, bias in layers]

    def block(of_tasks: Any, of_inputs: Any, targets: Any) -> Any:
        values = (of_tasks[:, None] + of_inputs).flatten(0, 1)
        for weights, bias in tensors:
            values = torch.nn.functional.linear(values.relu_(), weights, bias)
        return (values[:, 0] - targets.flatten()).abs().max()

    torch.compiler.reset()
    run = torch.compile(block, dynamic=False) if compile else block
    return torch.inference_mode()(lambda *arrays: run(*map(torch.from_numpy, arrays)))


def vmap_block(layers: Layers) -> Block:
    def predict(of_task: Any, of_input: Any) -> Any:
        values = of_task + of_input
        for weights, bias in layers:
            values = jnp.dot(weights, jax.nn.relu(values)) + bias
        return values[0]

    @jax.jit
    def block(of_tasks: Any, of_inputs: Any, targets: Any) -> Any:
        predictions = jax.vmap(jax.vmap(predict, (None, 0)), (0, None))(of_tasks, of_inputs)
        return abs(predictions - targets).max()

    return block


PEERS: dict[str, Callable[[Layers], Block]] = {
    "NumPy": numpy_block,
    "PyTorch": torch_block,
    "torch.compile": lambda layers: torch_block(layers, compile=True),
    "plain vmap": vmap_block,
}


def largest_error(
    block: Block, first: tuple[Any, Any], contexts: Any, inputs: Any, targets: Any, step: int
) -> float:
    """Run `block` over the grid, `step` tasks at a time. `first` is the network's first layer."""
    weights, bias = first
    of_tasks = contexts @ weights[:, : contexts.shape[1]].T + bias
    of_inputs = inputs @ weights[:, contexts.shape[1] :].T
    with jax.enable_x64(True):
        starts = range(0, len(contexts), step)
        errors = [block(of_tasks[i : i + step], of_inputs, targets[i : i + step]) for i in starts]
        return max(map(float, errors))
