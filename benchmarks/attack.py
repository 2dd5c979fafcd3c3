"""`worst_case` on trained transformers, beside a hand-written attack: python benchmarks/attack.py

The models do in-context linear regression. Each is measured in a fresh process, so that the first
calls compile. Both contenders' points are replayed in float64.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from timing import print_header, print_row, timed

import jaxadapt as ja

HEADS = 4


class Size(NamedTuple):
    layers: int
    width: int
    examples: int
    dim: int


SIZES = {"small": Size(2, 32, 8, 4), "large": Size(3, 64, 20, 8), "wide": Size(2, 32, 16, 16)}


def forward(weights: Any, points: Any, answers: Any, x: Any) -> Any:
    """A pre-norm transformer on the tokens (x_n, y_n) and last (x, 0)."""
    tokens = jnp.column_stack([jnp.vstack([points, x]), jnp.append(answers, 0)]) @ weights["embed"]
    for layer in weights["layers"]:
        parts = jax.nn.standardize(tokens) @ layer["qkv"]
        query, key, value = jnp.moveaxis(parts.reshape(len(tokens), 3, HEADS, -1), 1, 0)
        scores = jnp.einsum("ahd,bhd->hab", query, key) / query.shape[-1] ** 0.5
        mixed = jnp.einsum("hab,bhd->ahd", jax.nn.softmax(scores), value)
        tokens += mixed.reshape(tokens.shape) @ layer["out"]
        tokens += jax.nn.gelu(jax.nn.standardize(tokens) @ layer["up"]) @ layer["down"]
    return tokens[-1] @ weights["readout"]


def trained(size: Size, seed: int, steps: int = 1500) -> Any:
    """Float32 weights, fitted to the mean squared error on random prompts."""
    rng, width = np.random.default_rng(seed), size.width

    def drawn(*shape: int) -> Any:
        return rng.normal(0, 0.7 / shape[0] ** 0.5, shape).astype(np.float32)

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: drawn(a * width, b * width) for name, (a, b) in shapes.items()}
        for _ in range(size.layers)
    ]
    weights = {"embed": drawn(size.dim + 1, width), "layers": layers, "readout": drawn(width)}
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps))

    def loss(weights: Any, key: Any) -> Any:
        draws = jax.random.uniform(key, (32, size.examples + 2, size.dim), minval=-1)
        w, x, points = draws[:, 0], draws[:, 1], draws[:, 2:]
        predict = jax.vmap(partial(forward, weights))
        return ((predict(points, jnp.matvec(points, w), x) - jnp.vecdot(w, x)) ** 2).mean()

    def step(state: Any, key: Any) -> Any:
        weights, moments = state
        updates, moments = adam.update(jax.grad(loss)(weights, key), moments)
        return (optax.apply_updates(weights, updates), moments), None

    keys = jax.random.split(jax.random.key(seed), steps)
    return jax.device_get(jax.lax.scan(step, (weights, adam.init(weights)), keys)[0][0])


def problem(size: Size, weights: Any, seed: int) -> tuple[ja.Family, ja.InContext]:
    cube = ja.Box(-np.ones(size.dim), np.ones(size.dim))
    points = np.random.default_rng(seed).uniform(-1, 1, (size.examples, size.dim)).astype("f")
    learner = ja.InContext(points, lambda context, x: forward(weights, context.x, context.y, x))
    return ja.Family(jnp.dot, cube, cube), learner


def attack(weights: Any, points: Any, key: Any, screened: int, starts: int, steps: int) -> Any:
    """The peer, in float32: random screening, then projected Adam. It gives its best (w, x)."""

    def error(row: Any) -> Any:
        w, x = row
        return abs(forward(weights, points, points @ w, x) - w @ x)

    def step(state: Any, _: None) -> Any:
        rows, moments = state
        updates, moments = adam.update(-jax.vmap(jax.grad(error))(rows), moments)
        return (jnp.clip(rows + updates, -1, 1), moments), None

    rows = jax.random.uniform(key, (screened, 2, points.shape[1]), minval=-1)
    rows = rows[jnp.argsort(-jax.vmap(error)(rows))[:starts]]
    adam = optax.adam(0.05)
    (rows, _), _ = jax.lax.scan(step, (rows, adam.init(rows)), length=steps)
    return rows[jax.vmap(error)(rows).argmax()]


peer = jax.jit(partial(attack, screened=4096, starts=64, steps=100))


def race(size: Size, weights: Any, prompts: int, seed: int) -> list[Any]:
    """The cells of a row. Warm times are medians over the prompts."""
    jax.jit(abs)(1.0)  # starts the backend
    worst_case, rows = ja.worst_case, []
    for prompt in range(seed, seed + prompts):
        family, learner = problem(size, weights, prompt)

        def attacked(key: int, learner: ja.InContext = learner) -> Any:
            return np.asarray(peer(weights, learner.points.astype("f"), jax.random.key(key)), float)

        runs = [timed(partial(attacked, key)) for key in range(3)]
        seconds, found = timed(partial(worst_case, family, learner, seed=prompt))
        errors = [abs(learner(ja.rollout(family, learner, w), x) - w @ x) for _, (w, x) in runs]
        reached = time_to_reach(
            partial(worst_case, family, learner, seed=prompt), np.median(errors)
        )
        rows.append((runs[0][0], seconds, runs[-1][0], reached, found.lower / max(errors)))
    (peer_cold, cold, *_), (_, _, peer_warm, reached, _) = rows[0], np.median(rows, axis=0)
    shares = [row[-1] for row in rows]
    return [
        *(peer_cold, cold, cold / peer_cold),
        *(peer_warm, reached, reached / peer_warm),
        f"{min(shares):.5f} to {max(shares):.5f}",
    ]


def time_to_reach(search: Any, error: float) -> float:
    """The whole time of the shortest call, as `seconds` grows, that finds as large an error."""
    for limit in 0.01 * 1.25 ** np.arange(32):
        seconds, found = timed(partial(search, seconds=limit))
        if found.lower >= error * (1 - 1e-6):  # the peer works in float32
            return seconds
    return np.inf


def main(prompts: int = 5, seed: int = 100) -> None:
    print_header(
        *("model", "peer, cold", "`worst_case`, cold", "ratio"),
        *("peer, warm", "to reach its median", "ratio", "error found / peer's best of 3"),
    )
    for name, size in SIZES.items():
        weights = trained(size, seed)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print_row(name, *process.submit(race, size, weights, prompts, seed).result())


if __name__ == "__main__":
    typer.run(main)
