"""Error landscapes with known maxima, drawn from a seed. Tests and benchmarks share them.

Each function returns `(family, maximum)` for the learner that always predicts 0.
"""

import jax.numpy as jnp
import numpy as np

import jaxadapt as ja

UNIT = ja.Box(0, 1)
SILENT = ja.InContext([], lambda context, x: 0.0)


def cube(dim, lower=0.0, upper=1.0):
    return ja.Box(np.full(dim, lower), np.full(dim, upper))


def hat(t, width):
    return jnp.maximum(1 - abs(t) / width, 0)


def narrow_hat_beside_a_hill(rng):
    c = rng.uniform(0.05, 0.95, 2)
    return ja.Family(
        lambda t, x: jnp.maximum(t * hat(x - c[0], 5e-5), 0.9 * hat(x - c[1], 1.0)), UNIT, UNIT
    ), 1.0


def narrow_ridge(rng):
    c = rng.uniform(0.1, 0.9, 2)
    return ja.Family(
        lambda t, x: hat(x - t[0], 1e-4) * (1 - abs(t[0] - c[0])) * (1 - abs(t[1] - c[1])),
        cube(2),
        UNIT,
    ), 1.0


def needle_in_the_plane(rng):
    c = rng.uniform(0.05, 0.95, 4)

    def fn(t, x):
        needle = hat(jnp.maximum(abs(t - c[0]), abs(x - c[1])), 2e-3)
        return jnp.maximum(needle, 0.9 - 0.3 * (t - c[2]) ** 2 - 0.3 * (x - c[3]) ** 2)

    return ja.Family(fn, UNIT, UNIT), 1.0


def corner_of_ten_dimensions(rng):
    w = rng.normal(size=(10, 10))
    corners = np.indices([2] * 10).reshape(10, -1).T * 2.0 - 1
    return ja.Family(lambda t, x: x * jnp.sum((w @ t) ** 2), cube(10, -1), UNIT), np.max(
        np.sum((corners @ w.T) ** 2, axis=1)
    )


def corner_of_thirty_dimensions(rng):
    w = rng.normal(size=30)
    return ja.Family(lambda t, x: x * (w @ t + 0.1), cube(30, -1), UNIT), abs(w).sum() + 0.1


def tiny_errors(rng):
    c = rng.uniform(0.1, 0.9, 5)
    return ja.Family(
        lambda t, x: 1e-12 * jnp.exp(-40 * jnp.sum((jnp.append(t, x) - c) ** 2)), cube(4), UNIT
    ), 1e-12


def rastrigin(rng):
    c = rng.uniform(-3, 3, 8)

    def fn(t, x):
        z = jnp.append(t, x) - c
        return 100 / (10 + jnp.sum(z**2 + 10 - 10 * jnp.cos(2 * np.pi * z)))

    return ja.Family(fn, cube(7, -5, 5), ja.Box(-5, 5)), 10.0


def rotated_ripples(rng):
    c, turn = rng.uniform(-2, 2, 4), np.linalg.qr(rng.normal(size=(4, 4)))[0]

    def fn(t, x):
        z = turn @ (jnp.append(t, x) - c)
        return 100 / (10 + jnp.sum(z**2 + 10 - 10 * jnp.cos(2 * np.pi * z)))

    return ja.Family(fn, cube(3, -5, 5), ja.Box(-5, 5)), 10.0


def staircase(rng):
    c = rng.uniform(0.1, 0.9, 6)
    return ja.Family(
        lambda t, x: 1 / (1 + jnp.sum(jnp.floor(200 * abs(jnp.append(t, x) - c)))), cube(5), UNIT
    ), 1.0


def misleading_saw(rng):
    c = rng.uniform(0.1, 0.9, 4)

    def fn(t, x):
        steps = 50 * abs(jnp.append(t, x) - c)
        return 20 - jnp.sum(2 * jnp.floor(steps) - jnp.minimum(steps % 1, 0.9)) / 20

    return ja.Family(fn, cube(3), UNIT), 20 + 4 * 0.9 / 20


def sharp_rotated_cone(rng):
    c, turn = rng.uniform(0.2, 0.8, 6), np.linalg.qr(rng.normal(size=(6, 6)))[0]
    w = np.geomspace(1, 30, 6)[:, None] * turn
    return ja.Family(
        lambda t, x: 1 / (1 + jnp.sum(abs(w @ (jnp.append(t, x) - c)))), cube(5), UNIT
    ), 1.0


def curved_valley(rng):
    c = rng.uniform(-0.5, 0.5, 6)

    def fn(t, x):
        z = jnp.append(t, x) - c
        return 1 / (1 + jnp.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2))

    return ja.Family(fn, cube(5, -2, 2), ja.Box(-2, 2)), 1.0


def integers_and_reals(rng):
    code, c = rng.integers(10, size=12), rng.uniform(0.1, 0.9, 2)

    def fn(t, x):
        return (1 + jnp.sum(t["code"] == code)) * hat(t["a"] - c[0], 0.5) * hat(x - c[1], 0.05)

    return ja.Family(fn, {"code": ja.Integers(10, 12), "a": UNIT}, UNIT), 13.0


LANDSCAPES = [
    narrow_hat_beside_a_hill,
    narrow_ridge,
    needle_in_the_plane,
    corner_of_ten_dimensions,
    corner_of_thirty_dimensions,
    tiny_errors,
    rastrigin,
    rotated_ripples,
    staircase,
    misleading_saw,
    sharp_rotated_cone,
    curved_valley,
    integers_and_reals,
]
