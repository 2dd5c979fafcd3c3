"""Models from Flax, Equinox and PyTorch, and functions that go wrong."""

import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja

KEY = jax.random.key(0)
UNIT = ja.Box(0, 1)
LINES = ja.Family(lambda slope, x: slope * x, ja.Box(-1, 1), UNIT)
POINTS = np.array([0.1, 0.4, 0.9])
CONTEXT = ja.Context(POINTS, 0.7 * POINTS)
WEIGHTS = np.array([0.3, -1.1, 0.7], np.float32)
EXACT = WEIGHTS.astype(np.float64)
GRID = {"tasks": np.linspace(-1, 1, 5), "inputs": np.linspace(0, 1, 7)}


class FlaxMlp(nn.Module):
    @nn.compact
    def __call__(self, features):
        return nn.Dense(1)(nn.gelu(nn.LayerNorm()(nn.Dense(4)(features))))[0]


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Conv1d
    attention: eqx.nn.MultiheadAttention
    readout: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Conv1d(3, 6, kernel_size=2, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(2, 6, key=keys[1])
        self.readout = eqx.nn.Linear(6, "scalar", key=keys[2])

    def __call__(self, context, x):
        tokens = self.embed(jnp.stack([context.x, context.y, jnp.full_like(context.y, x)])).T
        return self.readout(jax.nn.gelu(tokens + self.attention(tokens, tokens, tokens))[-1])


def random_weights(build):
    """`build`'s pytree with new float32 weights. Drawing them in JAX would compile for long."""
    rng = np.random.default_rng(0)

    def drawn(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jax.device_put(rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(drawn, eqx.filter_eval_shape(build))


def in_float64(apply, weights, *arguments):
    """The reference: the model's own code, on weights that were promoted beforehand."""
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda w: np.asarray(w, float) if eqx.is_array(w) else w, weights)
        return float(eqx.filter_jit(apply)(wide, *map(jax.device_put, arguments)))


def flax_predict(weights, context, x):
    return FlaxMlp().apply(weights, jnp.append(context.y, x))


MODELS = {
    "flax": (flax_predict, lambda: FlaxMlp().init(KEY, np.ones(4, np.float32))),
    "equinox": (lambda model, context, x: model(context, x), lambda: EquinoxTransformer(KEY)),
}


@pytest.mark.parametrize(("apply", "build"), MODELS.values(), ids=MODELS)
def test_a_float32_model_is_measured_in_float64(apply, build):
    weights = random_weights(build)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(eqx.filter(weights, eqx.is_array))} == {
        "float32"
    }
    learner = ja.InContext(POINTS, lambda context, x: apply(weights, context, x))
    expected = in_float64(apply, weights, CONTEXT, 0.3)
    assert learner(CONTEXT, 0.3) == pytest.approx(expected, abs=1e-14)

    witness = ja.sweep(LINES, learner, **GRID).witness
    context = ja.Context(POINTS, witness.task * POINTS)
    expected = in_float64(apply, weights, context, witness.x)
    assert witness.prediction == pytest.approx(expected, abs=1e-14)


def test_a_convolution_serves_as_query_map_and_predictor():
    conv = random_weights(lambda: eqx.nn.Conv1d(1, 1, 2, key=KEY))
    (first, second), bias = np.asarray(conv.weight, float).ravel(), float(conv.bias[0, 0])
    agent = ja.Agent(
        1.0,
        lambda context, n: jax.nn.sigmoid(conv(context.y[None])),
        lambda context, x: conv(jnp.stack([context.y[0], x])[None]),
        budget=2,
    )
    asked = ja.rollout(LINES, agent, 0.7).x[1]
    assert asked == pytest.approx(1 / (1 + math.exp(-0.7 * first - bias)), abs=1e-15)
    # The error is bilinear in the slope and the input, so it peaks at a corner.
    corners = [abs(first * s + second * x + bias - s * x) for s in (-1, 1) for x in (0, 1)]
    assert ja.worst_case(LINES, agent).lower == pytest.approx(max(corners), abs=1e-12)


def recurrent(v):
    def step(state, pair):
        return state * pair[0] + pair[1], None

    return jax.lax.scan(step, jnp.float32(1), (WEIGHTS, v))[0]


def convolved(v):
    return jax.lax.conv(v[None, None], WEIGHTS[None, None], (1,), "VALID")


HALF = WEIGHTS.astype(jnp.bfloat16)
NARROW_ARITHMETIC = {
    "weights alone": (lambda v: jnp.square(WEIGHTS) @ v, EXACT**2 @ POINTS),
    "a cast": (lambda v: v.astype(jnp.float32) @ WEIGHTS, EXACT @ POINTS),
    "bfloat16": (lambda v: v.astype(jnp.bfloat16) @ HALF, HALF.astype(float) @ POINTS),
    "a carry": (recurrent, np.prod(EXACT) + POINTS @ [EXACT[1] * EXACT[2], EXACT[2], 1]),
    "inside jit": (jax.jit(convolved), EXACT @ POINTS),
    "a scatter": (lambda v: jnp.asarray(WEIGHTS).at[1].add(v[0].astype("f"))[1], EXACT[1] + 0.1),
    "a branch": (
        lambda v: jax.lax.cond(v[0] > 0, lambda: jnp.prod(WEIGHTS), lambda: jnp.sum(WEIGHTS)),
        np.prod(EXACT),
    ),
    "bits stay bits": (
        lambda v: jax.lax.bitcast_convert_type(WEIGHTS, jnp.int32)[0],
        WEIGHTS.view(np.int32)[0],
    ),
    "no weights, so as written": (lambda v: v[0].astype(jnp.float32), float(np.float32(0.1))),
}


@pytest.mark.parametrize(("model", "exact"), NARROW_ARITHMETIC.values(), ids=NARROW_ARITHMETIC)
def test_a_models_own_arithmetic_is_widened(model, exact):
    learner = ja.InContext(POINTS, lambda context, x: model(context.x))
    assert abs(learner(CONTEXT, 0.0) - exact) < 1e-15


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_changed_weights_give_the_new_answer_without_compiling(wrap, dtype, compilations):
    model = {"weights": np.array([0, 0, 2], dtype), "bias": jax.device_put(np.float32(0))}
    predict = wrap(lambda context, x: jnp.dot(model["weights"], context.x) + model["bias"])
    learner = ja.InContext([0, 0.5, 1], predict)

    def answers():
        context = ja.rollout(LINES, learner, 0.5)
        return learner(context, 0.0), ja.sweep(LINES, learner, **GRID).lower

    assert answers() == (2, 3)
    compilations.clear()
    model["weights"][1] = 4
    assert answers() == (4, 5)
    model["bias"] = jax.device_put(np.float32(3))
    assert answers() == (7, 8)
    assert compilations == []


def with_an_if(t, x):
    return 1.0 if x > t else 0.0


def with_numpy(t, x):
    return np.sin(t * x)


def with_math(t, x):
    return math.sin(t * x)


def with_a_list(t, x):
    return [0.0, 1.0][(x > t).astype(int)]


def with_a_vector(t, x):
    return jnp.stack([t, x])


def with_no_return(t, x):
    jnp.sin(x)


def with_bad_shapes(t, x):
    return jnp.ones(2) @ jnp.ones(3)


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (with_an_if, r"`return 1.0 if x > t else 0.0`.*jnp.where"),
        (with_numpy, "jax.numpy in place of NumPy"),
        (with_math, "jax.numpy in place of math"),
        (with_a_list, r"jnp.asarray\(table\)\[i\]"),
        (with_a_vector, r"must return a real scalar, got shape \(2,\)"),
        (with_no_return, "must return a real scalar, got NoneType"),
        (with_bad_shapes, r"\(2,\) and \(3,\)"),
    ],
)
def test_a_faulty_function_is_named_with_its_fix(fn, advice):
    family = ja.Family(fn, UNIT, UNIT)
    calls = [
        lambda: family(0.5, 0.5),
        lambda: ja.worst_case(family, ja.InContext([0.5], lambda context, x: x)),
        lambda: ja.train(family, queries=1, weights=10),
        lambda: ja.sweep(LINES, ja.InContext([], lambda context, x: fn(x, x)), **GRID),
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=advice) as caught:
            call()
        message = str(caught.value)
        assert ("<lambda>" if call is calls[-1] else fn.__name__) in message
        assert "\n" not in message
        assert len(message) < 400
        assert caught.value.__cause__ is None or "must return" in message


def test_slicing_by_the_step_is_told_to_mask():
    def next_query(context, n):
        return context.y[:n].mean()

    with pytest.raises(TypeError, match=r"next_query .*\[:n\].*mask .* jnp.where"):
        ja.rollout(LINES, ja.Agent(0.5, next_query, lambda context, x: x, 3), 0.5)


def test_a_functions_own_exception_passes_through():
    with pytest.raises(KeyError, match="slope"):
        ja.Family(lambda task, x: task["slope"], {"a": UNIT}, UNIT)({"a": 0.5}, 0.5)
