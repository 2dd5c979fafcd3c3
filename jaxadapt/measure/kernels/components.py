"""The mixed neurons of a sparse network as independent blocks, grouped by their wiring.

The output is a sum over blocks that share no neuron. Blocks with the same pattern of zeros and
signs are copies of one gadget, which is compiled once however many copies there are.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxadapt.measure.kernels.split import MixedLayer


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
