"""`sweep` beside four peers, on the same layers, points and dtype: python benchmarks/sweep.py"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import jax
import numpy as np
import typer
from sweep_peers import PEERS, largest_error
from timing import print_header, print_row, timed

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.core.spaces import Region
from jaxadapt.paper.address_spike import relay_agent

Case = tuple[ja.Family, ja.Learner]


def value(queries: int) -> Case:
    family = paper.PointedValue(queries, paper.Tent(20))
    return family, paper.value_agent(family, 4.0**-7)


def path(dim: int, depth: int) -> Case:
    family = paper.CubicalPath(dim, depth, eta=0.3)
    return family, paper.path_agent(family)


def address(queries: int) -> Case:
    family = paper.AddressSpike(queries, paper.Tent(12))
    return family, relay_agent(family.hats, 12)


def dense(width: int) -> Case:
    family, rng = paper.PointedValue(8, paper.Tent(20)), np.random.default_rng(0)
    shapes = pairwise([17, width, width, width, 1])
    layers = [(rng.normal(size=(b, a)) / a**0.5, rng.normal(size=b)) for a, b in shapes]
    return family, ja.InContext(family.hats.nodes, ja.ReluNet.from_layers(layers))


# Each grid is sized so that the peers take a few seconds on it.
CASES: dict[str, tuple[Callable[[], Case], int, int]] = {
    "value-8": (partial(value, 8), 2048, 2048),
    "value-24": (partial(value, 24), 512, 1024),
    "value-64": (partial(value, 64), 128, 512),
    "path-2-6": (partial(path, 2, 6), 2048, 2048),
    "path-3-4": (partial(path, 3, 4), 1024, 2048),
    "address-4": (partial(address, 4), 8192, 4096),
    "address-24": (partial(address, 24), 2048, 4096),
    "dense-64": (partial(dense, 64), 1024, 2048),
    "dense-128": (partial(dense, 128), 512, 2048),
    "dense-256": (partial(dense, 256), 256, 1024),
}


def for_the_peers(family: ja.Family, learner: ja.Learner, tasks: Any, inputs: Any) -> Any:
    with jax.enable_x64(True):
        contexts = jax.jit(jax.vmap(lambda t: ja.rollout(family, learner, t).flat()))(tasks)
        targets = jax.jit(jax.vmap(jax.vmap(family, (None, 0)), (0, None)))(tasks, inputs)
        return np.array(contexts), inputs.reshape(len(inputs), -1), np.array(targets)


def peer_seconds(name: str, layers: Any, arrays: Any, expected: float) -> float:
    """Its time at the best of three block sizes, which are tried on a part of the grid."""
    block, (contexts, inputs, targets) = PEERS[name](layers[1:]), arrays
    part = max(len(contexts) // 32, 16)
    trial = partial(largest_error, block, layers[0], contexts[:part], inputs, targets[:part])
    step = min((1, 4, 16), key=lambda step: timed(partial(trial, step), repeats=2)[0])
    seconds, error = timed(partial(largest_error, block, layers[0], *arrays, step))
    if not math.isclose(error, expected, rel_tol=1e-9, abs_tol=1e-12):
        raise AssertionError(f"{name} finds {error}, and sweep {expected}")
    return seconds


def main(cases: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Millions of pairs a second, warm, and the seconds that a first sweep of that grid takes."""
    print_header("case", "size", "grid", *PEERS, "sweep", "ratio", "cold s")
    for case in cases or CASES:
        build, task_count, input_count = CASES[case]
        (family, learner), rng = build(), np.random.default_rng(1)
        tasks, inputs = (
            region.point(region.from_unit(rng.random((count, region.dim))))
            for region, count in (
                (Region.of(family.tasks), task_count),
                (Region.of(family.domain), input_count),
            )
        )
        ours = partial(ja.sweep, family, learner, tasks, inputs)
        (cold, result), (warm, _) = timed(ours), timed(ours, repeats=3)

        assert isinstance(learner.predict, ja.ReluNet)
        layers, arrays = learner.predict.to_layers(), for_the_peers(family, learner, tasks, inputs)
        peers = [peer_seconds(name, layers, arrays, result.lower) for name in PEERS]
        pairs = task_count * input_count
        rates = (pairs / seconds / 1e6 for seconds in (*peers, warm))
        grid = f"{task_count} x {input_count}"
        print_row(case, learner.size, grid, *rates, min(peers) / warm, cold)


if __name__ == "__main__":
    typer.run(main)
