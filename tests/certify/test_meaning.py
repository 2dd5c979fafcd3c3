"""Every engine gives a program one meaning, and `certify` notices if it does not."""

import itertools
import random
import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from known_maxima import SILENT, UNIT

import jaxadapt as ja
from jaxadapt.solvers.prover import branch_and_bound, rules

COUNTS = ja.Family(lambda k, x: 1.0 * (x < k), ja.Integers(11), ja.Integers(10))
WEIGHT = np.ones(1, np.float32)


def single(fn, domain=UNIT):
    return ja.Family(lambda _, x: fn(x), (), domain)


def in_a_loop(test):
    return lambda y: lax.scan(lambda _, row: (test(row), None), False, y[None])[0]


TIES = {
    "mean": lambda y: jnp.mean(y > 0.5) >= 0.3,
    "difference": lambda y: jnp.mean(y > 0.5) - 0.3 >= 0,
    "searchsorted": lambda y: jnp.searchsorted(-y, -0.5) / 9 >= 1 / 3,
    "int32": lambda y: y.sum().astype(jnp.int32) / 10 >= 0.3,
    "loop": in_a_loop(lambda y: jnp.mean(y > 0.5) >= 0.3),
    "jit": jax.jit(lambda y: jnp.mean(y > 0.5) >= 0.3),
    "a model's loop": lambda y: (
        lax.map(lambda v: (v * WEIGHT[0] > 0.5).astype("f"), y).mean() >= 0.3
    ),
    "a weighted vote": lambda y: (WEIGHT.repeat(10) @ (y > 0.5)) / 10 >= 0.3,
    "in a float32 model": lambda y: jnp.mean(y * WEIGHT > 0.5) >= 0.3,
}


@pytest.mark.parametrize("test", TIES.values(), ids=TIES)
def test_a_tie_in_float32_falls_as_its_author_meant(test):
    def predict(context, x):  # wrong by 1 if three answers pass the test, as they should
        return context.y[x] + (test(context.y) & (context.y.sum() == 3))

    learner = ja.InContext(np.arange(10), predict)
    proof = ja.certify(COUNTS, learner)
    assert ja.worst_case(COUNTS, learner).lower == proof.lower == proof.upper == 1


def test_a_cast_to_float32_errs_by_half_a_unit_in_every_engine():
    lines = ja.Family(lambda w, x: w * x, UNIT, ja.Box(0, 1e6))
    learner = ja.InContext([1.0], lambda context, x: (context.y[0] * x).astype(jnp.float32))
    proof, half_unit = ja.certify(lines, learner), np.spacing(np.float32(1e6)) / 2
    assert 0.99 * half_unit < ja.sweep(lines, learner, 256, 256).lower <= half_unit
    assert proof.lower <= half_unit <= proof.upper <= proof.lower + 1e-4


@pytest.mark.parametrize(
    "fn",
    [
        lambda k: jnp.floor(k / 49) - k // 49,
        lambda k: 1.0 * (jnp.asarray(np.arange(99) * 5e-324)[k] > 0) - (k > 0),
        lambda k: 1.0 * lax.top_k(jnp.round(jnp.stack([abs(k - 77.0) - 0.25, 0.25])), 1)[1][0],
    ],
    ids=["division by a reciprocal", "subnormals as zero", "the sign of zero"],
)
def test_the_bracket_holds_the_real_value_and_what_xla_makes_of_it(fn):
    family = single(fn, ja.Integers(99))
    proof = ja.certify(family, SILENT)
    assert proof.lower == 0 <= ja.worst_case(family, SILENT).lower <= proof.upper <= 1


