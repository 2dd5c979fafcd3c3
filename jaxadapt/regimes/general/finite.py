"""Both general regimes solved on a table, with their plans as runnable learners."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName
from jaxadapt.core.learners import Agent, Context, InContext, Learner
from jaxadapt.core.rollout import rollout
from jaxadapt.core.spaces import Region
from jaxadapt.measure.worst_case import certify
from jaxadapt.regimes.answers import say_zero
from jaxadapt.regimes.general.bisection import Contest, narrow_all, part_of
from jaxadapt.regimes.general.decision_trees import Node, Ragged, Tree, TreeSolver, Walk
from jaxadapt.regimes.general.fixed_queries import Design, DesignSolver
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import Entrant, Findings
from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.tracing import evaluate
from jaxadapt.solvers.prover.branch_and_bound import UNCERTIFIABLE

_SMALL_GROUP = 16


@dataclass(frozen=True, eq=False)
class Midrange:
    """The best predictor for the listed tasks: halfway between the extremes of those that fit."""

    family: Family
    walk: Walk
    tasks: Floats
    runs: Ragged
    """Which of `tasks` belong to each leaf."""

    @classmethod
    def of(cls, family: Family, table: Table, walk: Walk) -> "Midrange":
        extremes = [_extremes(table, members) for members in walk.leaves.values()]
        counts = np.zeros(len(walk.turns), np.int64)
        counts[list(walk.leaves)] = [len(members) for members in extremes]
        runs = Ragged(np.cumsum(counts) - counts, counts)
        return cls(family, walk, table.tasks[np.concatenate(extremes)], runs)

    def __call__(self, context: Context, x: Any) -> Any:
        region = Region.of(self.family.tasks)
        tasks = region.point(jnp.asarray(self.tasks)[self.runs[self.walk.locate(context)]])
        count = int(self.runs.counts.max())
        values = jax.vmap(self.family.value, (0, None), axis_size=count)(tasks, x)
        return values.min() / 2 + values.max() / 2

    def follows_plan(self, table: Table, learner: Learner) -> bool:
        """Whether a real rollout of every task ends in the leaf that the plan gave it."""
        region = Region.of(self.family.tasks)

        def leaf(row: Any) -> Any:
            return self.walk.locate(rollout(self.family, learner, region.point(row)))

        reached = evaluate(jax.vmap(leaf), table.tasks)
        return all((reached[tasks] == number).all() for number, tasks in self.walk.leaves.items())


def design_learner(family: Family, table: Table, design: Design) -> tuple[InContext, Midrange]:
    """Its predictor reads the answers in order, skipping those that tell it nothing."""
    queries, points = np.array(design.queries, int), Region.of(family.domain).point(table.queries)
    nodes = [(Node(table.everyone), queries)]
    for node, unread in nodes:  # the list grows
        if len(telling := table.dividing(node.members, unread)):
            node.query = telling[0]
            node.children = [Node(part) for part in table.parts(node.members, node.query)]
            nodes += [(child, telling) for child in node.children]
    walk = Walk.of(nodes[0][0], len(queries), points, table.answers, design.queries)
    predict = Midrange.of(family, table, walk)
    return InContext(points[queries], predict), predict


def tree_learner(family: Family, table: Table, tree: Tree) -> tuple[Agent, Midrange]:
    points = Region.of(family.domain).point(table.queries)
    walk = Walk.of(tree.root, tree.depth, points, table.answers)
    predict = Midrange.of(family, table, walk)
    return Agent(walk.points[0], walk, predict, tree.depth), predict


def _extremes(table: Table, members: Indices) -> Indices:
    """A small group whole; of a large one, enough members to reach its extremes at every input."""
    if len(members) <= _SMALL_GROUP and table.all_tasks:
        return members
    values, needed = table.values[members], []
    for extreme in (values == values.max(axis=0), values == values.min(axis=0)):
        order = np.argsort(-extreme.sum(axis=1), kind="stable")
        needed.append(members[order[extreme[order].argmax(axis=0)]])
    return np.unique(needed)


_GRACE = 0.25
"""The seconds that each greedy plan gets even after the deadline."""
_FINITENESS = 5.0
"""The seconds for a proof that the family is finite, which mostly takes a single box."""
_RAGGED = 1.05
"""A sample's extremes are this ragged, so a smaller gain on it is no gain."""


class Games:
    """Making one plays them."""

    def __init__(self, family: Family, table: Table, budgets: list[int], deadline: float) -> None:
        self.family, self.table = family, table

        def greedy_deadline(share: float) -> float:
            return max(part_of(deadline, share), time.monotonic() + _GRACE)

        self.trees: Contest[Tree] = Contest(TreeSolver(table), budgets, greedy_deadline(0.4))
        designs = DesignSolver(table)
        self.designs: Contest[Design] = Contest(designs, budgets, greedy_deadline(0.7))
        self.no_queries = designs.greedy(0, deadline)
        narrow_all([self.trees, self.designs], table, deadline)

    def report(self, findings: dict[int, Findings], deadline: float) -> None:
        """Add to `findings`. Budgets that share a plan share its entrant."""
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
                if not self.table.all_tasks and standing.best.gap * _RAGGED >= self.no_queries.gap:
                    continue  # the blind learner is as good on the sample, and safer off it
                if entrant is None or standing.best is not plan:
                    plan = standing.best
                    learner, predict = build(self.family, self.table, plan)
                    error = self._upper(plan.gap, learner, predict, deadline)
                    entrant = Entrant(name, learner, error)
                findings[budget].entrants.append(entrant)

    def blind(self) -> Entrant:
        """A wrong guess at a jump costs the whole jump, and asking nothing only half of it."""
        values = self.table.values
        if np.ptp(values) > _RAGGED * self.no_queries.gap:
            learner = design_learner(self.family, self.table, self.no_queries)[0]
            return Entrant("the midrange of all tasks", learner)
        middle = values.min() / 2 + values.max() / 2
        return Entrant("a constant", InContext([], lambda context, x: middle))

    def _lower(self, gap: float, budget: int) -> Bound:
        """What no learner can do on some of the tasks, none can do on all of them."""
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
        asked = np.asarray(predict.walk.points, float).reshape(len(predict.walk.turns), -1)
        if learner.budget and not table.separates(np.unique(asked, axis=0)):
            why = "it follows its plan in float64, where rounding may be all that tells tasks apart"
            return Bound(gap / 2, Strength.ESTIMATED, why)
        if identifies:
            doubt = "" if table.all_inputs else self._doubt_of_values
            strength = Strength.ESTIMATED if doubt else Strength.NUMERICAL
            return Bound(0, strength, f"it identifies every task{doubt}")
        if gap <= table.rounding and not (table.all_queries and table.exact):
            gap += table.rounding  # floats may have absorbed a difference
        return Bound(gap / 2, Strength.NUMERICAL, "it was checked on every task and input")

    @cached_property
    def _doubt_of_values(self) -> str:
        """Why a task may lack a value between the table's inputs, or nothing if none does."""
        try:
            result = certify(self.family, InContext([], say_zero), tol=1e300, seconds=_FINITENESS)
        except UNCERTIFIABLE as error:
            return f", but its values are not proved finite: {error}"
        return "" if result.upper < np.inf else ", but its values are not proved finite"
