"""`maximize` against closed forms, and the two-task gap as one more objective."""

import itertools
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from known_maxima import SILENT, UNIT, cube, hat

import jaxadapt as ja
from jaxadapt.measure import maximize
from jaxadapt.regimes.answers import queries_only
from jaxadapt.regimes.pair_search import Gap
from jaxadapt.runtime import clock
from jaxadapt.solvers.prover.branch_and_bound import prove

KNOWN = {
    "negative throughout": (lambda x: -3 - (x - 0.3) ** 2, UNIT, -3),
    "larger below than above": (lambda x: 1 - 9 * x, UNIT, 1),
    "a pytree": (
        lambda p: p["a"][0] * p["b"][1] - abs(p["a"][1] - 0.5) + p["b"][0],
        {"a": cube(2, -1), "b": (ja.Integers(3), ja.Box(-2, 1))},
        4,
    ),
    "an absolute value": (lambda x: abs(x**3 - x - 1), ja.Box(-1, 0.5), Fraction(11, 8)),
    "a masked maximum": (
        lambda v: jnp.where(np.array([True, False, True]), v - 5, -jnp.inf).max(),
        ja.Box(0, [1, 9, 2]),
        -3,
    ),
    "a narrow peak": (lambda p: hat(p[1] - 0.37123, 1e-4) * p[0] - 2, [UNIT, UNIT], -1),
    "a jump": (lambda x: jnp.where(x < 0.25, x - 1, -2 - x), UNIT, -0.75),
    "a constant": (lambda x: -7.0, UNIT, -7),
    "one point": (lambda x: -x, ja.Box(2, 2), -2),
}


@pytest.mark.parametrize(("fn", "space", "truth"), KNOWN.values(), ids=KNOWN)
def test_search_and_proof_reach_the_signed_maximum(fn, space, truth):
    found = ja.maximize(fn, space)
    assert truth - 1e-5 <= found.lower <= truth + 1e-12
    assert truth <= found.upper
    assert float(fn(found.point)) == pytest.approx(found.lower, abs=1e-3)
    proved = ja.maximize(fn, space, prove=True, tol=1e-6)
    assert proved.lower <= truth <= proved.upper <= proved.lower + 1e-6
    assert (proved.stopped, proved.upper_bound.strength) == ("tolerance", "proved")


@pytest.mark.parametrize("seed", range(4))
def test_a_finite_space_gives_both_ends(seed):
    table = np.random.default_rng(seed).normal(-5, 1, (7, 5, 3))
    space = ja.Integers(7), ja.Integers(5), ja.Integers(3)
    for options in {}, {"prove": True}:
        result = ja.maximize(lambda index: jnp.asarray(table)[index], space, **options)
        assert result.lower == result.upper == table.max() == table[result.point]


@pytest.mark.parametrize("fn", [jnp.log, lambda x: jnp.sqrt(x - 0.5)], ids=["-inf", "nan"])
@pytest.mark.parametrize("prove", [False, True])
def test_a_value_that_is_not_finite_is_reported(fn, prove):
    with pytest.raises(ja.MeasurementError, match=r"the value at 0\.\d+ is (-inf|nan)"):
        ja.maximize(fn, UNIT, prove=prove)


def test_a_proof_without_a_time_limit_ends_after_its_steps(monkeypatch):
    monkeypatch.setattr(maximize, "_PROOF_STEPS", 50)
    result = ja.maximize(lambda x: jnp.sin(9 * x).prod(), cube(4), prove=True, tol=1e-15)
    assert (result.stopped, result.cut_short) == ("steps", False)
    assert result.lower <= 1 <= result.upper


@pytest.mark.parametrize("prove", [False, True])
def test_what_the_clock_stops_is_kept_and_marked(monkeypatch, prove):
    monkeypatch.setattr(clock, "monotonic", itertools.count().__next__)
    result = ja.maximize(lambda x: -(x**2).sum() - 1, cube(6, -1), prove=prove, seconds=0.5)
    assert result.cut_short
    assert -7 <= result.lower <= -1 <= result.upper
    assert (result.upper < np.inf) == prove


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.5, UNIT), "fn must"),
        ((abs, (0, 1)), "space must"),
        ((abs, ()), "space must"),
        ((abs, cube(2)), "must return a real scalar"),
        ((abs, UNIT, "yes"), "prove must"),
        ((abs, UNIT, True, 0), "tol must"),
        ((abs, UNIT, False, 1, -1), "seconds must"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.maximize(*arguments)


def test_the_prover_bounds_the_gap_between_two_tasks():
    """A query at 0 cannot tell apart the tasks from 1/2 to 1, which differ by up to 1/2."""
    ramps = ja.Family(lambda t, x: jnp.maximum(x - t + 0.5, 0), UNIT, UNIT)
    proof = prove(Gap(queries_only(ramps, ja.InContext([0], SILENT.predict))), tol=1e-3, seed=0)
    assert proof.lower.value <= 0.5 <= proof.upper.value <= 0.501


@pytest.mark.parametrize("divisor", [49, 98, 103])
def test_an_exact_quotient_lands_on_its_jump(divisor):
    assert divisor * (1 / divisor) < 1
    whole = ja.Integers(divisor + 1)
    assert ja.maximize(lambda k: jnp.floor(k / divisor), whole).lower == 1
    assert (
        ja.maximize(lambda k: k - divisor * (k / divisor).astype(int), whole).lower == divisor - 1
    )

    def remainder(n, k):
        return k - (n + 1) * jnp.floor(k / (n + 1))

    family = ja.Family(remainder, ja.Integers(divisor), whole)
    errors = ja.sweep(family, SILENT, per_task=True).task_errors
    assert errors.tolist() == list(range(divisor))


def test_a_slope_that_overflows_is_no_fault():
    assert ja.maximize(lambda x: -jnp.exp(x), ja.Box(0, 705)).lower == -1


@pytest.mark.parametrize("dim", [3, 64, 100])
def test_with_no_time_a_wide_function_still_gets_a_valid_bracket(dim):
    offsets = np.arange(200)[:, None] / 256
    result = ja.maximize(
        lambda x: -abs(x - offsets).sum(), ja.Box(np.zeros(dim), 1), prove=True, seconds=1e-9
    )
    at_the_median = -dim * abs(offsets - offsets[100]).sum()
    assert result.cut_short
    assert -np.inf < result.lower <= at_the_median <= result.upper < np.inf
