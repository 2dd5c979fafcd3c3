"""A decision tree as arrays, which JAX can follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.context import Context
from jaxadapt.measure.grid import Indices
from jaxadapt.runtime.arguments import Floats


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

    def __getitem__(self, run: Any) -> Any:
        start, count = jnp.asarray(self.starts)[run], jnp.asarray(self.counts)[run]
        return start + jnp.minimum(jnp.arange(self.counts.max()), count - 1)


@dataclass(frozen=True, eq=False)
class Walk:
    """One row for each node, and a query map when called. A leaf is its own only child.

    An answer goes to the nearest child, so rounded answers and unlisted tasks find a leaf too.
    """

    points: Any
    turns: Indices
    """The position in the context of the answer that each node reads."""
    floors: Floats
    """An answer above this leads to the node or to a later sibling."""
    children: Ragged
    leaves: dict[int, Indices]

    @classmethod
    def of(
        cls, root: Node, depth: int, points: Any, answers: Floats, design: Sequence[int] = ()
    ) -> "Walk":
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

    def __call__(self, context: Context, n: Any) -> Any:
        return jnp.asarray(self.points)[self.locate(context, n)]

    def locate(self, context: Context, answered: Any = np.inf) -> Any:
        """The node that the first answers lead to."""

        def descend(node: Any, step: tuple[Any, Any]) -> tuple[Any, None]:
            turn, answer = step
            children = self.children[node]
            child = jnp.where(answer > jnp.asarray(self.floors)[children], children, node).max()
            due = (turn == jnp.asarray(self.turns)[node]) & (turn < answered)
            return jnp.where(due, child, node), None

        steps = jnp.arange(len(context.y)), jnp.asarray(context.y)
        return jax.lax.scan(descend, jnp.zeros((), int), steps)[0]
