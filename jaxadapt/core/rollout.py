"""A learner's conversation with a task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Agent, Context, Learner, require_learner, returned
from jaxadapt.core.spaces import Integers, Region, Space
from jaxadapt.nets.relu_net import NetStack
from jaxadapt.runtime.arguments import Floats, PyTree
from jaxadapt.runtime.precision import Precision, under_transform
from jaxadapt.runtime.settings import STANDARD_PROMOTION, using
from jaxadapt.runtime.tracing import Traced, run, trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dialogue:
    """A family's answers and a learner's questions, as a pytree that maps a task to a context."""

    answer: Callable[[PyTree, Any], Any]
    opening: Any
    next_point: Callable[[Context, Array], Array] | None
    budget: int = field(metadata={"static": True})
    integer_points: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, family: Family, learner: Learner) -> "Dialogue":
        """Outside a transform this is a snapshot, traced in the active precision."""
        domain, budget = require_family(family).domain, require_learner("learner", learner).budget
        opening = learner.opening if budget else np.zeros((0, *domain.shape))
        if opening.shape[1:] != domain.shape:
            raise ValueError(
                f"the learner's query points must have the domain's shape {domain.shape}, "
                f"got {opening.shape[1:]}"
            )
        if isinstance(domain, Integers) and isinstance(opening, np.ndarray) and (opening % 1).any():
            raise ValueError(f"the learner's query points must be whole numbers, got {opening}")
        if isinstance(opening, np.ndarray):
            opening = _snapped(opening, Region.of(domain))
        answer = family.value if under_transform() else traced_family(family)
        next_point = _next_point(learner, domain) if isinstance(learner, Agent) else None
        return cls(answer, opening, next_point, budget, isinstance(domain, Integers))

    def __call__(self, task: PyTree) -> tuple[Context, Array]:
        """The context, and its queries as they were asked, before any cast to integers."""
        kind = int if self.integer_points else float
        asked = jnp.asarray(self.opening, float)
        answers = jax.vmap(self.answer, (None, 0))(task, asked.astype(kind))
        if (next_point := self.next_point) is None:
            return Context(asked.astype(kind), answers), asked

        def step(state: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], None]:
            asked, answers = state
            point = next_point(Context(asked.astype(kind), answers), n).reshape(asked.shape[1:])
            answer = self.answer(task, point.astype(kind))
            return (asked.at[n].set(point), answers.at[n].set(answer)), None

        def padded(rows: Array) -> Array:
            return jnp.concatenate([rows, jnp.zeros((self.budget - 1, *rows.shape[1:]))])

        start = padded(asked), padded(answers)
        (asked, answers), _ = jax.lax.scan(step, start, jnp.arange(1, self.budget))
        return Context(asked.astype(kind), answers), asked


@using(STANDARD_PROMOTION)
def rollout(family: Family, learner: Learner, task: PyTree) -> Context:
    """The context that a learner gathers on one task. An agent's queries run as one `lax.scan`.

    Args:
        family: The tasks.
        learner: An `InContext` or an `Agent`.
        task: A pytree of values, shaped like `family.tasks`.

    Returns:
        A `Context`. On concrete values it is NumPy, computed in float64; under `jit`, `vmap` or
        `grad` it follows the caller's precision. Only measurements check that queries stay in the
        domain.

    Raises:
        TypeError: The family or a query map cannot be traced, or returns no real numbers.
        ValueError: The task or a query has the wrong shape, or is not an integer where it must be.

    >>> import jaxadapt as ja
    >>> lines = Family(lambda slope, x: slope * x, ja.Box(0, 4), ja.Box(0, 1))
    >>> rollout(lines, ja.InContext([0.5, 1.0], lambda context, x: 0.0), 3.0).y.tolist()
    [1.5, 3.0]
    """
    task = require_family(family).as_task(task)
    if under_transform():
        return Dialogue.of(family, learner)(task)[0]
    with Precision.host().active():
        context: Context = run(Dialogue.of(family, learner), task)[0]
    return context


def traced_family(family: Family) -> Traced:
    """A snapshot of its values, in the active precision."""
    return trace(family.value, example(family.tasks), example(family.domain))


def example(spaces: PyTree) -> PyTree:
    """The last point of a pytree of spaces, to trace with. It shows how large integers get."""
    region = Region.of(spaces)
    return region.point(region.upper)


def example_context(domain: Space, budget: int) -> Context:
    return Context(np.broadcast_to(example(domain), (budget, *domain.shape)), np.zeros(budget))


def _snapped(points: Floats, domain: Region) -> Floats:
    """A point that rounding has carried past an end stands for that end."""
    rows = points.reshape(len(points), domain.dim)
    with jax.core.eval_context():
        inside = domain.contains(rows)[:, None]
    return np.where(inside, domain.nearest(rows), rows).reshape(points.shape)


def _next_point(agent: Agent, domain: Space) -> Callable[[Context, Array], Array] | None:
    query = agent.query
    if agent.budget <= 1:
        return None
    if not callable(query):
        return Partial(_ask_networks, NetStack.of(query))

    def ask(context: Context, n: Array) -> Array:
        return returned("query", query, query(context, n), domain.shape)

    if under_transform():
        return ask
    return trace(ask, example_context(domain, agent.budget), np.int64(1))


def _ask_networks(maps: NetStack, context: Context, n: Array) -> Array:
    return maps(n - 1, context.flat())
