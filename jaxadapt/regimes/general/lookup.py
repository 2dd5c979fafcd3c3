"""Plans as runnable learners: find the group of tasks that fits, and predict its midrange."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Agent, InContext, Learner
from jaxadapt.core.region import Region
from jaxadapt.core.rollout import rollout
from jaxadapt.measure.grid import Indices
from jaxadapt.regimes.general.designs import Design
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.general.trees import Tree
from jaxadapt.regimes.general.walk import Node, Ragged, Walk
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.tracing import evaluate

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
