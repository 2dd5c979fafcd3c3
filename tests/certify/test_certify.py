"""`certify` from end to end, against closed forms."""

import itertools
import math
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from known_maxima import SILENT, UNIT, cube, hat

import jaxadapt as ja
from jaxadapt.runtime import clock
from jaxadapt.solvers.prover import branch_and_bound
from jaxadapt.solvers.prover.branch_and_bound import Stop
from jaxadapt.solvers.prover.rules import NoRuleError

GRID = np.linspace(0, 1, 9)
SPOT = 0.3712345


def single(fn, domain=UNIT):
    return ja.Family(lambda _, x: fn(x), (), domain)


def midpoint(context, n):
    """The middle of what the first `n` answers leave of the threshold's range."""
    seen = jnp.arange(len(context.y)) < n
    left = jnp.where(seen & (context.y < 0.5), context.x, 0).max()
    return (left + jnp.where(seen & (context.y > 0.5), context.x, 1).min()) / 2


def bisection(context, x):
    return jnp.where(x < 0, midpoint(context, 4), 0)


KNOWN = {
    "interpolated kinks": (
        ja.Family(lambda t, x: abs(x - t), UNIT, UNIT),
        ja.InContext(GRID, lambda context, x: jnp.interp(x, context.x, context.y)),
        Fraction(1, 16),
    ),
    "nearest neighbour": (
        ja.Family(lambda t, x: t * x, UNIT, UNIT),
        ja.InContext(GRID, lambda context, x: context.y[abs(context.x - x).argmin()]),
        Fraction(1, 16),
    ),
    # The task shows its threshold on [-1, 0) and a step, too low to matter, on [0, 1].
    "bisection": (
        ja.Family(lambda t, x: jnp.where(x < 0, t, (x >= t) / 64), UNIT, ja.Box(-1, 1)),
        ja.Agent(
            0.5,
            lambda context, n: midpoint(ja.Context(context.x, 64 * context.y), n),
            lambda context, x: bisection(ja.Context(context.x, 64 * context.y), x),
            budget=4,
        ),
        Fraction(1, 32),
    ),
    "exact on lines": (
        ja.Family(lambda t, x: t[0] + t[1] * x, cube(2, -1), UNIT),
        ja.InContext([0, 1], lambda context, x: context.y[0] * (1 - x) + context.y[1] * x),
        0,
    ),
    "exact on a step": (
        ja.Family(lambda t, x: t * (x > 0.3), UNIT, UNIT),
        ja.InContext([1], lambda context, x: context.y[0] * (x > 0.3)),
        0,
    ),
    "unread bit": (
        ja.Family(lambda bits, x: bits[x], ja.Integers(2, 5), ja.Integers(5)),
        ja.Agent(0, lambda _, n: n, lambda context, x: jnp.where(x < 4, context.y[x], 0.25), 4),
        Fraction(3, 4),
    ),
    "too many integers to list": (
        ja.Family(
            lambda n, x: x * (2**38 - abs(n - 2**37 - 12345)) / 2**38, ja.Integers(2**38), UNIT
        ),
        SILENT,
        1,
    ),
    "triangle wave": (
        ja.Family(lambda t, x: 5 * x + t - jnp.round(5 * x + t), UNIT, UNIT),
        SILENT,
        0.5,
    ),
    "half circle": (single(lambda x: jnp.sqrt(1 - x * x), ja.Box(-1, 1)), SILENT, 1),
    "one point": (single(lambda x: x / 3, ja.Box(1, 1)), SILENT, Fraction(1, 3)),
    "narrow hat": (
        ja.Family(lambda t, x: jnp.maximum(t * hat(x - SPOT, 1e-7), 0.9 * x), UNIT, UNIT),
        SILENT,
        1,
    ),
    "narrow bell": (single(lambda x: jnp.exp(-(((x - SPOT) / 1e-7) ** 2))), SILENT, 1),
    "narrow step": (single(lambda x: abs(x - SPOT) < 1e-7), SILENT, 1),
    "needle": (
        ja.Family(lambda t, x: hat(x - SPOT, 1e-7) * hat(t - 0.7, 1e-7), UNIT, UNIT),
        SILENT,
        1,
    ),
    "query on the boundary": (
        ja.Family(lambda t, x: 3 * t[0] * t[1], cube(2), UNIT),
        ja.Agent(
            0.5,
            [ja.ReluNet.from_layers([([[0, 1], [0, 1]], [0, -1]), ([[1, -1]], [0])])],
            lambda context, x: context.y[1],
            budget=2,
        ),
        0,
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_brackets_the_exact_worst_case(name):
    family, learner, truth = KNOWN[name]
    result = ja.certify(family, learner, tol=1e-6, seconds=600)
    assert result.lower <= truth <= result.upper
    assert result.upper - result.lower <= 1e-6
    assert result.stopped == "tolerance"
    assert result.lower_bound.strength == result.upper_bound.strength == "proved"
    assert result.witness.error == pytest.approx(result.lower, abs=1e-8)
    assert result.boxes < 20_000


def test_real_arithmetic_is_bounded_where_floats_differ():
    # In floats the first is 0 throughout, and the second rounds 1/3 down.
    absorbed = single(lambda x: jnp.maximum(x + 1e17, 0) - 1e17)
    assert ja.certify(absorbed, SILENT).upper >= 1
    third = ja.certify(single(lambda x: x / 3), SILENT, tol=1e-300)
    assert third.lower < Fraction(1, 3) < third.upper < 1 / 3 + 1e-14
    assert third.stopped == Stop.RESOLUTION


def test_network_in_one_dimension_against_its_exact_breakpoints():
    rng = np.random.default_rng(0)
    w, b, v = rng.normal(size=(3, 30))
    net = ja.ReluNet.from_layers([(w[:, None], b), (v[None], [0])])
    rows = [tuple(map(Fraction, row)) for row in zip(w, b, v, strict=True)]
    places = [x for x in (-1, 1, *(-b / w for w, b, _ in rows)) if -1 <= x <= 1]
    truth = max(abs(sum(v * max(w * x + b, 0) for w, b, v in rows) - 3 * x) for x in places)
    result = ja.certify(single(lambda x: 3 * x, ja.Box(-1, 1)), ja.InContext([], net), tol=1e-11)
    assert result.lower <= truth <= result.upper <= result.lower + 1e-11


def test_float32_model_agrees_with_a_sweep_and_with_itself():
    model = eqx.nn.MLP(3, "scalar", 16, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    family = ja.Family(lambda t, x: jnp.sin(3 * x + t), UNIT, UNIT)
    learner = ja.InContext([0, 1], lambda context, x: model(jnp.append(context.y, x)))
    first, again = (ja.certify(family, learner, tol=1e-7, seed=3) for _ in range(2))
    swept = ja.sweep(family, learner, tasks=200, inputs=200).lower
    assert swept <= first.upper <= swept + 1e-3
    assert (first.lower, first.upper, first.boxes) == (again.lower, again.upper, again.boxes)


def ripples(x):
    return jnp.sin(9 * x @ np.random.default_rng(0).normal(size=(4, 4))).sum()


@pytest.mark.parametrize("ticks", [1, 30, 300, 1000])
def test_bracket_is_valid_whenever_time_runs_out(monkeypatch, ticks):
    monkeypatch.setattr(branch_and_bound, "_FEW_DIMENSIONS", 6)
    monkeypatch.setattr(clock, "monotonic", itertools.count().__next__)
    result = ja.certify(
        single(lambda x: jnp.sin(9 * x).prod(), cube(6)), SILENT, tol=1e-13, seconds=ticks
    )
    assert result.stopped == Stop.TIME
    assert 0 < result.lower <= 1 <= result.upper
    assert "raise seconds" in str(result)


@pytest.mark.parametrize("threshold", [-1, 0.5, 0.99, 1.001, 3])
def test_a_threshold_is_decided_with_less_work(threshold):
    family = single(lambda x: jnp.sin(9 * x).prod(), cube(3))
    quick, full = (ja.certify(family, SILENT, tol=1e-9, threshold=t) for t in (threshold, None))
    assert quick.stopped == "threshold"
    assert quick.lower <= 1 <= quick.upper
    assert quick.lower > threshold if threshold < 1 else quick.upper < threshold
    assert quick.boxes < full.boxes


def test_a_threshold_at_the_true_value_ends_by_tolerance():
    result = ja.certify(single(lambda x: x * (1 - x)), SILENT, threshold=0.25)
    assert result.stopped == "tolerance"
    assert result.lower <= 0.25 <= result.upper


def test_stops_when_open_boxes_outgrow_their_memory(monkeypatch):
    monkeypatch.setattr(branch_and_bound, "MOST_BYTES", 10_000)
    result = ja.certify(single(ripples, cube(4, -1)), SILENT, tol=1e-13)
    assert result.stopped == Stop.MEMORY
    assert result.lower <= 4 <= result.upper < math.inf


def test_a_long_run_searches_for_its_witness(monkeypatch):
    monkeypatch.setattr(branch_and_bound, "_BATCHES_BEFORE_SEARCH", 0)
    peak = np.linspace(0.1, 0.9, 12)
    result = ja.certify(single(lambda x: 1 / (1 + abs(x - peak).sum()), cube(12)), SILENT, tol=0.01)
    assert result.lower >= 0.999
    assert result.upper >= 1
    assert result.boxes < 100


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: 1 / (x * x - 0.3),
        lambda x: jnp.where(x > 0, x * jnp.log(x), 0),
    ],
    ids=["pole between floats", "guard that no box decides"],
)
def test_no_bound_is_reported_as_none(fn):
    result = ja.certify(single(fn), SILENT)
    assert (result.upper, result.stopped) == (math.inf, Stop.RESOLUTION)
    assert result.upper_bound.strength != "proved"


def test_narrow_faults_are_found_and_named():
    with pytest.raises(ja.MeasurementError, match=r"nan on task \(\) at x = 0.371234"):
        ja.certify(single(lambda x: jnp.sqrt(abs(x - SPOT) - 1e-7)), SILENT)
    constants = ja.Family(lambda t, x: t, UNIT, UNIT)
    straying = ja.Agent(0.5, lambda c, n: 0.5 + hat(c.y[0] - SPOT, 1e-7), lambda c, x: c.y[0], 2)
    with pytest.raises(ja.MeasurementError, match=r"task 0.371234.*query 2 of 2.*outside"):
        ja.certify(constants, straying)


def test_an_answer_that_the_predictor_ignores_must_still_exist():
    family = ja.Family(lambda t, x: jnp.where(x == 1, jnp.log(abs(t - SPOT) - 1e-7), 0), UNIT, UNIT)
    with pytest.raises(ja.MeasurementError, match="query 1 of 1"):
        ja.certify(family, ja.InContext([1], lambda context, x: 0.0))


@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda x: lax.lgamma(x + 1), "`lgamma`"),
        (lambda x: lax.while_loop(lambda s: s < 1, lambda s: s + 0.3, x), "`while` loop"),
        (lambda x: x.astype(jnp.float16), "float16"),
        (lambda x: jnp.abs(x + 1j), "complex"),
        (lambda x: x * jax.random.normal(jax.random.key(0)), "random"),
        (lambda x: jnp.stack([x, x]).at[0].apply(jnp.sin)[0], "`scatter`"),
        (lambda x: lax.reduce_precision(x, 8, 0), "no mantissa"),
        (lambda x: jnp.dot(x[None], x[None], precision="F32_F32_F32"), "algorithm"),
        (lambda x: jnp.stack([x, x]).at[0].apply(lambda v: 5.0)[0], "`scatter`"),
        (lambda x: jnp.stack([x, x]).at[0].apply(lambda v: v)[0], "`scatter`"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(fn, named):
    with pytest.raises(NoRuleError, match=named):
        ja.certify(single(fn), SILENT)


def test_programs_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="20,000 operations"):
        ja.certify(single(lambda x: lax.fori_loop(0, 10**9, lambda _, s: s / 2 + x, x)), SILENT)
    with pytest.raises(ValueError, match="5,000 coordinates"):
        ja.certify(single(jnp.sum, cube(5000)), SILENT)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tol", 0),
        ("tol", math.nan),
        ("tol", "1"),
        ("seconds", -1),
        ("seconds", None),
        ("seed", 0.5),
        ("threshold", math.nan),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ja.certify(single(abs), SILENT, **{name: value})


def test_sorting_does_not_change_what_an_earlier_comparison_means():
    def excess(t, x):
        pair = jnp.stack([t, x])
        swapped, ordered = pair[1:] < pair[:1], jnp.sort(pair)
        return (jnp.where(swapped, ordered[1:], ordered[:1]) - ordered[:1])[0]

    result = ja.certify(ja.Family(excess, UNIT, UNIT), SILENT)
    assert result.lower <= 1 <= result.upper <= 1 + 1e-3


def test_opposite_infinities_inside_a_box_leave_no_value():
    def guarded(x):
        masked = jnp.where(abs(x - SPOT) < 1e-6, -jnp.inf, 0.0)
        return jnp.where(jnp.isnan(masked - jnp.stack([masked, masked]).max()), 5.0, 0.0)

    assert ja.certify(single(guarded), SILENT, seconds=2).upper >= 5


def test_a_long_constant_table_can_be_sorted():
    table = np.random.default_rng(0).random(10_000)
    result = ja.certify(single(lambda x: jnp.sort(table)[750] * x), SILENT)
    assert result.lower <= np.sort(table)[750] <= result.upper <= result.lower + 1e-4
