"""Realizable learners by gradient descent: query points, query maps and predictor together."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar, cast, get_args

import numpy as np

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Agent, InContext, Learner
from jaxadapt.core.spaces import Box
from jaxadapt.measure.worst_case import worst_case
from jaxadapt.regimes.training.model import CLAMP_COST, Blueprint
from jaxadapt.regimes.training.population import ROUND, Finalist, Population, Stage, shares_done
from jaxadapt.regimes.training.scaling import ScaledFamily
from jaxadapt.runtime.arguments import number_between, require_outside_transform, whole_number
from jaxadapt.runtime.devices import runs_alone
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.runtime.settings import ThreadPool

PredictorKind = Literal["relu", "transformer"]
Result = TypeVar("Result")

STEPS, SEEDS = 4000, 12
MAX_QUERIES, MAX_DIM, MAX_CONTEXT, MAX_SEEDS = 128, 256, 2048, 256
_LEAST_TRANSFORMER = 16
_TRAINING_SHARE = 0.75  # of a time limit; the rest is for measuring the result


class Trained(NamedTuple):
    """The two realizable learners at one pair of budgets."""

    in_context: InContext
    agent: Agent | None
    """None if the weights do not cover a constant query, one bias for each coordinate."""


def train(
    family: Family,
    *,
    queries: int,
    weights: int,
    adaptive: bool = True,
    seed: int = 0,
    steps: int = STEPS,
    seeds: int = SEEDS,
    seconds: float | None = None,
    predictor: PredictorKind = "relu",
) -> Learner:
    """Fit a learner for the worst case, with at most `weights` non-zeros in each network.

    It returns an `Agent`, or an `InContext` if not `adaptive`: the best of `seeds` random starts
    after `steps` steps each. The agent is the in-context learner itself unless `worst_case` finds
    it better (Proposition 4.1). With `seconds` the schedule hurries to end in about that time,
    though compilation is never cut short, and a hurried run is not reproducible.
    """
    check_budgets(family, queries=queries, weights=weights, adaptive=adaptive, predictor=predictor)
    both = _train(family, queries, weights, adaptive, seed, steps, seeds, seconds, predictor)
    return both.agent if adaptive and both.agent else both.in_context


def train_both(
    family: Family,
    *,
    queries: int,
    weights: int,
    seed: int = 0,
    steps: int = STEPS,
    seeds: int = SEEDS,
    seconds: float | None = None,
    predictor: PredictorKind = "relu",
) -> Trained:
    """What `train` returns with and without `adaptive`, for the price of the agent alone."""
    return _train(family, queries, weights, True, seed, steps, seeds, seconds, predictor)


@on_this_host()
def _train(
    family: Family,
    queries: int,
    weights: int,
    adaptive: bool,
    seed: int,
    steps: int,
    seeds: int,
    seconds: float | None,
    predictor: PredictorKind,
) -> Trained:
    require_outside_transform("train")
    dim = _checked_dim(family, queries, weights, predictor)
    queries, weights, seeds = int(queries), int(weights), whole_number("seeds", seeds, 1, MAX_SEEDS)
    rounds = math.ceil(whole_number("steps", steps, 1) / ROUND)
    allowed = math.inf if seconds is None else number_between("seconds", seconds, 0, math.inf)
    start = time.monotonic()
    range_rng, *rngs = np.random.default_rng(whole_number("seed", seed)).spawn(3)

    # A query map needs its clamp, its biases and one weight. Being continuous, it cannot be
    # trusted to land on integers.
    can_adapt = queries > 1 and weights > (CLAMP_COST + 1) * dim and isinstance(family.domain, Box)
    shaped = partial(Blueprint.within, queries, weights, dim, transformer=predictor != "relu")
    blueprints = [shaped(adaptive=False)]
    if adaptive and can_adapt:
        blueprints.append(shaped(adaptive=True))

    precision = Precision.choose(np.float64)
    with precision.active():
        scaled = ScaledFamily.of(family, range_rng)
        populations = [
            Population(family, scaled, blueprint, weights, seeds, rng)
            for blueprint, rng in zip(blueprints, rngs, strict=False)
        ]

    # Networks this small keep one core busy, so the two kinds compile and train at the same time.
    with ThreadPool(1 if runs_alone(scaled) else len(populations)) as threads:

        def each(work: Callable[[Population], Result]) -> list[Result]:
            def in_precision(population: Population) -> Result:
                with precision.active():
                    return work(population)

            return list(threads.map(in_precision, populations))

        shares = shares_done(rounds, start + _TRAINING_SHARE * allowed)
        for done in progress(shares, "training", rounds):
            each(partial(Population.advance, stage=Stage.at(done)))
        (fixed, constant), *agents = each(partial(Population.finalists, deadline=start + allowed))

    if fixed.error >= constant.error / 2 and not beats(family, fixed, constant):
        fixed = constant
    best = next((agent for agent, _ in agents if beats(family, agent, fixed)), fixed)
    agent = best.learner.as_agent() if queries <= 1 or weights >= dim else None
    return Trained(cast(InContext, fixed.learner), agent)


def beats(family: Family, challenger: Finalist, holder: Finalist) -> bool:
    """Whether `worst_case` finds the challenger better. It runs only where that is in doubt."""
    if challenger.error >= holder.error:
        return False
    error = worst_case(family, challenger.learner).lower
    return error < holder.error / 2 or error < worst_case(family, holder.learner).lower


def check_budgets(
    family: Family, *, queries: int, weights: int, adaptive: bool, predictor: str
) -> None:
    """Raise what `train` would raise about these arguments, before any work."""
    if not isinstance(adaptive, bool | np.bool_):
        raise TypeError(f"adaptive must be True or False, got {adaptive!r}")
    dim = _checked_dim(family, queries, weights, predictor)
    if adaptive and queries > 1 and weights < dim:
        raise ValueError(
            f"weights must be at least {dim} for an agent here, since even a constant query takes "
            f"one for each coordinate of the domain, got {weights}. Or pass adaptive=False."
        )


def can_train(family: Family, queries: int) -> bool:
    """Whether the domain and the number of queries are within the limits of training."""
    dim = math.prod(family.domain.shape)
    return 1 <= dim <= MAX_DIM and queries <= _most_queries(dim)


def _most_queries(dim: int) -> int:
    return min(MAX_QUERIES, MAX_CONTEXT // (dim + 1))


def _checked_dim(family: Family, queries: int, weights: int, predictor: str) -> int:
    """The number of coordinates of the domain, once the budgets are known to suit it."""
    dim = math.prod(require_family(family).domain.shape)
    if predictor not in get_args(PredictorKind):
        raise ValueError(f"predictor must be 'relu' or 'transformer', got {predictor!r}")
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"train needs a domain of 1 to {MAX_DIM} coordinates, got {dim}")
    transformer = predictor == "transformer"
    whole_number("queries", queries, int(transformer), _most_queries(dim))
    whole_number("weights", weights, _LEAST_TRANSFORMER if transformer else 1)
    return dim
