"""Fast ways to evaluate a function on every pair of a tile of tasks and a tile of inputs."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxadapt.measure.kernels.blocks import BlockKernel
from jaxadapt.measure.kernels.networks import LayeredKernel, Sparsity, SplitNet, cached_by_weights
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.programs import Program
from jaxadapt.runtime.tracing import Traced
from jaxadapt.solvers.objective import Footprint

_SHARED_BY = 256
"""About how many pairs of a tile share what depends only on the task, or only on the input."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FunctionKernel:
    """A scalar function, cut where its last argument first matters."""

    captured: list[Any]
    program: Program = field(metadata={"static": True})

    @property
    def footprint(self) -> Footprint:
        task, x = slice(len(self.captured), -1), slice(-1, None)
        alone = self.program.footprint(task), self.program.footprint(x)
        return Footprint(max(self.program.footprint(task, x), max(alone) // _SHARED_BY), *alone)

    def per_task(self, stacked: Any) -> Any:
        leaves = jax.tree.leaves(stacked)
        early, late = self.program.split(varying=1)
        # What depends on neither argument, such as a model's weights, is not copied for each task.
        varying = early.outputs_that_vary(slice(len(self.captured), None))
        axes = [-1 if varies else None for varies in varying]

        def prepare(*task: Any) -> list[Any]:
            return early(*self.captured, *task)

        return late, axes, jax.vmap(prepare, out_axes=axes)(*leaves) if leaves else prepare()

    def per_pair(self, shared: Any, inputs: jax.Array) -> jax.Array:
        late, axes, handed = shared

        def on_all_tasks(x: jax.Array) -> jax.Array:
            if not any(axes):
                return jnp.asarray(late(*handed, x)[0])[None]
            values: jax.Array = jax.vmap(late, [*axes, None])(*handed, x)[0]
            return values

        return jax.vmap(on_all_tasks)(inputs)


class Kernel(Protocol):
    """A function of (a task or its context, an input), in two stages. It is a pytree.

    Tasks run along the last axis of every result, where the processor's vector lanes are.
    """

    @property
    def footprint(self) -> Footprint:
        """How many numbers it holds at once."""

    def per_task(self, stacked: Any) -> Any:
        """Everything that does not need the input, for tasks or contexts stacked on axis 0."""

    def per_pair(self, shared: Any, inputs: jax.Array) -> jax.Array:
        """The values, of shape (inputs, tasks), from what `per_task` gave."""


def kernel_for(function: Traced | ReluNet, input_dim: int) -> Kernel:
    """The fastest kernel for a function whose last argument, or last inputs, are the input."""
    if isinstance(function, Traced):
        return FunctionKernel(function.captured, function.program)
    return _network_kernel(Sparsity.of(function), input_dim)


@cached_by_weights
def _network_kernel(net: Sparsity, input_dim: int) -> Kernel:
    split = SplitNet.of(net, input_dim)
    return (None if net.dense else BlockKernel.of(split)) or LayeredKernel.of(split)