MIXED = [
    lambda a, b, c: a + b,
    lambda a, b, c: a * b,
    lambda a, b, c: a / (1 + abs(b)),
    lambda a, b, c: a / 3 - c,
    lambda a, b, c: (1000 * a).astype(jnp.float32),
    lambda a, b, c: a.astype(jnp.float32) * c + b.astype(jnp.float32),
    lambda a, b, c: jnp.clip(4 * a, -99, 99).astype(jnp.int32),
    lambda a, b, c: jnp.clip(40 * a, -99, 99).astype(jnp.int8) * 3,
    lambda a, b, c: jnp.mean(jnp.stack([a > c, b > c, a > b + c])),
    lambda a, b, c: jnp.searchsorted(np.array([-0.7, 0.1, 0.9]), a) / 3,
    lambda a, b, c: jnp.where(a > c, a, b),
    lambda a, b, c: jnp.maximum(a, c),
    lambda a, b, c: jnp.tanh(a),
    lambda a, b, c: lax.cond(a > c, lambda: b.astype(jnp.float32) / 7, lambda: jnp.float32(c)),
    lambda a, b, c: lax.fori_loop(0, 2, lambda _, s: s / 3 + 1, a.astype(jnp.float32)),
]


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_of_mixed_types(seed):
    rng = np.random.default_rng(seed)
    lines = [
        (MIXED[rng.integers(len(MIXED))], *rng.integers(n, size=2), float(rng.normal()))
        for n in range(2, 12)
    ]

    def parts(k, x):
        values = [k, x]
        for operation, a, b, c in lines:
            values.append(operation(values[a], values[b], c))
        return jnp.stack([value.astype(float) for value in values[2:]])

    family = ja.Family(lambda k, x: parts(k, x).sum(), ja.Integers(3), ja.Box(-1, 1))
    proof = ja.certify(family, SILENT, tol=1.0, seconds=1)  # it raises if its own check fails
    found = ja.sweep(family, SILENT, inputs=512)
    assert found.lower <= proof.upper + 1e-12 * found.lower < np.inf
    with jax.enable_x64(True):  # JAX's own run, which shares no code with the engines
        plain = np.asarray(jax.jit(parts)(found.witness.task, found.witness.x))
    assert found.witness.target == pytest.approx(plain.sum(), abs=1e-5 * abs(plain).sum())


@pytest.mark.parametrize(
    ("fn", "domain", "truth"),
    [
        (lambda x: 1 - x[0] / jnp.linalg.norm(x), ja.Box([1, 0], [5, 1]), 1 - 0.5**0.5),
        (lambda k: (k[0] * 49.0 / (k[1] + 7.0)) / 7.0 - k[0], ja.Integers(10, 2), 81 / 16),
        (lambda k: (k + 2.0**40) * 3 / 3 - 2.0**40, ja.Integers(10), 9),
    ],
)
def test_xlas_rewriting_raises_no_false_alarm(fn, domain, truth):
    proof = ja.certify(single(fn, domain), SILENT, tol=1e-2)
    assert proof.lower <= truth <= proof.upper <= truth + 1e-2


def test_integers_are_not_cut_to_32_bits():
    drawn = single(lambda k: k + jax.random.uniform(jax.random.key(0)), ja.Integers(2**40))
    with pytest.raises(ja.PrecisionError, match=r"cannot count past 2\^31"):
        ja.sweep(drawn, SILENT)


@pytest.mark.parametrize("wrong", ["cos", "tanh"])
def test_a_wrong_rule_is_caught_by_execution(monkeypatch, wrong):
    monkeypatch.setitem(rules.RULES, "sin", rules.RULES[wrong])
    with pytest.raises(ja.MeasurementError, match="execution contradicts it"):
        ja.certify(single(jnp.sin), SILENT)


def tampered(monkeypatch, change):
    examine = branch_and_bound.examine
    monkeypatch.setattr(branch_and_bound, "examine", lambda *arguments: change(examine(*arguments)))


def test_a_bound_below_the_witness_is_caught(monkeypatch):
    tampered(monkeypatch, lambda e: replace(e, boxes=replace(e.boxes, upper=e.boxes.upper / 2)))
    with pytest.raises(ja.MeasurementError, match="contradicts itself"):
        ja.certify(single(jnp.sin), SILENT)


def test_the_upper_end_covers_the_parts_that_were_cut_off(monkeypatch):
    """Here every box is cut down to where no error is, so only that record holds the bound."""
    examine, thresholds = branch_and_bound.examine, []

    def cutting(prover, boxes, threshold):
        found = examine(prover, boxes, threshold)
        thresholds.append(threshold)
        return replace(found, boxes=replace(found.boxes, upper=np.zeros(len(boxes))), cut=True)

    monkeypatch.setattr(branch_and_bound, "examine", cutting)
    proof = ja.certify(single(lambda x: x * (1 - x)), SILENT, tol=0.1)
    assert proof.upper == thresholds[0] > 0.25


