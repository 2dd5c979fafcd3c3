"""Realizable learners by gradient descent: query points, query maps and predictor together."""

import math
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Agent, InContext, Learner
from jaxadapt.core.spaces import Box
from jaxadapt.measure.worst_case import worst_case
from jaxadapt.regimes.training.model import CLAMP_COST, Architecture
from jaxadapt.regimes.training.population import ROUND, Candidate, Population
from jaxadapt.regimes.training.scaling import ScaledFamily
from jaxadapt.runtime.arguments import require_outside_transform, whole_number
from jaxadapt.runtime.clock import OutOfTime, out_of_time, require_time, time_limit
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.lapack import runs_alone
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.runtime.settings import ThreadPool

PredictorKind = Literal["relu", "transformer"]

STEPS, SEEDS = 4000, 12
MAX_QUERIES, MAX_DIM, MAX_CONTEXT, MAX_SEEDS = 128, 256, 2048, 256
_LEAST_TRANSFORMER = 16
_POLL_SECONDS = 0.1


class Trained(NamedTuple):
    """The two realizable learners at one pair of budgets. It unpacks as a pair.

    Attributes:
        in_context: The learner with fixed queries.
        agent: The agent, or None if the weights do not cover a constant query, which takes one
            bias for each coordinate.
    """

    in_context: InContext
    agent: Agent | None

    @property
    def cut_short(self) -> bool:
        """Whether a time limit stopped the work, so that better learners might have been found."""
        return self.in_context.cut_short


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

    Args:
        family: The tasks. Its domain has d coordinates, from 1 to 256.
        queries: The budget N, at most 128 and with N (d + 1) at most 2048.
        weights: The budget m. An agent with N > 1 needs m >= d, and adapts only if m > 5 d and the
            domain is a `Box`.
        adaptive: Whether to return an `Agent` rather than an `InContext`.
        seed: On one machine, a run that is not cut short depends on nothing else.
        steps: Gradient steps, rounded up to a multiple of 25. The schedule spreads over them.
        seeds: Random starts, at most 256, trained side by side. The best is returned.
        seconds: Stop after this long with the best learner so far, pruned to the budget, and set
            its `.cut_short`. A run of fewer `steps` that finishes is usually better.
        predictor: "relu", or "transformer" for two layers of two heads, which needs N >= 1 and
            m >= 16. Query maps are ReLU networks either way.

    Returns:
        A learner made of networks. An agent asks the in-context learner's queries unless
        `worst_case` finds adaptive ones better (Proposition 4.1). A learner that does not beat the
        middle of the family's range is replaced by that constant.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind, or outside these limits.
        MeasurementError: A value of the family is not finite.

    >>> import jaxadapt as ja
    >>> lines = ja.Family(lambda slope, x: slope * x, ja.Box(0, 1), ja.Box(0, 1))
    >>> learner = train(lines, queries=1, weights=20, steps=400, seeds=2)
    >>> learner.size <= 20, ja.sweep(lines, learner, tasks=64, inputs=64).lower < 0.2
    (True, True)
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
    """What `train` returns with and without `adaptive`, for the price of the agent alone.

    Args:
        family, queries, weights, seed, steps, seeds, seconds, predictor: As for `train`.

    Returns:
        A `Trained`: the pair `(in_context, agent)`, with `.cut_short`.

    Raises:
        TypeError, ValueError, MeasurementError: As `train` does, except that too few weights for an
            agent give None in its place.

    >>> import jaxadapt as ja
    >>> lines = ja.Family(lambda slope, x: slope * x, ja.Box(0, 1), ja.Box(0, 1))
    >>> in_context, agent = both = train_both(lines, queries=1, weights=20, steps=400, seeds=2)
    >>> in_context.budget, agent.budget, both.cut_short
    (1, 1, False)
    """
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
    range_rng, *rngs = np.random.default_rng(whole_number("seed", seed)).spawn(3)

    # A query map needs its clamp, its biases and one weight. Being continuous, it cannot be
    # trusted to land on integers.
    can_adapt = queries > 1 and weights > (CLAMP_COST + 1) * dim and isinstance(family.domain, Box)
    shaped = partial(Architecture.within, queries, weights, dim, transformer=predictor != "relu")
    architectures = [shaped(adaptive=False)]
    if adaptive and can_adapt:
        architectures.append(shaped(adaptive=True))

    with time_limit(seconds) as clock:
        with Precision.choose(np.float64).active():
            scaled = ScaledFamily.of(family, range_rng)
            populations = [
                Population(family, scaled, architecture, weights, seeds, rng)
                for architecture, rng in zip(architectures, rngs, strict=False)
            ]
            with suppress(OutOfTime):
                _run(populations, rounds, concurrently=not runs_alone(scaled))
        (fixed, *agents), constant = [run.best for run in populations], populations[0].constant
        if fixed.error >= constant.error / 2 and not beats(family, fixed, constant):
            fixed = constant
        best = next((agent for agent in agents if beats(family, agent, fixed)), fixed)

    agent = best.learner.as_agent() if queries <= 1 or weights >= dim else None
    both = Trained(cast(InContext, fixed.learner), agent)
    for learner in filter(None, both):
        learner.cut_short = clock.cut_short
    return both


def _run(populations: list[Population], rounds: int, *, concurrently: bool) -> None:
    """Train in threads, since networks this small keep only one core busy.

    A compilation cannot be interrupted, so at the deadline its thread is left to end by itself.
    That needs a family that may run `concurrently`, which one with a callback may not.
    """
    threads = ThreadPool(len(populations) if concurrently else 1)

    def each(work: Callable[[Population], None]) -> None:
        futures = [threads.submit(work, population) for population in populations]
        while wait(futures, _POLL_SECONDS).not_done:
            require_time()
        for future in futures:
            future.result()

    try:
        for index in progress(range(rounds), "training"):
            each(partial(Population.advance, index=index, rounds=rounds))
        each(Population.finish)
    finally:
        threads.shutdown(wait=not concurrently, cancel_futures=True)


def beats(family: Family, challenger: Candidate, holder: Candidate) -> bool:
    """Whether `worst_case` finds the challenger better. It runs only where that is in doubt.

    Once time is up, the errors that training found decide.
    """

    def measured(candidate: Candidate) -> float:
        if out_of_time():
            return candidate.error
        found = worst_case(family, candidate.learner)
        return max(found.lower, candidate.error) if found.cut_short else found.lower

    if challenger.error >= holder.error:
        return False
    error = measured(challenger)
    return error < holder.error / 2 or error < measured(holder)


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
