"""The kernel for any traced function."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.measure.kernels.footprint import Footprint
from jaxadapt.runtime.programs import Program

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
