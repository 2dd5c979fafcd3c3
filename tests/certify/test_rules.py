"""Each rule against mpmath or, where floats are exact, against JAX itself."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from certify.enclosing import assert_encloses, enclose, mp, random_boxes, real, routine_of
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxadapt.runtime.tracing import evaluate
from jaxadapt.solvers.prover import rules

exp, log, sqrt, power = map(real, ["exp", "log", "sqrt", "power"])
W = np.random.default_rng(0).normal(size=(3, 4))
COARSE = np.array([[1, -0.5], [2, 0.25], [0, 3]])
KNOTS, HEIGHTS = np.array([-1.5, -0.3, 0.1, 1.0]), np.array([0.2, -1.0, 0.7, 0.1])


def trunc(x):
    return mp.floor(x) if x >= 0 else mp.ceil(x)


def bits(x, count):
    """`x` rounded to so many significant bits, with float32's least exponent."""
    rounded = mp.mpf(mpmath.libmp.normalize(*x._mpf_, count, "n")) if x else x
    return rounded if abs(rounded) >= 2.0**-126 else mp.zero


def interp(x):
    x = min(max(x, KNOTS[0].item()), KNOTS[-1].item())
    n = min(sum(x >= knot for knot in KNOTS.tolist()), len(KNOTS) - 1)
    (a, b), (p, q) = (map(mp.mpf, v[n - 1 : n + 1]) for v in (KNOTS, HEIGHTS))
    return p + (x - a) / (b - a) * (q - p)


def same(formula):
    return formula, formula


def namesakes(name):
    return (lambda v: getattr(jnp, name)(v[0])), (lambda v: real(name)(v[0]))


