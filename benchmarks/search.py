"""`worst_case` beside differential evolution and CMA-ES: python benchmarks/search.py

The peers get a jitted, vectorised objective. They are told the maximum, stop on reaching 99.9% of
it, and restart until then. `worst_case` is told nothing and runs to its own end.
"""

import runpy
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import cma
import jax
import numpy as np
import typer
from scipy.optimize import differential_evolution
from timing import print_header, print_row, timed

import jaxadapt as ja
from jaxadapt.core.spaces import Region

KNOWN = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "known_maxima.py"))
SHARE = 0.999
Objective = Callable[[np.ndarray], np.ndarray]


class Stop(Exception):
    """The target is reached, or the time is up."""


def evolution(objective: Objective, dim: int, seed: int, restart: int) -> None:
    options: dict[str, Any] = {"vectorized": True, "updating": "deferred", "polish": False}
    differential_evolution(
        lambda columns: objective(columns.T),
        [(0, 1)] * dim,
        tol=1e-4,
        rng=[seed, restart],
        **options,
    )


def cma_es(objective: Objective, dim: int, seed: int, restart: int) -> None:
    """With the population doubled at each restart, up to 32 times."""
    population = (4 + int(3 * np.log(dim))) << min(restart, 5)
    options = {
        "bounds": [0, 1],
        "verbose": -9,
        "popsize": population,
        "seed": 1 + 1000 * seed + restart,
    }
    strategy = cma.CMAEvolutionStrategy(
        np.random.default_rng([seed, restart]).random(dim), 0.3, options
    )
    while not strategy.stop():
        points = strategy.ask()
        strategy.tell(points, objective(np.array(points)).tolist())


def race(peer: Any, values: Any, region: Region, maximum: float, limit: float, seed: int) -> bool:
    """Whether `peer` reaches the target within `limit` seconds."""
    deadline, best = time.perf_counter() + limit, 0.0

    def objective(fractions: np.ndarray) -> np.ndarray:
        nonlocal best
        shares = np.asarray(values(region.from_unit(fractions))) / maximum
        best = max(best, shares.max())
        if best >= SHARE or time.perf_counter() > deadline:
            raise Stop
        return -shares

    with suppress(Stop), jax.enable_x64(True):
        for restart in count():
            peer(objective, region.dim, seed, restart)
    return best >= SHARE


def jitted_objective(family: ja.Family, region: Region) -> Any:
    """Compiled beforehand for every population size that a peer will use."""
    values = jax.jit(jax.vmap(lambda row: abs(family(*region.point(row)))))
    with jax.enable_x64(True):
        for size in [15 * region.dim, *((4 + int(3 * np.log(region.dim))) << k for k in range(6))]:
            values(np.zeros((size, region.dim)))
    return values


def main(seeds: int = 3, limit: float = 2.0, instance: int = 7) -> None:
    """Mean seconds and misses. A peer's miss counts as `limit` seconds."""
    print_header("landscape", "worst_case", "differential evolution", "CMA-ES")
    totals = np.zeros((3, 2))
    for landscape in KNOWN["LANDSCAPES"]:
        family, maximum = landscape(np.random.default_rng(instance))
        region = Region.of((family.tasks, family.domain))

        def ours(seed: int, family: ja.Family = family, maximum: float = maximum) -> bool:
            return bool(ja.worst_case(family, KNOWN["SILENT"], seed=seed).lower >= SHARE * maximum)

        ours(seeds)
        shared = jitted_objective(family, region), region, maximum, limit
        solvers = ours, partial(race, evolution, *shared), partial(race, cma_es, *shared)
        runs = np.array([[timed(partial(solve, s)) for s in range(seeds)] for solve in solvers])
        scores = np.stack([runs[..., 0].mean(axis=1), seeds - runs[..., 1].sum(axis=1)], axis=1)
        totals += scores
        print_row(landscape.__name__.replace("_", " "), *map(described, scores))
    print_row("all", *map(described, totals))


def described(score: np.ndarray) -> str:
    seconds, misses = score
    return f"{seconds:.3f}" + (f", {misses:.0f} missed" if misses else "")


if __name__ == "__main__":
    typer.run(main)
