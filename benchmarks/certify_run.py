"""One solver on one problem, cold and then warm, for certify.py to call in a fresh process."""

import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from certify_peers import PEERS, Layers, Outcome, forward, maximum
from timing import timed

TOL = 1e-6


def ours(layers: Layers, lo: Any, hi: Any, seconds: float) -> Callable[[], Outcome]:
    from jaxadapt import Box, Family, InContext, ReluNet, certify

    # A signed maximum is posed as an error by a target far below the network.
    samples = forward(layers, np.random.default_rng(0).uniform(lo, hi, (1024, len(lo))))
    shift = float(np.ceil(100 + 10 * abs(samples).max()))

    def solve() -> Outcome:
        family = Family(lambda _, x: -shift, (), Box(lo, hi))
        result = certify(
            family, InContext([], ReluNet.from_layers(layers)), tol=TOL, seconds=seconds
        )
        return Outcome(result.lower - shift, result.upper - shift, result.boxes)

    return solve


def theirs(peer: str, layers: Layers, lo: Any, hi: Any, seconds: float) -> Callable[[], Outcome]:
    importlib.import_module(peer)
    bound = PEERS[peer](layers)
    return lambda: maximum(bound, layers, lo, hi, TOL, seconds)


def main(solver: str, seconds: str) -> None:
    """Read the layers and the box as JSON, and print the times, imports aside, and the outcome."""
    weights, lo, hi = json.load(sys.stdin)
    problem = [(np.array(w), np.array(b)) for w, b in weights], np.array(lo), np.array(hi)
    solve = (
        ours(*problem, float(seconds))
        if solver == "jaxadapt"
        else theirs(solver, *problem, float(seconds))
    )
    cold, outcome = timed(solve)
    warm = timed(solve, repeats=3)[0] if cold < 1.5 else None
    print(json.dumps([cold, warm, *outcome]))


if __name__ == "__main__":
    main(*sys.argv[1:])
