"""Does adaptivity help on this family, at these budgets?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product, takewhile
from typing import Any, overload

from numpy.typing import ArrayLike

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.regimes.comparison import Budget, Comparison
from jaxadapt.regimes.general import general_rounds
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.regimes.training import STEPS, can_train, train_both
from jaxadapt.runtime.arguments import number_between, require_outside_transform, whole_number
from jaxadapt.runtime.clock import OutOfTime, out_of_time, require_time, time_limit
from jaxadapt.runtime.hosts import on_this_host

Learners = Iterable[Learner] | Mapping[str, Learner]

MAX_BUDGETS = 4096
PROOF_STEPS = 2**12
"""The prover's first allowance for a learner."""
TRAINING_STEPS = STEPS // 8, STEPS
"""A network bounds nothing until it is measured, so a short run comes before the full one."""


@overload
def compare(
    family: Family,
    queries: int,
    weights: int | None = ...,
    *,
    seconds: float = ...,
    seed: int = ...,
    candidates: ArrayLike | None = ...,
    learners: Learners = ...,
) -> Comparison: ...


@overload
def compare(
    family: Family,
    queries: Sequence[int],
    weights: int | Sequence[int] | None = ...,
    *,
    seconds: float = ...,
    seed: int = ...,
    candidates: ArrayLike | None = ...,
    learners: Learners = ...,
) -> list[Comparison]: ...


@overload
def compare(
    family: Family,
    queries: int,
    weights: Sequence[int],
    *,
    seconds: float = ...,
    seed: int = ...,
    candidates: ArrayLike | None = ...,
    learners: Learners = ...,
) -> list[Comparison]: ...


@on_this_host()
def compare(
    family: Family,
    queries: int | Sequence[int],
    weights: int | Sequence[int] | None = None,
    *,
    seconds: float = 60.0,
    seed: int = 0,
    candidates: ArrayLike | None = None,
    learners: Learners = (),
) -> Comparison | list[Comparison]:
    """Bracket the least worst-case error of each regime, with at most these budgets.

    It starts from the family's own lemmas and learners. Where those leave a relation open, it
    searches for the best fixed and adaptive queries and, given `weights`, trains networks. It
    tries to certify the learners behind the upper ends.

    Args:
        family: The tasks.
        queries: The number of queries, or a list of them.
        weights: The non-zero parameters that each network may have, or a list of them. Without
            it, only the general regimes are compared.
        seconds: Stop after this long with what was found, and set `.cut_short`.
        seed: Seeds all sampling. A run that is not cut short depends on nothing else.
        candidates: The queries to choose among: a count, or stacked points. By default a small
            finite domain whole, and otherwise a grid.
        learners: Your own learners, in a list or by name, which compete too.

    Returns:
        A `Comparison`. A list of `queries` or of `weights` gives a list of them, one for each
        combination, queries outermost.

    Raises:
        MeasurementError: A value or an error is not finite, or a query leaves the domain.
        Contradiction: Two bounds cross, so one of the family's lemmas is wrong.
        ValueError: One of `learners` asks too many queries, or `candidates` are too many.

    >>> import jaxadapt as ja
    >>> steps = ja.Family(lambda t, x: 1.0 * (x >= t), ja.Integers(4), ja.Integers(4))
    >>> compare(steps, queries=2)
    least worst-case error at 2 queries
      IC_G [0.5 (numerical), 0.5 (numerical)]
      A_G  [0 (proved), 0 (numerical)]
      IC_G < A_G (numerical)
    """
    require_outside_transform("compare")
    require_family(family)
    seconds, seed = number_between("seconds", seconds, 0, math.inf), whole_number("seed", seed)
    sizes = [None] if weights is None else _budgets("weights", weights, least=1)
    budgets = [Budget(*pair) for pair in product(_budgets("queries", queries, least=0), sizes)]
    own = _named(learners, max(budget.queries for budget in budgets))

    known = KnownBounds(family, seed)
    with time_limit(seconds) as clock, suppress(OutOfTime):
        _gather(known, list(dict.fromkeys(budgets)), own, candidates)
    comparisons = [known.comparison(budget, cut_short=clock.cut_short) for budget in budgets]
    return comparisons if _is_list(queries) or _is_list(weights) else comparisons[0]


def _gather(
    known: KnownBounds,
    budgets: list[Budget],
    own: Mapping[str, Learner],
    candidates: ArrayLike | None,
) -> None:
    """Cheap evidence comes first, and work with no fixed end last, so a stop loses least."""
    for index, budget in enumerate(budgets):
        if not (index and out_of_time()):
            known.add(known.family.lemmas(*budget), budget)
    for budget in budgets:
        known.add_known_learners(budget)
    general, realizable = _undecided(known, budgets)
    for name, learner in own.items():
        known.add_learner(name, learner)

    rounds = general_rounds(known, sorted({budget.queries for budget in general}), candidates)
    next(rounds, None)
    for steps in TRAINING_STEPS:
        for budget in realizable:
            _train(known, budget, steps)
        known.prove(budgets, PROOF_STEPS)
    steps = 8 * PROOF_STEPS
    # Where the family's own learners decide every relation, their proofs are all that is left.
    while not general and not realizable and known.prove(budgets, steps):
        steps *= 8
    for _ in rounds:
        known.prove(budgets, PROOF_STEPS)


def _undecided(known: KnownBounds, budgets: list[Budget]) -> tuple[list[Budget], list[Budget]]:
    """The budgets at which the general relation is open, and the realizable one."""
    undecided: dict[str, list[Budget]] = {"general": [], "realizable": []}
    for budget in takewhile(lambda _: not out_of_time(), budgets):
        for kind, relation in known.comparison(budget).relations().items():
            undecided[kind] += [budget] * (relation.symbol == "?")
    return undecided["general"], undecided["realizable"]


def _train(known: KnownBounds, budget: Budget, steps: int) -> None:
    family, queries, weights = known.family, budget.queries, budget.weights or 0
    if not can_train(family, queries):
        return
    require_time()
    trained = train_both(family, queries=queries, weights=weights, seed=known.seed, steps=steps)
    known.add_learner("trained in-context learner", trained.in_context)
    # An agent that is the in-context learner itself has the same error.
    if trained.agent and trained.agent.predict is not trained.in_context.predict:
        known.add_learner("trained agent", trained.agent)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0 and type(value) is not str


def _budgets(name: str, value: Any, least: int) -> list[int]:
    items = islice(value if _is_list(value) else [value], MAX_BUDGETS + 1)
    values = [whole_number(name, item, least) for item in items]
    if len(values) > MAX_BUDGETS:
        raise ValueError(f"{name} must hold at most {MAX_BUDGETS:,} budgets")
    if not values:
        raise ValueError(f"{name} must hold at least one budget")
    return values


def _named(learners: Learners, most_queries: int) -> Mapping[str, Learner]:
    if not isinstance(learners, Iterable):
        raise TypeError(f"learners must be a list or a dict of learners, got {learners!r}")
    if not isinstance(learners, Mapping):
        learners = {f"learners[{index}]": learner for index, learner in enumerate(learners)}
    for name, learner in learners.items():
        if require_learner(name, learner).budget > most_queries:
            raise ValueError(f"{name} asks {learner.budget} queries, but queries is {most_queries}")
    return learners