SMOOTH = ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "atan"]
SMOOTH += ["sinh", "cosh", "tanh"]
REAL = {
    **{name: namesakes(name) for name in SMOOTH},
    "erf": (lambda v: lax.erf(v[0]), lambda v: real("erf")(v[0])),
    "erfc": (lambda v: lax.erfc(v[0]), lambda v: real("erfc")(v[0])),
    "cbrt": (lambda v: jnp.cbrt(v[0]), lambda v: mp.sign(v[0]) * real("cbrt")(abs(v[0]))),
    "rsqrt": (lambda v: lax.rsqrt(v[0]), lambda v: 1 / sqrt(v[0])),
    "exp2": (lambda v: jnp.exp2(v[0]), lambda v: power(2, v[0])),
    "sigmoid": (lambda v: jax.nn.sigmoid(9 * v[0]), lambda v: 1 / (1 + exp(-9 * v[0]))),
    "softplus": (lambda v: jax.nn.softplus(v[0]), lambda v: log(1 + exp(v[0]))),
    "softmax": (jax.nn.softmax, lambda v: [1 / sum(exp(y - x) for y in v) for x in v]),
    "log2": (lambda v: jnp.log2(v[0]), lambda v: log(v[0]) / log(2)),
    "polyval": (lambda v: jnp.polyval(v[1:], v[0]), lambda v: v[1] * v[0] + v[2]),
    "tanh slope": (lambda v: jax.grad(jnp.tanh)(v[0]), lambda v: real("sech")(v[0]) ** 2),
    "float32": (
        lambda v: lax.reduce_precision(v[0] * v[1], 8, 23),
        lambda v: bits(v[0] * v[1], 24),
    ),
    "bfloat16": (lambda v: lax.reduce_precision(v[0], 8, 7) - v[0], lambda v: bits(v[0], 8) - v[0]),
    "fast wave": (lambda v: jnp.sin(1e9 * v[0]), lambda v: real("sin")(1e9 * v[0])),
    "sum": same(lambda v: v[0] + v[1] - v[2] + 0.1),
    "absorption": same(lambda v: (v[0] + 1e8) - 1e8),
    "third": same(lambda v: v[0] / 3),
    "product": same(lambda v: v[0] * v[1] * v[2]),
    "quotient": same(lambda v: v[0] / v[1]),
    "underflow": same(lambda v: v[0] * 1e-300 * (v[1] * 1e-20) * 1e300),
    "overflow": same(lambda v: v[0] * 1e308 * (v[1] * 4) / 1e308),
    "square": (lambda v: jnp.square(v[0] - v[1]), lambda v: (v[0] - v[1]) ** 2),
    "fifth": same(lambda v: v[0] ** 5),
    "inverse square": same(lambda v: v[0] ** -2),
    "fractional": (lambda v: v[0] ** 0.3, lambda v: power(v[0], 0.3)),
    "general power": (lambda v: v[0] ** v[1], lambda v: power(v[0], v[1])),
    "whole power": (lambda v: v[0] ** jnp.floor(v[1]), lambda v: v[0] ** int(mp.floor(v[1]))),
    "norm": (jnp.linalg.norm, lambda v: sqrt(sum(x * x for x in v))),
    "abs": same(lambda v: abs(abs(v[0] - v[1]) - 0.3)),
    "twin kinks": same(lambda v: abs(v[0] - 0.1 * v[1]) - abs(0.3 * v[1] - 3 * v[0]) / 3),
    "relu": (lambda v: jax.nn.relu(v[0] - v[1]), lambda v: max(v[0] - v[1], 0)),
    "leaky": (lambda v: jax.nn.leaky_relu(v[0]), lambda v: max(v[0], 0.01 * v[0])),
    "max": (jnp.max, max),
    "min": (jnp.min, min),
    "masked min": (
        lambda v: jnp.where(np.array([True, False, True]), v, jnp.inf).min(),
        lambda v: min(v[0], v[2]),
    ),
    "clip": (lambda v: jnp.clip(v[0], v[1], 1), lambda v: min(max(v[0], v[1]), 1)),
    "clamp": (lambda v: lax.clamp(-0.5, v[0], 1.0), lambda v: min(max(v[0], -0.5), 1)),
    "where": (lambda v: jnp.where(v[0] < v[1], v[2], 1.0), lambda v: v[2] if v[0] < v[1] else 1),
    "where as max": (lambda v: jnp.where(v[0] >= v[1], v[0], v[1]), lambda v: max(v[:2])),
    "where as min": (lambda v: jnp.where(v[0] > v[1], v[1], v[0]), lambda v: min(v[:2])),
    "guarded log": (
        lambda v: jnp.where(v[0] > 0, jnp.log(v[0]), v[1]),
        lambda v: log(v[0]) if v[0] > 0 else v[1],
    ),
    "equality": (
        lambda v: (v[0] == 0.5) + 2.0 * (v[1] != 0),
        lambda v: (v[0] == 0.5) + 2 * (v[1] != 0),
    ),
    "sign": (lambda v: jnp.sign(v[0]), lambda v: mp.sign(v[0])),
    "floor": (lambda v: jnp.floor(3 * v[0]), lambda v: mp.floor(3 * v[0])),
    "ceil": (lambda v: jnp.ceil(3 * v[0]), lambda v: mp.ceil(3 * v[0])),
    "round": (lambda v: jnp.round(v[0]), lambda v: mp.nint(v[0])),
    "round away": (lambda v: lax.round(v[0]), lambda v: trunc(v[0] + mp.sign(v[0]) / 2)),
    "modulo": (lambda v: v[0] % 0.3, lambda v: v[0] - 0.3 * mp.floor(v[0] / 0.3)),
    "to int": (lambda v: (5 * v[0]).astype(int) // 2, lambda v: mp.floor(trunc(5 * v[0]) / 2)),
    "matmul": (lambda v: v @ W, lambda v: np.array(v) @ W),
    "coarse matmul": (lambda v: v @ COARSE, lambda v: np.array(v) @ COARSE),
    "computed weights": (lambda v: v @ (jnp.asarray(W) / 3), lambda v: np.array(v) @ W / 3),
    "bilinear": (lambda v: v @ v[::-1], lambda v: np.dot(v, v[::-1])),
    "prod": (jnp.prod, np.prod),
    "cumsum": (jnp.cumsum, np.cumsum),
    "cumprod": (jnp.cumprod, np.cumprod),
    "sort": (jnp.sort, sorted),
    "argmax": (lambda v: v.argmax(), lambda v: v.index(max(v))),
    "nearest": (lambda v: v[abs(v).argmin()], lambda v: min(v, key=abs)),
    "table": (
        lambda v: jnp.arange(40.0)[(9 * v[0] + 20).astype(int)] ** 2,
        lambda v: mp.floor(9 * v[0] + 20) ** 2,
    ),
    "interp": (lambda v: jnp.interp(v[0], KNOTS, HEIGHTS), lambda v: interp(v[0])),
    "cond": (
        lambda v: lax.cond(v[0] > 0, jnp.sqrt, jnp.negative, v[0]),
        lambda v: sqrt(v[0]) if v[0] > 0 else -v[0],
    ),
    "scan": (
        lambda v: lax.scan(lambda s, x: (s * x + 1, None), 0.5, v)[0],
        lambda v: ((0.5 * v[0] + 1) * v[1] + 1) * v[2] + 1,
    ),
}
if hasattr(lax, "sinpi"):  # primitives of later releases
    REAL |= {
        "half turns": (
            lambda v: lax.sinpi(v[0]) + lax.cospi(v[1]) + lax.atanpi(v[2]),
            lambda v: real("sinpi")(v[0]) + real("cospi")(v[1]) + real("atan")(v[2]) / mp.pi,
        ),
        "fused": (lambda v: lax.fma(*v) + lax.fmuladd(*v), lambda v: 2 * (v[0] * v[1] + v[2])),
        "masked bits": (
            lambda v: lax.bitcast_convert_type(
                lax.bitcast_convert_type(v[0], jnp.int64) & -(2**48), jnp.float64
            ),
            lambda v: mp.mpf(mpmath.libmp.normalize(*v[0]._mpf_, 5, "d")) if v[0] else 0,
        ),
    }


@pytest.mark.parametrize("name", REAL)
def test_rule_encloses_the_real_value_and_is_tight_on_thin_boxes(name):
    rng = np.random.default_rng(list(name.encode()))
    lo, hi = random_boxes(rng, 40, 3)
    span = assert_encloses(*REAL[name], lo, hi, rng)
    # An enclosure of everything would pass the check above.
    thin = (hi - lo).max(axis=1) < 1e-11
    assert ((span.hi - span.lo)[thin].max(axis=1) < 1e-2).mean() > 0.15


def indexed(v):
    """A matrix of values, and indices that depend on them and often fall outside it."""
    return v.reshape(2, 3), (2 * v).astype(int)


def with_indices(formula):
    return lambda v: formula(*indexed(v))


EXACT = {
    "layout": lambda m, i: jnp.concatenate([m.T[::-1], jnp.tile(m[:, ::2], (1, 1))]).ravel(),
    "reshape": lambda m, i: lax.reshape(m, (3, 1, 2), dimensions=(1, 0)).squeeze(),
    "stack": lambda m, i: jnp.stack([*jnp.split(m, 3, axis=1), m[:, :1]], axis=1),
    "unstack": lambda m, i: jnp.unstack(m, axis=1)[2] + jnp.arange(2),
    "pad": lambda m, i: lax.pad(m, 7.0, [(1, -1, 1), (-1, 2, 0)]),
    "roll": lambda m, i: jnp.roll(m, i[0], axis=1),
    "triangle": lambda m, i: jnp.tril(m) + jnp.diag(m[0])[:2] + jnp.trace(m),
    "einsum": lambda m, i: jnp.einsum("ab,cb,bd->bda", m, m, COARSE),
    "left matrix": lambda m, i: COARSE @ m,
    "reductions": lambda m, i: m.sum(0) + m.max(1)[0] + m.min() + m[:0].sum(),
    "running": lambda m, i: lax.cummax(m, 1) + lax.cummin(m, 0) + lax.cumsum(m, 1, reverse=True),
    "dynamic slice": lambda m, i: lax.dynamic_slice(m, (i[0], i[1]), (1, 2)),
    "dynamic update": lambda m, i: lax.dynamic_update_slice(m, -m[:1, :2], (i[0], i[1])),
    "gather": lambda m, i: m[i[:2], i[2:4]] + m[:, i[4]] + m[np.array([1, 0]), 2],
    "gather fill": lambda m, i: m.at[:, i].get(mode="fill", fill_value=9.0),
    "batched gather": lambda m, i: jax.vmap(lambda row, n: row[n])(m, i[:2]),
    "take along": lambda m, i: jnp.take_along_axis(m, i.reshape(2, 3) % 3, axis=1),
    "set": lambda m, i: m.at[:, i[0]].set(5.0).at[1, 1:].set(m[0, :2]),
    "set clipped": lambda m, i: m.at[i[0], i[1]].set(5.0, mode="clip"),
    "batched set": lambda m, i: jax.vmap(lambda row, n: row.at[n].set(8.0))(m, i[:2]),
    "add at": lambda m, i: m[0].at[i[:3]].add(m[1]).at[np.array([0, 0, 5])].subtract(m[1]),
    "combine at": lambda m, i: m[0].at[i[0]].max(0.5).at[i[1]].min(0).at[i[2]].mul(3),
    "argsort": lambda m, i: jnp.argsort(m.round(), axis=1) + jnp.argsort(m, 0, descending=True),
    "lexsort": lambda m, i: jnp.lexsort(m.round()),
    "median": lambda m, i: jnp.median(m),
    "top k": lambda m, i: jnp.stack(lax.top_k((m + 3).round(), 2)),
    "arg extremes": lambda m, i: m.round().argmax(1) + 10 * m.round().ravel().argmin(),
    "searchsorted": lambda m, i: (
        jnp.searchsorted(np.arange(-2.0, 2), m[0], side="right")
        + 9 * jnp.searchsorted(np.arange(-2.0, 2), m[1])
    ),
    "logic": lambda m, i: (
        ((m > 0) & ~(m >= 1) | (m < -1) ^ (m <= 0)) + 2 * (m > 0).all() + 4 * m.any(0)
    ),
    "boolean product": lambda m, i: (m > 0) @ (m > 1).T,
    "finite": lambda m, i: jnp.isfinite(m) + 2 * jnp.isnan(m),
    "division": lambda m, i: i // 3 + 10 * (i % 3) + 100 * lax.div(i, -2) + lax.rem(i, 2),
    "bits": lambda m, i: (i & 5) + 10 * (i | 2) + 100 * (i ^ i[::-1]) + 1000 * ~i,
    "shifts": lambda m, i: (i << abs(i[0])) + (7 * i >> abs(i[1])) + (abs(i).astype("uint32") >> 1),
    "wrap-around": lambda m, i: (i.astype("int8") * 100).astype(int) + (i.astype("uint8") - 1),
    "saturation": lambda m, i: (100 * m).astype("int8"),
    "integer power": lambda m, i: abs(i) ** 3 + (-1.0) ** i,
    "switch": lambda m, i: lax.switch(i[0], [jnp.abs, jnp.negative, jnp.square], m),
    "scan": lambda m, i: lax.scan(lambda s, x: (2 * s + x, s), m[:, 0], m.T, reverse=True)[1],
    "while": lambda m, i: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1] - m), (0, m)
    )[1],
    "fori": lambda m, i: lax.fori_loop(0, jnp.asarray(1) + 2, lambda n, s: s + n * m[0, n], 0.0),
    "wrappers": lambda m, i: jax.checkpoint(jax.jit(lax.stop_gradient))(jnp.array(m, copy=True)),
    "annotations": lambda m, i: lax.optimization_barrier(jax.device_put(checkpoint_name(m, "m"))),
    "gradient": lambda m, i: jax.grad(lambda w: (w * w[::-1]).sum())(m),
}


