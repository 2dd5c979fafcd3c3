"""How good trained learners are, and how long they take: `python benchmarks/training.py PART`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.regimes.training import train_both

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


PARTS: dict[str, Callable[[int], None]] = {
    "ramp": partial(over_seeds, RAMP),
    "signpost": partial(over_seeds, SIGNPOST),
    "budgets": budgets,
    "transformer": transformers,
    "paper": paper_families,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=10, help="for ramp and signpost")
    arguments = parser.parse_args()
    PARTS[arguments.part](arguments.seeds)
