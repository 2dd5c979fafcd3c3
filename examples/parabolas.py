"""A family and a learner for `parabolas.toml`. Each factory takes the keys of its table."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja


def family(curvature: float = 1.0) -> ja.Family:
    """The functions a x^2 + b x on [0, 1], with |a| <= curvature and |b| <= 1."""
    tasks = {"a": ja.Box(-curvature, curvature), "b": ja.Box(-1, 1)}
    return ja.Family(lambda task, x: task["a"] * x**2 + task["b"] * x, tasks, ja.Box(0, 1))


def interpolation(queries: int) -> ja.InContext:
    """Join evenly spaced answers by lines. It errs by curvature / (4 (queries - 1)^2)."""
    nodes = np.linspace(0, 1, queries)

    def predict(context: ja.Context, x: jax.Array) -> jax.Array:
        return jnp.dot(context.y, jnp.maximum(1 - (queries - 1) * abs(x - nodes), 0))

    return ja.InContext(nodes, predict)
