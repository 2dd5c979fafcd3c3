"""One compiled move of the search: widen a pair's gap, then restore its common context."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxadapt.core.region import Region, widths
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.regimes.indistinguishable.newton import least_step, linearised

_NEWTON_STEPS = 5


class Outcome(NamedTuple):
    """Where a trial ended. A trial is a row of two tasks and an input."""

    trial: Any
    gap: Any
    """The first task's value less the second's, or infinity after a fault."""
    mismatch: Any
    scale: Any
    """The largest value met."""
    flat: Any
    """Whether no answer has a slope along a coordinate in which the tasks differ. If one has,
    equal floats come from cancellation or absorption, and the real answers may differ."""
    queries: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ascent:
    """With `pinned` answers, both tasks must give those; otherwise they must only agree."""

    problem: Problem
    trials: Region
    pinned: Any
    smooth: bool = field(metadata={"static": True})

    def __call__(self, trial: Any, task_stride: Any, x_stride: Any, hold_first: Any) -> Outcome:
        """Holding the first task keeps an agent's queries still, so Newton's method is exact."""
        tasks, domain = self.problem.tasks, self.problem.domain
        moving = jnp.concatenate([jnp.full(tasks.dim, ~hold_first), jnp.ones(tasks.dim, bool)])
        width = widths(self.trials)

        def step(state: tuple[Any, Outcome], first: Any) -> tuple[tuple[Any, Outcome], None]:
            unclipped, _ = state
            outcome, residual, slopes, uphill, x_slope = self._inspect(unclipped)
            if not self.smooth:
                return (unclipped, outcome), None
            inside = (self.trials.lower < unclipped) & (unclipped < self.trials.upper)
            free, slopes = inside[: 2 * tasks.dim] & moving, slopes * moving
            climb = first * task_stride * _direction(uphill * moving)
            climb -= least_step(slopes, free, residual + slopes @ (climb * free))
            move = jnp.concatenate([climb, first * x_stride * _direction(x_slope)])
            return (unclipped + width * move, outcome), None

        queries = jnp.zeros((self.problem.dialogue.budget, domain.dim))
        blank = Outcome(trial, 0.0, 0.0, 0.0, False, queries)
        firsts = jnp.arange(_NEWTON_STEPS + 1 if self.smooth else 1) == 0
        (_, outcome), _ = jax.lax.scan(step, (trial, blank), firsts)
        return outcome

    def _inspect(self, unclipped: Any) -> tuple[Outcome, Any, Any, Any, Any]:
        """The outcome here, the equations' residuals and slopes, and the slopes of the gap."""
        problem, trial = self.problem, jnp.clip(unclipped, self.trials.lower, self.trials.upper)
        tasks, domain = problem.tasks, problem.domain
        pair, x = trial[: 2 * tasks.dim].reshape(2, tasks.dim), trial[2 * tasks.dim :]
        # If the second task answers the first one's queries alike, it is asked the same ones.
        context, sound = checked_context(problem.dialogue, domain, tasks.point(pair[0]))
        queries = context.x.reshape(len(context.y), domain.dim).astype(float)
        points = jnp.vstack([queries, x])
        inspect = linearised(problem.dialogue.answer, tasks, domain, self.smooth)
        values, slopes, x_slopes = jax.vmap(inspect, (0, None))(pair, points)

        differences, jacobian = values[0] - values[1], jnp.hstack([slopes[0], -slopes[1]])
        residual, equations = differences[:-1], jacobian[:-1]
        if self.pinned is not None:
            residual = (values[:, :-1] - self.pinned).ravel()
            equations = jax.scipy.linalg.block_diag(*slopes[:, :-1])
        outcome = Outcome(
            trial,
            jnp.where(sound & jnp.isfinite(values).all(), differences[-1], jnp.inf),
            abs(residual).max(initial=0),
            abs(values).max(),
            (slopes[:, :-1] * (pair[0] - pair[1]) == 0).all(),
            queries,
        )
        return outcome, residual, equations, jacobian[-1], x_slopes[0, -1] - x_slopes[1, -1]


def ascend(ascent: Ascent, *batch: Any) -> Outcome:
    return jax.vmap(ascent)(*batch)


def _direction(slope: Any) -> Any:
    steepest = abs(slope).max(initial=0)
    return slope / jnp.where(steepest > 0, steepest, 1)
