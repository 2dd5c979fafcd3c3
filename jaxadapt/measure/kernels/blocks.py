"""The kernel for sparse networks: one fused expression for each gadget, looped over its copies.

The output is a sum over blocks that share no neuron. Blocks with the same pattern of zeros and
signs are copies of one gadget, which is compiled once however many copies there are.
"""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxadapt.core.learners import Context
from jaxadapt.measure.kernels.networks import MixedLayer, Side, SplitNet, Taps
from jaxadapt.nets.relu_net import rectify
from jaxadapt.solvers.objective import Footprint


@dataclass(eq=False)
class Neuron:
    """A mixed neuron. Its taps are rows of all the layers' taps, concatenated."""

    terms: dict["Neuron", float]
    bias: float = 0.0
    context_tap: int | None = None
    input_tap: int | None = None
    colour: int = field(init=False)

    def __post_init__(self) -> None:
        # Neurons that are wired alike get one colour, in whatever order the layers list them.
        reads = sorted((weight > 0, source.colour) for source, weight in self.terms.items())
        self.colour = hash((*reads, np.sign(self.bias), *(tap is None for tap in self.taps)))

    @property
    def taps(self) -> tuple[int | None, int | None]:
        return self.context_tap, self.input_tap

    @property
    def never_negative(self) -> bool:
        return self.taps == (None, None) and min([self.bias, *self.terms.values()]) >= 0


class Wiring(NamedTuple):
    """What a neuron of a block reads: earlier neurons, by position, and perhaps more."""

    sources: tuple[int, ...]
    bias: bool
    context_tap: bool
    input_tap: bool
    rectified: bool


class Copy(NamedTuple):
    """One block's numbers, in the order in which its wiring uses them."""

    weights: list[float]
    context_taps: list[int]
    input_taps: list[int]


def gadgets(layers: list[MixedLayer]) -> dict[tuple[Wiring, ...], list[Copy]]:
    """Each distinct block with its copies. A block's last neuron is its share of the output."""
    output = _output_neuron(layers)
    connected = DisjointSet()
    for neuron in _in_order(output)[:-1]:
        connected.add(neuron)
        for source in neuron.terms:
            connected.merge(neuron, source)
    shares: dict[Neuron, dict[Neuron, float]] = defaultdict(dict)
    for source, weight in output.terms.items():
        shares[connected[source]][source] = weight

    found: dict[tuple[Wiring, ...], list[Copy]] = defaultdict(list)
    for share in (*map(Neuron, shares.values()), Neuron({}, output.bias, *output.taps)):
        wiring, copy = _describe(share)
        found[wiring].append(copy)
    return found


def _output_neuron(layers: list[MixedLayer]) -> Neuron:
    before: list[Neuron] = []
    context_row = input_row = 0
    for layer in layers:
        now = []
        for row, bias in enumerate(layer.bias.tolist()):
            terms: dict[Neuron, float] = defaultdict(float)
            for column in np.flatnonzero(layer.pattern[row]):
                terms[before[column]] += float(layer.weights[row, column])
            context_tap = context_row + row if layer.context_tapped[row] else None
            input_tap = input_row + row if layer.input_tapped[row] else None
            neuron = Neuron(dict(terms), bias, context_tap, input_tap)
            only_carries = neuron.never_negative and not bias and list(terms.values()) == [1]
            now.append(next(iter(terms)) if only_carries and layer is not layers[-1] else neuron)
        context_row += len(now) * bool(layer.context_tapped.any())
        input_row += len(now) * bool(layer.input_tapped.any())
        before = now
    return before[0]


def _sources(neuron: Neuron) -> list[Neuron]:
    return sorted(neuron.terms, key=lambda source: (neuron.terms[source] < 0, source.colour))


def _in_order(last: Neuron) -> list[Neuron]:
    """`last` and all that it depends on, each after its sources, in an order set by the wiring."""
    done: dict[Neuron, None] = {}
    waiting = [(last, False)]
    while waiting:
        neuron, ready = waiting.pop()
        if ready:
            done[neuron] = None
        elif neuron not in done:
            waiting += [(neuron, True), *((source, False) for source in _sources(neuron))]
    return list(done)


def _describe(share: Neuron) -> tuple[tuple[Wiring, ...], Copy]:
    position = {neuron: index for index, neuron in enumerate(_in_order(share))}
    wiring, copy = [], Copy([], [], [])
    for neuron in position:
        sources = _sources(neuron)
        copy.weights.extend(neuron.terms[source] for source in sources)
        copy.weights.extend([neuron.bias] if neuron.bias else [])
        for rows, tap in zip((copy.context_taps, copy.input_taps), neuron.taps, strict=True):
            rows.extend([] if tap is None else [tap])
        wiring.append(
            Wiring(
                tuple(position[source] for source in sources),
                bias=bool(neuron.bias),
                context_tap=neuron.context_tap is not None,
                input_tap=neuron.input_tap is not None,
                rectified=neuron is not share and not neuron.never_negative,
            )
        )
    return tuple(wiring), copy


def structural(weights: list[float]) -> float | None:
    """The power of two that all copies have here, if any. It is wiring more than it is data."""
    first = weights[0]
    return first if abs(math.frexp(first)[0]) == 0.5 and set(weights) == {first} else None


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
