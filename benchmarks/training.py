"""How good trained learners are, and how long they take: `python benchmarks/training.py PART`."""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import optax
from timing import print_header, print_row

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.regimes import training
from jaxadapt.regimes.training import population, train_both

UNIT = ja.Box(0, 1)


def ramp(a: Any, x: Any) -> Any:
    return jnp.clip(16 * (x - a) + 0.5, 0, 1)


def signpost(task: Any, x: Any) -> Any:
    """A plateau at the left end whose level tells where a narrow hat of unknown height stands."""
    place, height = task
    hat = jax.nn.relu(1 - 16 * abs(x - 0.3 - 0.6 * place))
    return place * jnp.clip(2 - 10 * x, 0, 1) + height * hat


def sinusoid(task: Any, x: Any) -> Any:
    frequency, phase = task
    return 0.5 + 0.5 * jnp.sin(frequency * x + phase)


RAMP = ja.Family(ramp, UNIT, UNIT)
SIGNPOST = ja.Family(signpost, (UNIT, UNIT), UNIT)
SINUSOIDS = ja.Family(sinusoid, (ja.Box(1, 10), ja.Box(0, 2 * jnp.pi)), UNIT)
LINEAR = ja.Family(jnp.dot, ja.Box(-1, [1, 1, 1]), ja.Box(-1, [1, 1, 1]))


def report(label: str, family: ja.Family, **options: Any) -> None:
    """Train both learners and print the worst errors found, which are lower bounds."""
    start = time.perf_counter()
    both = train_both(family, **options)
    seconds = time.perf_counter() - start
    fixed, agent = (ja.worst_case(family, learner).lower for learner in both if learner)
    print(f"{label}: in-context {fixed:.3f}, agent {agent:.3f}, {seconds:.1f} s", flush=True)


def over_seeds(family: ja.Family, seeds: int) -> None:
    for seed in range(seeds):
        report(f"seed {seed}", family, queries=4, weights=300, seed=seed)


def budgets(_: int) -> None:
    for weights in (5, 20, 50):
        report(f"ramp, m = {weights}", RAMP, queries=4, weights=weights)


def transformers(_: int) -> None:
    for label, family in {"ramp": RAMP, "sinusoids": SINUSOIDS}.items():
        for predictor in ("relu", "transformer"):
            report(f"{label}, {predictor}", family, queries=4, weights=300, predictor=predictor)


def paper_families(_: int) -> None:
    """Each at the size of its constructed agent, or at 300 where that is no network."""
    path = paper.CubicalPath(dim=1, depth=5)
    value = paper.PointedValue(queries=3, hard=paper.Tent(52))
    address = paper.AddressSpike(queries=3, hard=paper.Tent(52))
    cases = {
        "cubical path": (path, paper.path_agent(path)),
        "pointed value": (value, paper.value_agent(value, 2**-12)),
        "address spike": (address, paper.address_agent(address)),
    }
    for label, (family, built) in cases.items():
        error = ja.worst_case(family, built).lower
        print(f"{label}: constructed {built}, error {error:.3g}")
        report("  trained", family, queries=built.budget, weights=built.size or 300)


CASES = {
    "sinusoids, m = 300": (SINUSOIDS, 300),
    "linear, m = 300": (LINEAR, 300),
    "ramp, m = 300": (RAMP, 300),
    "ramp, m = 20": (RAMP, 20),
}


def trained_with(
    case: tuple[ja.Family, int], optimiser: Any, rate: float, steps: int, seed: int
) -> tuple[float, float]:
    """The worst error found, and the warm CPU seconds of training without its final measuring."""
    family, weights = case
    # Only on the ramp does adapting help.
    train = partial(ja.train, family, queries=4, weights=weights, seeds=4, adaptive=family is RAMP)
    with (
        patch.multiple(population, OPTIMISER=optimiser, PEAK_RATE=rate),
        patch.object(training, "beats", lambda _, one, other: one.error < other.error),
    ):
        train(steps=1)
        start = time.process_time()
        learner = train(steps=steps, seed=seed)
        seconds = time.process_time() - start
    return ja.sweep(family, learner, tasks=4096, inputs=1024).lower, seconds


def optimisers(seeds: int) -> None:
    """Our SOAP beside optax's Adam and Muon, as medians over seeds of the error on a grid.

    A peer gets the best of three peak rates for each family, judged on seed 0. It then runs with
    SOAP's steps, and with as many as fit in SOAP's CPU time.
    """
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    muon = optax.contrib.scale_by_muon(
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: matrix, tree)
    )
    peers = {"Adam": optax.scale_by_adam(b2=0.99), "Muon": muon}
    run = cache(trained_with)

    def row(label: str, name: str, case: tuple[ja.Family, int], *settings: Any) -> float:
        errors, times = zip(*(run(case, *settings, seed) for seed in range(seeds)), strict=True)
        spread = f"{min(errors):.3f} to {max(errors):.3f}"
        print_row(label, name, *settings[1:], median(errors), spread, seconds := median(times))
        return seconds

    print_header("Family", "Optimiser", "Peak rate", "Steps", "Error", "Range", "CPU s")
    for label, case in CASES.items():
        steps = training.STEPS
        allowed = row(label, "SOAP", case, population.OPTIMISER, population.PEAK_RATE, steps)
        for name, peer in peers.items():
            rate = min((0.013, 0.04, 0.12), key=lambda rate: run(case, peer, rate, steps, 0))
            seconds = row(label, name, case, peer, rate, steps)
            row(label, name, case, peer, rate, round(steps * allowed / seconds))


PARTS: dict[str, Callable[[int], None]] = {
    "ramp": partial(over_seeds, RAMP),
    "signpost": partial(over_seeds, SIGNPOST),
    "budgets": budgets,
    "transformer": transformers,
    "paper": paper_families,
    "optimisers": optimisers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=10, help="for ramp, signpost and optimisers")
    arguments = parser.parse_args()
    PARTS[arguments.part](arguments.seeds)