COVERED = {
    **{name: getattr(jnp, name) for name in ("sqrt", "cbrt", "square", "exp", "exp2", "expm1")},
    **{name: getattr(jnp, name) for name in ("log", "log2", "log10", "log1p", "sin", "cos", "tan")},
    **{name: getattr(jnp, name) for name in ("arctan", "sinh", "cosh", "tanh")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "softplus", "gelu")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "ndtr")},
    "softmax": lambda x: jax.nn.softmax(jnp.stack([x, 1 - x]))[0],
    "polyval": lambda x: jnp.polyval(np.array([2.0, -1, 3]), x),
}


def test_the_manual_lists_no_smooth_function_that_is_not_tested():
    page = (Path(__file__).parents[2] / "docs" / "certify.md").read_text("utf-8")
    (row,) = re.findall(r"^\| Smooth functions \| `exp`.*", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) <= set(COVERED)


@pytest.mark.parametrize("name", COVERED)
def test_smooth_functions_and_their_gradients_are_covered(name):
    fn = COVERED[name]
    family = single(lambda x: fn(x) + jax.grad(fn)(x), ja.Box(0.25, 0.75))
    proof = ja.certify(family, SILENT)
    assert proof.stopped == "tolerance"
    assert proof.witness.error == pytest.approx(proof.lower, abs=1e-6)


COUNTER, GENERATOR = itertools.count(), np.random.default_rng(0)
CHANGING = {
    "numpy.random": lambda: np.random.randn(),  # noqa: NPY002
    "a coin": lambda: random.choice([0, 1]),
    "a generator's coin": lambda: int(GENERATOR.random() < 0.4),
    "an array": lambda: jnp.asarray(GENERATOR.random(3)).sum(),
    "inside jit": jax.jit(lambda: jnp.asarray(GENERATOR.random(3)).sum()),
    "a key": lambda: jax.random.uniform(jax.random.key(next(COUNTER))),
    "beside a callback": lambda: jax.debug.callback(lambda: None) or next(COUNTER),
}


@pytest.mark.parametrize("draw", CHANGING.values(), ids=CHANGING)
def test_a_function_that_changes_between_traces_is_refused(draw):
    lines = ja.Family(lambda w, x: w * x, UNIT, UNIT)
    noisy = ja.Family(lambda w, x: w * x + draw(), UNIT, UNIT)
    calls = [
        lambda: noisy(0.5, 0.5),
        lambda: ja.certify(noisy, SILENT),
        lambda: ja.sweep(lines, ja.InContext([], lambda context, x: x + draw())),
        lambda: ja.worst_case(
            lines, ja.Agent(0, lambda c, n: abs(draw()) / 1e6, lambda c, x: x, 2)
        ),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="changes from one trace to the next"):
            call()


def test_a_fixed_function_may_hold_a_callback_or_seed_its_own_draws():
    def fn(w, x):
        doubled = jax.pure_callback(lambda v: v, jax.ShapeDtypeStruct((), "f"), x.astype("f"))
        return doubled + random.Random(0).random()

    assert ja.Family(fn, UNIT, UNIT)(0, 0.5) == np.float32(0.5 + random.Random(0).random())


@pytest.mark.parametrize("engine", [ja.sweep, ja.certify, ja.indistinguishable])
@pytest.mark.parametrize(
    ("lower", "upper", "query"),
    [(1.7e9 + 10, 1.7e9 + 20, 1.7e9), (1e15, 1e15 + 1, 1e15 + 2), (1e9, 1e9 + 1, 1e9 + 1.5)],
)
def test_a_query_outside_a_narrow_distant_domain_is_refused(engine, lower, upper, query):
    family = ja.Family(lambda t, x: t, UNIT, ja.Box(lower, upper))
    for learner in (
        ja.InContext([query], SILENT.predict),
        ja.Agent(lower, lambda c, n: query, SILENT.predict, 2),
    ):
        with pytest.raises(ja.MeasurementError, match="outside the domain"):
            engine(family, learner)


def test_the_float32_copy_of_an_end_stands_for_that_end():
    roots = ja.Family(lambda t, x: t * jnp.sqrt(0.1 - x), UNIT, ja.Box(0, 0.1))
    learner = ja.InContext(jnp.array([0, 0.1]), lambda context, x: context.y[1])
    assert ja.rollout(roots, learner, 1).x.tolist() == [0, 0.1]
    proof = ja.certify(roots, learner)
    assert proof.lower <= ja.sweep(roots, learner, 16, 16).lower == 0.1**0.5 <= proof.upper < 0.32
