"""From a family and budgets to findings: which method gets which share of the time."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName, require_family
from jaxadapt.core.learners import InContext, Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.findings import Entrant, Findings
from jaxadapt.regimes.general.continuous import Estimator
from jaxadapt.regimes.general.designs import Design, DesignSolver
from jaxadapt.regimes.general.fitting import Fit
from jaxadapt.regimes.general.lookup import Midrange, design_learner, tree_learner
from jaxadapt.regimes.general.narrowing import Contest, narrow_all
from jaxadapt.regimes.general.placing import Placer
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.general.trees import Tree, TreeSolver
from jaxadapt.regimes.indistinguishable.newton import has_gradient
from jaxadapt.regimes.indistinguishable.oracle import queries_only, say_zero
from jaxadapt.runtime.arguments import number_between, whole_number

MAX_BUDGETS = 4096
_GRACE = 0.25
"""The seconds that each greedy plan gets even after the deadline."""
_COINCIDENCES = 32
_CONSTANT_SLACK = 1.05
"""A sample's extremes are this ragged, so a constant that comes as near is the better guess."""
_RESOLVED = 0.1
"""A gap below this share of the family's range may owe much to the spacing of the sample."""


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
    answers = int((table.labels == table.everyone[:, None]).sum(axis=0).max())
    singled_out = not table.all_tasks and answers >= len(table.tasks) - _COINCIDENCES
    played = [budget for budget in budgets if budget == 0 or not singled_out]
    games = _Games(family, table, played, _part_of(deadline, 0.8 if table.all_tasks else 0.5))
    games.report(findings, deadline)
    if not table.all_tasks:
        _add_estimates(games, problem, findings, candidates is None, seed, deadline)
    return findings


class _Games:
    """Both regimes, played on the table."""

    def __init__(self, family: Family, table: Table, budgets: list[int], deadline: float) -> None:
        self.family, self.table = family, table

        def greedy_deadline(share: float) -> float:
            return max(_part_of(deadline, share), time.monotonic() + _GRACE)

        self.trees: Contest[Tree] = Contest(TreeSolver(table), budgets, greedy_deadline(0.4))
        designs = DesignSolver(table)
        self.designs: Contest[Design] = Contest(designs, budgets, greedy_deadline(0.7))
        self.blind = designs.greedy(0, deadline)
        narrow_all([self.trees, self.designs], table, deadline)

    def report(self, findings: dict[int, Findings], deadline: float) -> None:
        regimes: list[tuple[RegimeName, str, Contest[Any], Callable[..., Any]]] = [
            ("IC_G", "a hitting set", self.designs, design_learner),
            ("A_G", "a decision tree", self.trees, tree_learner),
        ]
        for regime, name, contest, build in regimes:
            plan = entrant = None
            for budget, standing in contest.standings.items():
                if standing.lower:
                    bound = self._lower(standing.lower, budget)
                    findings[budget].lemmas.append(Lemma(regime, "lower", bound))
                if not self.table.all_tasks and standing.best.gap >= 0.99 * self.blind.gap:
                    continue  # no better on the sample than no queries, and worse between its tasks
                if entrant is None or standing.best is not plan:
                    plan = standing.best
                    learner, predict = build(self.family, self.table, plan)
                    entrant = Entrant(
                        name, learner, self._upper(plan.gap, learner, predict, deadline)
                    )
                findings[budget].entrants.append(entrant)

    def _lower(self, gap: float, budget: int) -> Bound:
        table = self.table
        sure = budget == 0 or (table.all_queries and table.exact)
        queries = "all" if table.all_queries else f"{len(table.candidates):,} candidate"
        tasks = f"all {len(table.tasks):,}" if table.all_tasks else f"{len(table.tasks):,} sampled"
        why = f"an exhaustive search over {queries} queries, on {tasks} tasks"
        return Bound(gap / 2, Strength.NUMERICAL if sure else Strength.ESTIMATED, why)

    def _upper(
        self, gap: float, learner: Learner, predict: Midrange, deadline: float
    ) -> Bound | None:
        """The plan's error, if the table settles it and the learner does follow the plan."""
        table = self.table
        identifies = len(predict.walk.leaves) == len(table.tasks)
        settled = table.all_tasks and (identifies or table.all_inputs)
        if not settled or time.monotonic() > deadline or not predict.follows_plan(table, learner):
            return None
        why = "identifies every task" if identifies else "was checked on every task and input"
        return Bound(gap / 2, Strength.NUMERICAL, f"a learner that {why}")


def _add_estimates(
    games: _Games,
    problem: Problem,
    findings: dict[int, Findings],
    anywhere: bool,
    seed: int,
    deadline: float,
) -> None:
    """What a sample cannot give: learners for the tasks between, and witnesses where it ran out."""
    family, table, smooth = games.family, games.table, has_gradient(problem)
    placer = Placer(problem, table, smooth, anywhere)
    fit = Fit(family, table.tasks[:0] if placer.affine else table.tasks, smooth)
    estimator = Estimator(family, problem, placer, fit, seed)
    blind = _blind(family, table, games.blind)

    for index, (budget, found) in enumerate(findings.items()):
        found.entrants.append(blind)
        if budget == 0:
            continue
        share = _part_of(deadline, 1 / (len(findings) - index))
        design = games.designs.standings.get(budget)
        if design is None or design.lower <= _RESOLVED * games.blind.gap:
            known = [table.queries[list(design.best.queries)]] if design else []
            more = estimator.findings(budget, known, _part_of(share, 0.8))
            found.lemmas.extend(more.lemmas)
            found.entrants.extend(more.entrants)
        lower = {lemma.regime: lemma.bound.value for lemma in found.lemmas}
        tree = games.trees.standings.get(budget)
        room = lower.get("A_G", 0) < 0.9 * lower.get("IC_G", 0)
        if smooth and room and budget > 1 and not (tree and tree.lower):
            found.entrants.append(estimator.explorer(budget, share))


def _blind(family: Family, table: Table, design: Design) -> Entrant:
    """A wrong guess at a jump costs the whole jump, and ignoring the answers only half of it."""
    if np.ptp(table.values) > _CONSTANT_SLACK * design.gap:
        return Entrant("the midrange of all tasks", design_learner(family, table, design)[0])
    middle = table.values.min() / 2 + table.values.max() / 2
    return Entrant("a constant", InContext([], lambda context, x: middle))


def _part_of(deadline: float, share: float) -> float:
    """The moment when this share of the remaining time has passed."""
    now = time.monotonic()
    return now + share * (deadline - now)