@pytest.mark.parametrize("name", EXACT)
def test_rule_agrees_with_jax_where_floats_are_exact(name):
    fn = with_indices(EXACT[name])
    rng = np.random.default_rng(list(name.encode()))
    points = rng.integers(-8, 9, (60, 6)) / 4
    expected = evaluate(jax.vmap(fn), points).reshape(len(points), -1)
    routine = routine_of(fn, 6)
    at_points, _ = enclose(routine, points)
    assert ((at_points.lo <= expected) & (expected <= at_points.hi)).all()
    assert (at_points.hi - at_points.lo).max() < 1e-11

    reach = rng.choice([0, 0, 0, 0.1, 1], (2, *points.shape))
    around, _ = enclose(routine, points - reach[0], points + reach[1])
    assert not ((expected < around.lo) | (expected > around.hi)).any()


def test_every_rule_is_exercised(monkeypatch):
    used = set()

    def counted(name, rule, /, *operands, **params):
        used.add(name)
        return rule(*operands, **params)

    for table in rules.RULES, rules.INTEGER_RULES, rules.BOOLEAN_RULES:
        for name, rule in table.items():
            monkeypatch.setitem(table, name, partial(counted, name, rule))
    for fn, _ in REAL.values():
        routine_of(fn, 3)
    for fn in EXACT.values():
        routine_of(with_indices(fn), 6)
    later = {"fma", "fmuladd", "polynomial", "one_minus_square", "log2", "truncate_mantissa"}
    later |= {"sinpi", "cospi", "atanpi", "stack", "unstack"}
    unused = {*rules.RULES, *rules.INTEGER_RULES, *rules.BOOLEAN_RULES} - used
    assert unused <= (set() if hasattr(lax, "sinpi") else later)


@pytest.mark.parametrize("shift", [7e-9, -7e-9])
@pytest.mark.parametrize(
    "formula", [lambda relu, x, z: relu(x) - relu(z), lambda relu, x, z: 0.9 * x - relu(z)]
)
def test_a_kink_that_rounding_has_moved_is_still_enclosed(formula, shift):
    def using(relu):
        return lambda v: formula(relu, v[0], v[0] + 1e8 + shift - 1e8)  # floats absorb the shift

    fn, exact = using(jax.nn.relu), using(lambda z: max(z, 0))
    lo, hi = np.array([[-1.0], [-(2.0**-7)]]), np.array([[2.0**-7], [1.0]])
    near = [np.full((2, 1), x) for x in (0.0, shift, -shift)]
    assert_encloses(fn, exact, lo, hi, np.random.default_rng(0), also=near)


def test_exact_results_stay_exact():
    routine = routine_of(lambda v: jnp.sqrt(1 - v[0] * v[0]) + v[0] / 4, 1)
    ends, _ = enclose(routine, np.array([[1.0], [0.0]]))
    assert ends.lo.tolist() == ends.hi.tolist() == [[0.25], [1.0]]
