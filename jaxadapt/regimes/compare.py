"""Does adaptivity help on this family, at these budgets?"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.regimes.comparison import Budget
from jaxadapt.regimes.general import general_findings
from jaxadapt.regimes.known_bounds import Entrant, Findings, Ledger
from jaxadapt.regimes.training import can_train, train_both
from jaxadapt.runtime.arguments import number_between, require_outside_transform, whole_number
from jaxadapt.runtime.hosts import on_this_host

Learners = Iterable[Learner] | Mapping[str, Learner]

_SHARES = {"general": 0.3, "training": 0.5, "proofs": 0.15}
"""How `seconds` is divided. Measuring the learners takes the rest."""


@on_this_host()
def compare(
    family: Family,
    queries: int | Sequence[int],
    weights: int | Sequence[int] | None = None,
    *,
    seconds: float = 60.0,
    seed: int = 0,
    candidates: Any = None,
    learners: Learners = (),
) -> Any:
    """Bracket the least worst-case error of each regime, with at most these budgets.

    It starts from the family's own lemmas and learners. Where those leave a relation open, it
    searches for the best fixed and adaptive queries among `candidates` (a count, or stacked
    points) and, given `weights`, trains networks. Your own `learners` compete too. Then it
    certifies the learners behind the upper ends. All this aims to take at most `seconds`, but
    compiling and measuring a learner are never cut short.

    It returns a `Comparison`. A list of `queries` or of `weights` gives a list of them, one for
    each combination, queries outermost.
    """
    require_outside_transform("compare")
    require_family(family)
    seconds, seed = number_between("seconds", seconds, 0, math.inf), whole_number("seed", seed)
    sizes = [None] if weights is None else _budgets("weights", weights, least=1)
    budgets = [Budget(*pair) for pair in product(_budgets("queries", queries, least=0), sizes)]
    own = _entrants(learners, max(budget.queries for budget in budgets))

    ledger = Ledger(family, seed)
    for budget in budgets:
        ledger.consult_family(budget)
    general, realizable = (_undecided(ledger, budgets, kind) for kind in ("general", "realizable"))
    ledger.enter(Findings(entrants=own), budgets[0])

    if counts := sorted({budget.queries for budget in general}):
        allowed = seconds * (_SHARES["general"] + _SHARES["training"] * (not realizable))
        found = general_findings(family, counts, candidates=candidates, seconds=allowed, seed=seed)
        for count, findings in found.items():
            ledger.enter(findings, Budget(count, None))
    for budget in realizable:
        allowed = seconds * _SHARES["training"] / len(realizable)
        ledger.enter(_trained(family, budget, seed, allowed), budget)

    unproved = ledger.unproved(budgets)
    share = _SHARES["proofs"] + _SHARES["training"] * (not general and not realizable)
    deadline = time.monotonic() + seconds * share
    for index, (entrant, result) in enumerate(unproved):
        ledger.prove(entrant, result, (deadline - time.monotonic()) / (len(unproved) - index))

    comparisons = [ledger.comparison(budget) for budget in budgets]
    return comparisons if _is_list(queries) or _is_list(weights) else comparisons[0]


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0 and type(value) is not str


def _budgets(name: str, value: Any, least: int) -> list[int]:
    values = [whole_number(name, item, least) for item in (value if _is_list(value) else [value])]
    if not values:
        raise ValueError(f"{name} must hold at least one budget")
    return values


def _entrants(learners: Learners, most_queries: int) -> list[Entrant]:
    if not isinstance(learners, Iterable):
        raise TypeError(f"learners must be a list or a dict of learners, got {learners!r}")
    if not isinstance(learners, Mapping):
        learners = {f"learners[{index}]": learner for index, learner in enumerate(learners)}
    for name, learner in learners.items():
        if require_learner(name, learner).budget > most_queries:
            raise ValueError(f"{name} asks {learner.budget} queries, but queries is {most_queries}")
    return [Entrant(name, learner) for name, learner in learners.items()]


def _undecided(ledger: Ledger, budgets: list[Budget], kind: str) -> list[Budget]:
    relations = {budget: ledger.comparison(budget).relations().get(kind) for budget in budgets}
    return [budget for budget, known in relations.items() if known and known.symbol == "?"]


def _trained(family: Family, budget: Budget, seed: int, seconds: float) -> Findings:
    queries, weights = budget.queries, budget.weights or 0
    if not can_train(family, queries):
        return Findings()
    trained = train_both(family, queries=queries, weights=weights, seed=seed, seconds=seconds)
    named = {"trained in-context learner": trained.in_context, "trained agent": trained.agent}
    return Findings(entrants=[Entrant(name, learner) for name, learner in named.items() if learner])
