"""Newton steps that make a task give wanted answers without leaving its box."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.core.region import Region, widths
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.precision import Precision

_DAMPING = 1e-12


def has_gradient(problem: Problem) -> bool:
    """Whether tasks are continuous and have a derivative. A while loop or a callback has none."""
    if problem.tasks.count is not None:
        return False
    tasks, domain = problem.tasks, problem.domain
    inspect = linearised(problem.dialogue.answer, tasks, domain, smooth=True)
    try:
        with Precision.host().active():
            jax.eval_shape(inspect, tasks.lower, domain.lower[None])
    except (ValueError, NotImplementedError):
        return False
    return True


def linearised(
    answer: Callable[[Any, Any], Any], tasks: Region, domain: Region, smooth: bool
) -> Callable[[Any, Any], tuple[Any, Any, Any]]:
    """(task, points) -> the values, and their slopes in the task and in the point.

    Arguments are rows. Slopes are per width of the box, and 0 where there is none.
    """

    def value(task: Any, x: Any) -> Any:
        return answer(tasks.point(task), domain.point(x))

    def at_point(task: Any, x: Any) -> tuple[Any, Any, Any]:
        if not smooth:
            return value(task, x), jnp.zeros_like(task), jnp.zeros_like(x)
        height, slopes = jax.value_and_grad(value, (0, 1))(task, x)
        in_task, in_x = (jnp.where(jnp.isfinite(slope), slope, 0) for slope in slopes)
        return height, in_task * widths(tasks), in_x * widths(domain)

    return jax.vmap(at_point, (None, 0))


def least_step(slopes: Any, free: Any, residual: Any) -> Any:
    """The shortest step in the `free` coordinates that changes the answers by `residual`.

    The other coordinates get the same multipliers. Subtracting such steps from a point that is
    clipped only when read is Newton's method for the projection onto the box and the equations.
    """
    equations, unknowns = slopes.shape
    lengths = jnp.linalg.norm(slopes * free, axis=1)
    scales = jnp.where(lengths > _DAMPING * lengths.max(initial=0), 1 / lengths, 0)
    slopes, residual = slopes * scales[:, None], residual * scales
    active = slopes * free
    if equations > 2 * unknowns:  # the same step in the free coordinates, from a smaller system
        return _solve(active.T @ active, active.T @ residual)
    return slopes.T @ _solve(active @ active.T, residual)


def _solve(gram: Any, right: Any) -> Any:
    """Gauss-Jordan elimination, which needs no pivoting here.

    Batched LAPACK calls wait on XLA's thread pool, and two at once can deadlock it.
    """
    if not len(gram):
        return right

    def eliminate(index: Any, system: Any) -> Any:
        row = system[index] / system[index, index]
        is_pivot = (jnp.arange(len(gram)) == index)[:, None]
        return jnp.where(is_pivot, row, system - jnp.outer(system[:, index], row))

    system = jnp.column_stack([gram + _DAMPING * jnp.eye(len(gram)), right])
    solution = jax.lax.fori_loop(0, len(gram), eliminate, system)[:, -1]
    return jnp.where(jnp.isfinite(solution), solution, 0)
