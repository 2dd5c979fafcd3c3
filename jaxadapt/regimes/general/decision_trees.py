"""Adaptive queries: the decision tree that leaves the smallest gap, and its form as arrays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core.learners import Context
from jaxadapt.regimes.general.bisection import OutOfSteps, Refutation, counting_bound
from jaxadapt.regimes.general.table import Table
from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.clock import require_time


@dataclass(eq=False)
class Node:
    """The tasks that fit the answers so far. Unless it is a leaf, it asks `query` next."""

    members: Indices
    query: int = 0
    children: list["Node"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Runs of consecutive indices, read at one length by repeating the last."""

    starts: Indices
    counts: Indices

    def __getitem__(self, run: Array) -> Array:
        start, count = jnp.asarray(self.starts)[run], jnp.asarray(self.counts)[run]
        return start + jnp.minimum(jnp.arange(self.counts.max()), count - 1)


@dataclass(frozen=True, eq=False)
class FlatTree:
    """A tree as arrays, a row for each node, and a query map. A leaf is its own only child.

    An answer goes to the nearest child, so rounded answers and unlisted tasks find a leaf too.
    """

    points: Floats
    turns: Indices
    """The position in the context of the answer that each node reads."""
    floors: Floats
    """An answer above this leads to the node or to a later sibling."""
    children: Ragged
    leaves: dict[int, Indices]

    @classmethod
    def of(
        cls, root: Node, depth: int, points: Floats, answers: Floats, design: Sequence[int] = ()
    ) -> "FlatTree":
        """The tree down to `depth`. A query indexes `points` and the columns of `answers`.

        With a `design`, those queries are asked in that order, whichever the nodes read.
        """
        nodes, floors, runs, leaves = [(root, 0)], [-np.inf], [], {}
        for index, (node, level) in enumerate(nodes):  # the list grows, breadth first
            if level == depth or not node.children:
                runs.append((index, 1))
                leaves[index] = node.members
                continue
            column = answers[:, node.query]
            children = sorted(node.children, key=lambda child: column[child.members[0]])
            given = [column[child.members] for child in children]
            runs.append((len(nodes), len(children)))
            nodes += [(child, level + 1) for child in children]
            floors += [-np.inf, *(low.max() / 2 + high.min() / 2 for low, high in pairwise(given))]
        positions = {query: position for position, query in enumerate(design)}
        turns = np.array([positions.get(node.query, level) for node, level in nodes])
        asked = points[[node.query for node, _ in nodes]]
        return cls(asked, turns, np.array(floors), Ragged(*np.array(runs).T), leaves)

    def __call__(self, context: Context, n: Array) -> Array:
        return jnp.asarray(self.points)[self.locate(context, n)]

    def locate(self, context: Context, answered: Array | float = np.inf) -> Array:
        """The node that the first answers lead to."""

        def descend(node: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            turn, answer = step
            children = self.children[node]
            child = jnp.where(answer > jnp.asarray(self.floors)[children], children, node).max()
            due = (turn == jnp.asarray(self.turns)[node]) & (turn < answered)
            return jnp.where(due, child, node), None

        steps = jnp.arange(len(context.y)), jnp.asarray(context.y)
        return jax.lax.scan(descend, jnp.zeros((), int), steps)[0]


_NODES = 2**10
"""The sets of tasks that an attempt of least effort may expand."""
_MAX_DEPTH = 200
"""The search recurses at each query, so deeper trees are only grown greedily or counted."""


class Tree(NamedTuple):
    """The nodes under `root`, down to `depth` queries."""

    root: Node
    depth: int
    gap: float


class TreeSolver:
    """Minimax search with a transposition table, which serves every budget and every gap."""

    def __init__(self, table: Table) -> None:
        self.table, self._nodes_left = table, 0
        self._widths: dict[bytes, tuple[float, Indices]] = {}
        self._trees: defaultdict[bytes, list[Tree]] = defaultdict(list)
        self._refutations: defaultdict[bytes, list[tuple[int, Refutation]]] = defaultdict(list)
        root = Node(table.everyone)
        self._frontier = [(root, table.every_query)]
        self._greedy = [Tree(root, 0, table.diameter)]

    def greedy(self, budget: int) -> Tree:
        """One tree, grown a level at a time by the most even division of each leaf."""
        while len(self._greedy) <= budget and self._greedy[-1].gap:
            leaves, grew = [], False
            for node, queries in self._frontier:
                require_time()
                ranked = self.table.ranked(node.members, queries)[0]
                if len(ranked):
                    node.query, grew = ranked[0], True
                    node.children = [
                        Node(part) for part in self.table.parts(node.members, ranked[0])
                    ]
                leaves += [
                    (leaf, ranked) for leaf in node.children or [node] if len(leaf.members) > 1
                ]
            if not grew:
                break
            gap = max((self._widest(leaf.members)[0] for leaf, _ in leaves), default=0.0)
            self._frontier = leaves
            self._greedy.append(Tree(self._greedy[0].root, len(self._greedy), gap))
        return self._greedy[: budget + 1][-1]

    def attempt(self, budget: int, gap: float, effort: int) -> Tree | Refutation:
        self._nodes_left = effort * _NODES
        return self._solve(self.table.everyone, self.table.every_query, budget, gap)

    def _solve(
        self, members: Indices, queries: Indices, budget: int, gap: float
    ) -> Tree | Refutation:
        width, pair = self._widest(members)
        if width <= gap:
            return Tree(Node(members), 0, width)
        if budget == 0:
            return Refutation(width, pair)
        key = members.tobytes()
        for tree in self._trees[key]:
            if tree.depth <= budget and tree.gap <= gap:
                return tree
        for refuted_budget, refutation in self._refutations[key]:
            if refuted_budget >= budget and refutation.gap > gap:
                return refutation
        outcome = self._branch(members, queries, budget, gap)
        if isinstance(outcome, Refutation):
            self._refutations[key].append((budget, outcome))
        else:
            self._trees[key].append(outcome)
        return outcome

    def _branch(
        self, members: Indices, queries: Indices, budget: int, gap: float
    ) -> Tree | Refutation:
        """Try each query. One that fails rules out all that leave its refutation's core whole."""
        require_time()
        table, (width, pair) = self.table, self._widest(members)
        if not len(table.dividing(pair, queries)):
            return Refutation(width, pair)
        queries, largest = table.ranked(members, queries)
        if refutation := counting_bound(table, members, largest, budget, gap):
            return refutation
        self._nodes_left -= 1
        if self._nodes_left < 0 or budget > _MAX_DEPTH:
            raise OutOfSteps
        untried, failures = queries, []
        while len(untried):
            trees = []
            for part in table.parts(members, untried[0]):
                outcome = self._solve(part, queries, budget - 1, gap)
                if isinstance(outcome, Refutation):
                    failures.append(outcome)
                    untried = table.dividing(outcome.core, untried)
                    break
                trees.append(outcome)
            else:
                root = Node(members, untried[0], [tree.root for tree in trees])
                return Tree(root, 1 + max(t.depth for t in trees), max(t.gap for t in trees))
        core = np.unique(np.concatenate([failure.core for failure in failures]))
        return Refutation(min(failure.gap for failure in failures), core)

    def _widest(self, members: Indices) -> tuple[float, Indices]:
        if (key := members.tobytes()) not in self._widths:
            self._widths[key] = self.table.widest(members)
        return self._widths[key]
