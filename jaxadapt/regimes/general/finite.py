"""Both general regimes solved on a table, with their plans as runnable learners."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName
from jaxadapt.core.learners import Agent, Context, InContext, Learner
from jaxadapt.core.rollout import rollout
from jaxadapt.core.spaces import Region
from jaxadapt.measure.worst_case import certified
from jaxadapt.regimes.answers import say_zero
from jaxadapt.regimes.comparison import Budget
from jaxadapt.regimes.general.bisection import Bisection
from jaxadapt.regimes.general.decision_trees import FlatTree, Node, Ragged, Tree, TreeSolver
from jaxadapt.regimes.general.fixed_queries import Design, DesignSolver
from jaxadapt.regimes.general.table import SAMPLING_ERROR, Table
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.clock import OutOfTime, require_time
from jaxadapt.runtime.tracing import evaluate
from jaxadapt.solvers.prover.branch_and_bound import UNCERTIFIABLE

_SMALL_GROUP = 16
_MIDRANGE = "the midrange of all tasks"


@dataclass(frozen=True, eq=False)
class Midrange:
    """The best predictor for the listed tasks: halfway between the extremes of those that fit."""

    family: Family
    flat: FlatTree
    tasks: Floats
    runs: Ragged
    """Which of `tasks` belong to each leaf."""

    @classmethod
    def of(cls, family: Family, table: Table, flat: FlatTree) -> "Midrange":
        extremes = [_extremes(table, members) for members in flat.leaves.values()]
        counts = np.zeros(len(flat.turns), np.int64)
        counts[list(flat.leaves)] = [len(members) for members in extremes]
        runs = Ragged(np.cumsum(counts) - counts, counts)
        return cls(family, flat, table.tasks[np.concatenate(extremes)], runs)

    def __call__(self, context: Context, x: Array) -> Array:
        region = Region.of(self.family.tasks)
        tasks = region.point(jnp.asarray(self.tasks)[self.runs[self.flat.locate(context)]])
        count = int(self.runs.counts.max())
        values = jax.vmap(self.family.value, (0, None), axis_size=count)(tasks, x)
        return jnp.min(values) / 2 + jnp.max(values) / 2

    def follows_plan(self, table: Table, learner: Learner) -> bool:
        """Whether a real rollout of every task ends in the leaf that the plan gave it."""
        region = Region.of(self.family.tasks)

        def leaf(row: Array) -> Array:
            return self.flat.locate(rollout(self.family, learner, region.point(row)))

        reached = evaluate(jax.vmap(leaf), table.tasks)
        return all((reached[tasks] == number).all() for number, tasks in self.flat.leaves.items())


def design_learner(family: Family, table: Table, design: Design) -> tuple[InContext, Midrange]:
    """Its predictor reads the answers in order, skipping those that tell it nothing."""
    queries, points = np.array(design.queries, int), Region.of(family.domain).point(table.queries)
    nodes = [(Node(table.everyone), queries)]
    for node, unread in nodes:  # the list grows
        require_time()
        if len(telling := table.dividing(node.members, unread)):
            node.query = telling[0]
            node.children = [Node(part) for part in table.parts(node.members, node.query)]
            nodes += [(child, telling) for child in node.children]
    flat = FlatTree.of(nodes[0][0], len(queries), points, table.answers, design.queries)
    predict = Midrange.of(family, table, flat)
    return InContext(points[queries], predict), predict


def tree_learner(family: Family, table: Table, tree: Tree) -> tuple[Agent, Midrange]:
    points = Region.of(family.domain).point(table.queries)
    flat = FlatTree.of(tree.root, tree.depth, points, table.answers)
    predict = Midrange.of(family, table, flat)
    return Agent(flat.points[0], flat, predict, tree.depth), predict


def _extremes(table: Table, members: Indices) -> Indices:
    """A small group whole; of a large one, enough members to reach its extremes at every input."""
    if len(members) <= _SMALL_GROUP and table.all_tasks:
        return members
    values, needed = table.values[members], []
    for extreme in (values == values.max(axis=0), values == values.min(axis=0)):
        order = np.argsort(-extreme.sum(axis=1), kind="stable")
        needed.append(members[order[extreme[order].argmax(axis=0)]])
    return np.unique(needed)


def blind_learner(family: Family, table: Table) -> tuple[str, InContext]:
    """A wrong guess at a jump costs the whole jump, and asking nothing only half of it."""
    if np.ptp(table.values) > (1 + SAMPLING_ERROR) * table.diameter:
        design = DesignSolver(table).greedy(0)
        return _MIDRANGE, design_learner(family, table, design)[0]
    middle = table.values.min() / 2 + table.values.max() / 2
    return "a constant", InContext([], lambda context, x: middle)


_FINITENESS_STEPS = 2**12
"""For a proof that the family is finite, which mostly takes a single box."""


@dataclass(eq=False)
class FiniteGame:
    """The best queries on a table. What it finds goes to `known`. Its methods obey the clock."""

    known: KnownBounds
    table: Table
    trees: Bisection[Tree]
    designs: Bisection[Design]
    _added: set[tuple[RegimeName, str, int, float]] = field(default_factory=set)
    """What `known` has already: a regime, an end, a budget and a gap."""

    @classmethod
    def greedy(cls, known: KnownBounds, table: Table, budgets: Sequence[int]) -> "FiniteGame":
        trees = Bisection.greedy(TreeSolver(table), budgets)
        return cls(known, table, trees, Bisection.greedy(DesignSolver(table), budgets))

    def narrow(self, regime: RegimeName, effort: int) -> bool:
        """One round of search, and its lower ends. True if all the regime's brackets are closed."""
        bisection = self.trees if regime.adaptive else self.designs
        try:
            return bisection.narrow(effort)
        finally:  # a refutation stands when time runs out
            last = {gap: budget for budget, gap in bisection.lower.items()}
            # The largest budget with a gap implies the others, but at 0 it is surer.
            for gap, budget in [*last.items(), (bisection.lower.get(0, 0), 0)]:
                if gap and (regime, "lower", budget, gap) not in self._added:
                    lemma = Lemma(regime, "lower", self._lower(gap, budget))
                    self.known.add([lemma], Budget(budget, None))
                    self._added.add((regime, "lower", budget, gap))

    def add_learners(self, regime: RegimeName, *, measure: bool = True) -> None:
        """Each new plan as a learner. Without `measure`, only if the table settles its error."""
        table = self.table
        bisection: Bisection[Any] = self.trees if regime.adaptive else self.designs
        build = tree_learner if regime.adaptive else design_learner
        # Budgets with one gap share the plan of the smallest.
        first = {plan.gap: budget for budget, plan in reversed(bisection.best.items())}
        for gap, budget in reversed(first.items()):
            if table.all_tasks:  # fixed queries are an agent too
                matched = regime.adaptive and gap >= self.designs.best[budget].gap
            else:  # the blind learner is as good on the sample, and safer off it
                matched = gap * (1 + SAMPLING_ERROR) >= table.diameter
            unsettled = gap and not table.all_inputs
            if (
                matched
                or (regime, "upper", budget, gap) in self._added
                or (unsettled and not measure)
            ):
                continue
            require_time()
            name = "a decision tree" if regime.adaptive else "a hitting set"
            plan = bisection.best[budget]
            if gap >= table.diameter:  # useless queries only make it harder to measure and certify
                name, plan = _MIDRANGE, bisection.solver.greedy(0)
            learner, predict = build(self.known.family, table, plan)
            if (error := self._upper(gap, learner, predict)) or measure:
                self.known.add_learner(name, learner, error)
                self._added.add((regime, "upper", budget, gap))

    def _lower(self, gap: float, budget: int) -> Bound:
        """What no learner can do on some of the tasks, none can do on all of them."""
        table, sure = self.table, False
        with suppress(OutOfTime):
            sure = budget == 0 or (table.all_queries and table.exact)
        queries = "all" if table.all_queries else f"{len(table.candidates):,} candidate"
        tasks = f"all {len(table.tasks):,}" if table.all_tasks else f"{len(table.tasks):,} sampled"
        why = f"an exhaustive search over {queries} queries, on {tasks} tasks"
        return Bound(gap / 2, Strength.NUMERICAL if sure else Strength.ESTIMATED, why)

    def _upper(self, gap: float, learner: Learner, predict: Midrange) -> Bound | None:
        """The plan's error, if the table settles it and the learner does follow the plan."""
        table = self.table
        identifies = len(predict.flat.leaves) == len(table.tasks)
        if not (table.all_tasks and (identifies or table.all_inputs)):
            return None
        require_time()
        if not predict.follows_plan(table, learner):
            return None
        asked = np.asarray(predict.flat.points, float).reshape(len(predict.flat.turns), -1)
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
        require_time()
        family, zero = self.known.family, InContext([], say_zero)
        try:
            result = certified(family, zero, tol=1e300, seed=0, steps=_FINITENESS_STEPS)
        except UNCERTIFIABLE as error:
            return f", but its values are not proved finite: {error}"
        return "" if result.upper < np.inf else ", but its values are not proved finite"
