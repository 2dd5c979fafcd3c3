"""The agent that refutes Theorem 4.3(iii), by passing results through its own query points.

A query may sit anywhere inside its static hat, so its offset can carry a number to the next query
map. N - 1 small networks then chain into one that is N - 1 times as large.
"""

from functools import partial

import numpy as np

from jaxadapt.core.learners import Agent
from jaxadapt.nets.gadgets import tent
from jaxadapt.nets.signals import Signal, network, relu
from jaxadapt.paper.hats import predictors
from jaxadapt.paper.hats.layout import Hats

SHIFT = 1 / 8
"""How far a query may stray from its node, in half-widths."""


def shares_of(hats: Hats, folds: int) -> list[int]:
    """How often each query map folds, for the address 2/3 + T^(folds + 1)(s_1)/3."""
    return [len(part) for part in np.array_split(np.arange(folds + 1), hats.queries - 1)]


def relay_agent(hats: Hats, folds: int) -> Agent:
    """The agent for `AddressSpike(hats.queries, Tent(folds))`."""
    maps, shift, shares = hats.queries - 1, SHIFT * hats.delta, shares_of(hats, folds)

    def next_query(inputs: list[Signal], n: int) -> Signal:
        carried = inputs[1] if n == 1 else (inputs[-2] - hats.nodes[n - 1]) / shift
        folded = tent(carried, shares[n - 1])
        # The last query is clamped, since a rounded 1/3 could otherwise take it past 1.
        return hats.nodes[n] + shift * folded if n < maps else 1 - relu(1 - folded) / 3

    query = [network(partial(next_query, n=n), 2 * n) for n in range(1, maps + 1)]
    predict = predictors.predictor(hats, predictors.multiplier_free)
    return Agent(hats.nodes[0], query, predict, hats.queries)
