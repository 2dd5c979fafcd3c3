"""The kernel for sparse networks: one fused expression for each gadget, looped over its copies."""

import operator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.context import Context
from jaxadapt.measure.kernels.components import Copy, Wiring, gadgets, structural
from jaxadapt.measure.kernels.footprint import Footprint
from jaxadapt.measure.kernels.split import Side, SplitNet, Taps
from jaxadapt.nets.relu_net import rectify

MAX_TERMS = 600
"""Compile time grows steeply with the expressions' length. Past this, go a layer at a time."""
_UNROLLED_TERMS = 128
"""Copies with at most this many terms in all are written out; a loop would cost more."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gadget:
    """Copies of one block. Each array has a row for each copy."""

    weights: Any
    context_taps: Any
    input_taps: Any
    wiring: tuple[Wiring, ...] = field(metadata={"static": True})
    constants: tuple[float | None, ...] = field(metadata={"static": True})
    """A weight that is compiled in, or None for the next column of `weights`."""

    @classmethod
    def of(cls, wiring: tuple[Wiring, ...], copies: list[Copy]) -> "Gadget":
        weights, context_taps, input_taps = map(np.array, zip(*copies, strict=True))
        constants = tuple(map(structural, weights.T.tolist()))
        free = weights[:, [constant is None for constant in constants]]
        return cls(
            free, context_taps.astype("int32"), input_taps.astype("int32"), wiring, constants
        )

    @property
    def looped(self) -> bool:
        return len(self.weights) > 1 and len(self.weights) * len(self.constants) > _UNROLLED_TERMS

    @property
    def compiled_terms(self) -> int:
        return len(self.constants) * (1 if self.looped else len(self.weights))

    def value(self, weights: Any, context_taps: Any, input_taps: Any) -> Any:
        """One copy's share of the output. The items of the three arguments broadcast together."""
        free, of_context, of_input = iter(weights), iter(context_taps), iter(input_taps)
        numbers = (next(free) if constant is None else constant for constant in self.constants)
        values: list[Any] = []
        for neuron in self.wiring:
            parts = [next(numbers) * values[source] for source in neuron.sources]
            parts += [next(numbers)] if neuron.bias else []
            parts += [next(of_context)] if neuron.context_tap else []
            parts += [next(of_input)] if neuron.input_tap else []
            total = jnp.asarray(reduce(operator.add, parts)) if parts else 0.0
            values.append(rectify(total) if neuron.rectified else total)
        return values[-1]

    def per_task(self, all_taps: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The copies' context taps and, if they are looped, their values on zero input taps."""
        taps = all_taps[self.context_taps]
        if not self.looped:
            return taps, None
        silence = jnp.zeros((self.input_taps.shape[1], all_taps.shape[1]))
        return taps, jax.vmap(self.value, (0, 0, None))(self.weights, taps, silence)

    def add_to(self, total: jax.Array, shared: tuple[Any, Any], all_taps: jax.Array) -> jax.Array:
        """Add every copy's share to `total`, of shape (inputs, tasks)."""
        (context_taps, idle), input_taps = shared, all_taps[self.input_taps]

        def add(copy: Any, total: jax.Array) -> Any:
            taps = context_taps[copy][:, None, :], input_taps[copy][:, :, None]
            return total + self.value(self.weights[copy], *taps)

        if not self.looped:
            return reduce(lambda total, copy: add(copy, total), range(len(self.weights)), total)
        # Gadgets are mostly local. A copy whose input taps are 0 on the whole tile is not run.
        active = (input_taps != 0).any(axis=(1, 2))
        order = jnp.argsort(~active)
        total += (~active).astype(float) @ idle
        result: jax.Array = jax.lax.fori_loop(0, active.sum(), lambda i, t: add(order[i], t), total)
        return result


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BlockKernel:
    """A network whose mixed neurons form a few small gadgets."""

    context_side: Side
    input_side: Side
    gadgets: list[Gadget]

    @property
    def footprint(self) -> Footprint:
        # Each copy gathers its taps, and has a value for when it is idle.
        of_task = sum(g.context_taps.size + len(g.weights) for g in self.gadgets)
        of_input = sum(g.input_taps.size for g in self.gadgets)
        return Footprint(1, self.context_side.width + of_task, self.input_side.width + of_input)

    @classmethod
    def of(cls, net: SplitNet) -> "BlockKernel | None":
        """None if the network has no such form."""
        found = [Gadget.of(*gadget) for gadget in gadgets(net.mixed).items()]
        if sum(gadget.compiled_terms for gadget in found) > MAX_TERMS:
            return None
        return cls(net.context_side, net.input_side, sorted(found, key=lambda g: not g.looped))

    def per_task(self, stacked: Context) -> tuple[int, list[Any]]:
        taps = _concatenated(self.context_side.of_contexts(stacked), len(stacked.y))
        return len(stacked.y), [gadget.per_task(taps) for gadget in self.gadgets]

    def per_pair(self, shared: tuple[int, list[Any]], inputs: jax.Array) -> jax.Array:
        tasks, of_gadgets = shared
        taps = _concatenated(self.input_side.of_inputs(inputs), len(inputs))
        total = jnp.zeros((len(inputs), tasks))
        for gadget, of_gadget in zip(self.gadgets, of_gadgets, strict=True):
            total = gadget.add_to(total, of_gadget, taps)
        return total


def _concatenated(taps: Taps, batch: int) -> jax.Array:
    return jnp.concatenate([jnp.zeros((0, batch)), *(tap for tap in taps if tap is not None)])
