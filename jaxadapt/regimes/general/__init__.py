"""The general regimes: the best fixed queries and the best strategy, with any predictor."""

import math
import time
from collections.abc import Sequence
from typing import Any

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import InContext
from jaxadapt.regimes.answers import queries_only, say_zero
from jaxadapt.regimes.general.bisection import part_of
from jaxadapt.regimes.general.continuous import Estimator
from jaxadapt.regimes.general.finite import Games
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import Findings
from jaxadapt.runtime.arguments import number_between, whole_number
from jaxadapt.runtime.progress import progress

MAX_BUDGETS = 4096
_COINCIDENCES = 32
_RESOLVED = 0.1
"""A gap below this share of the family's range may owe much to the spacing of the sample."""
_LEAST_SECONDS = 15
"""An estimate that is cut short is lost, so a few whole ones are better than a start on all."""


def general_findings(
    family: Family, budgets: Sequence[int], *, candidates: Any, seconds: float, seed: int
) -> dict[int, Findings]:
    """For each query budget, lower ends for IC_G and A_G, and learners that use at most that many.

    `candidates` are the queries to choose from: None for a default, a count, or stacked points.
    `seconds` limits the searches; building the table and compiling are not interrupted.
    """
    deadline = time.monotonic() + number_between("seconds", seconds, 0, math.inf)
    whole_number("the number of budgets", len(budgets), 1, MAX_BUDGETS)
    budgets = sorted({whole_number("queries", budget) for budget in budgets})
    problem = queries_only(require_family(family), InContext([], say_zero))
    table = Table.of(problem, candidates, whole_number("seed", seed))
    findings = {budget: Findings() for budget in budgets}

    # Where one real answer singles out every sampled task, the sample has nothing more to say.
    singled_out = not table.all_tasks and table.most_answers >= len(table.tasks) - _COINCIDENCES
    played = [budget for budget in budgets if budget == 0 or not singled_out]
    games = Games(family, table, played, part_of(deadline, 0.8 if table.all_tasks else 0.5))
    games.report(findings, deadline)
    if not table.all_tasks:
        estimator = Estimator(family, problem, table, anywhere=candidates is None, seed=seed)
        _add_estimates(games, estimator, findings, deadline)
    return findings


def _add_estimates(
    games: Games, estimator: Estimator, findings: dict[int, Findings], deadline: float
) -> None:
    """What a sample cannot give: learners for the tasks between, and witnesses where it ran out."""
    blind, fitted = games.blind(), Findings()
    for index, (budget, found) in enumerate(progress(findings.items(), "estimates")):
        found.entrants.append(blind)
        if fitted.entrants and time.monotonic() > deadline:
            found.entrants.extend(fitted.entrants)  # that of a smaller budget
            continue
        share = part_of(deadline, 1 / (len(findings) - index))
        until = min(max(share, time.monotonic() + _LEAST_SECONDS), deadline)
        design, tree = games.designs.standings.get(budget), games.trees.standings.get(budget)
        if budget and (design is None or design.lower <= _RESOLVED * games.no_queries.gap):
            known = games.table.queries[list(design.best.queries)] if design else None
            fitted = estimator.fixed(budget, known, part_of(until, 0.9))
            found.lemmas.extend(fitted.lemmas)
            found.entrants.extend(fitted.entrants)
        # Another agent is worth measuring only if the estimates leave it room to do better.
        lower = {lemma.regime: lemma.bound.value for lemma in found.lemmas}
        room = lower.get("A_G", 0) < 0.9 * lower.get("IC_G", 0) and not (tree and tree.lower)
        if room and budget > 1 and estimator.smooth and time.monotonic() < until:
            found.entrants.append(estimator.adaptive(budget, until))
