"""Two-task witnesses against closed forms, brute force and forged adversaries."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxadapt as ja
from jaxadapt import gallery
from jaxadapt.regimes import two_tasks

UNIT = ja.Box(0, 1)


def silent(context, x):
    return 0.0


def fixed(points):
    return ja.InContext(points, silent)


def bisection(budget):
    def middle(context, n):
        asked = jnp.arange(budget) < n
        left = jnp.where(asked & (context.y < 0.5), context.x, 0).max()
        right = jnp.where(asked & (context.y >= 0.5), context.x, 1).min()
        return (left + right) / 2

    return ja.Agent(0.5, middle, silent, budget)


def replayed(family, learner, **options):
    """The result, after checking its numbers by hand."""
    pair = ja.indistinguishable(family, learner, **options)
    first, second = (ja.rollout(family, learner, task) for task in pair.tasks)
    assert pair.mismatch == max(abs(first.flat() - second.flat()), default=0)
    assert pair.mismatch < 1e-12
    assert pair.lower == abs(family(pair.tasks[0], pair.x) - family(pair.tasks[1], pair.x)) / 2
    return pair


def table_family(table):
    tasks, inputs = table.shape
    return ja.Family(lambda t, x: jnp.asarray(table)[t, x], ja.Integers(tasks), ja.Integers(inputs))


@pytest.mark.parametrize("seed", range(6))
def test_a_finite_table_agrees_with_all_pairs(seed):
    table = np.random.default_rng(seed).integers(0, [2, 2, 3, 9, 30, 50], (20, 6)).astype(float)
    alike = [(a, b) for a, b in itertools.combinations(table, 2) if (a[:3] == b[:3]).all()]
    pair = replayed(table_family(table), fixed([0, 1, 2]))
    assert pair.lower == pair.upper == max(abs(a - b).max() for a, b in alike) / 2
    assert pair.strength == "numerical"


def test_an_agent_is_followed_down_its_own_queries():
    assert replayed(gallery.thresholds(16), bisection(3)).lower == 0.5
    assert replayed(gallery.thresholds(16), bisection(4)).lower == 0


def test_the_one_confused_pair_among_many_tasks_is_found():
    count = 100_000
    family = ja.Family(
        lambda t, x: jnp.where(x == 0, jnp.where(t == 77_777, 12_345, t), t / count),
        ja.Integers(count),
        ja.Integers(2),
    )
    assert sorted(replayed(family, fixed([0])).tasks) == [12_345, 77_777]


def test_no_depth_of_bisection_pins_down_a_jump():
    pair = replayed(gallery.thresholds(), bisection(20))
    assert (pair.lower, pair.strength, pair.upper) == (0.5, "numerical", np.inf)


def test_a_ramp_hides_between_queries():
    pair = replayed(gallery.ramps(), bisection(4))  # a cell of 1/16 less two half ramps, or an end
    assert (pair.lower, pair.strength) == (pytest.approx(0.25, abs=1e-6), "numerical")


@pytest.mark.parametrize("seed", range(3))
def test_linear_tasks_in_a_ball_reach_the_radius_of_information(seed):
    points = np.random.default_rng(seed).uniform(-1, 1, (3, 4))[[0, 1, 2, 0]]  # one repeats
    pair = replayed(gallery.linear(4), fixed(points), seed=seed)
    assert (pair.lower, pair.strength) == (pytest.approx(1, abs=1e-7), "estimated")


def test_independent_queries_that_are_as_many_as_dimensions_leave_no_pair():
    points = np.random.default_rng(0).uniform(-1, 1, (4, 4))
    assert replayed(gallery.linear(4), fixed(points)).lower == 0


@pytest.mark.parametrize("seed", range(3))
def test_linear_tasks_in_a_cube_reach_the_best_linear_programme(seed):
    points, cube = np.random.default_rng(seed).uniform(-1, 1, (3, 6)), ja.Box(-np.ones(6), 1)
    radius = max(
        -linprog((1, *signs), A_eq=points, b_eq=np.zeros(3), bounds=(-1, 1)).fun
        for signs in itertools.product((-1, 1), repeat=5)
    )
    assert replayed(ja.Family(jnp.dot, cube, cube), fixed(points)).lower == pytest.approx(radius)


@pytest.mark.parametrize("tasks", [UNIT, ja.Integers(11)], ids=["continuous", "finite"])
def test_saturated_floats_make_no_confident_claim(tasks):
    family = ja.Family(lambda t, x: jnp.tanh(100 * (x - t / tasks.upper)), tasks, UNIT)
    pair = replayed(family, fixed([0, 1]))
    assert (pair.mismatch, pair.strength) == (0, "estimated")
    assert "saturates" in str(pair)


FLAT_IN_FLOATS = {
    "underflow": (lambda a, x: a * jnp.exp(-((x / 0.02) ** 2)), UNIT, 1),
    "overflow": (lambda t, x: 1 / (1 + (1e3 * (x / 99 - t)) ** 2) ** 200, UNIT, 0),
    "ratio": (
        lambda k, x: (x + 1.0) ** 16 / ((k + 1.0) ** 16 + (x + 1.0) ** 16),
        ja.Integers(5),
        99,
    ),
    "sum": (lambda k, x: 1 + k * 0.1**x, ja.Integers(5), 99),
    "root": (lambda k, x: jnp.sqrt(k + 3.0**x), ja.Integers(5), 99),
    "table": (lambda k, x: (1 + jnp.arange(5) * 1e-20)[k] + k * (x == 0), ja.Integers(5), 1),
    "matrix": (
        lambda k, x: (k @ np.array([[1, 1e-30], [1e-30, 1]]) + 1)[x % 2],
        ja.Integers(2, 2),
        0,
    ),
    "no rule": (lambda k, x: jax.lax.igamma(k + 1.0, x + 1.0), ja.Integers(3), 99),
}


@pytest.mark.parametrize(("fn", "tasks", "query"), FLAT_IN_FLOATS.values(), ids=FLAT_IN_FLOATS)
def test_where_one_real_answer_tells_the_task_no_pair_is_a_bound(fn, tasks, query):
    pair = ja.indistinguishable(ja.Family(fn, tasks, ja.Integers(100)), fixed([query]))
    assert (pair.mismatch, pair.strength) == (0, "estimated")


EQUAL_IN_REALS = {
    "a plateau of tanh": lambda k, x: jnp.tanh(jnp.maximum(x - k, 0) + 0.1),
    "a factor of 0": lambda k, x: jnp.sin(x + 1.0) + jnp.exp(k / 3) * x,
    "a branch": lambda k, x: jnp.where(x > k, 2, jnp.log(x + 3.0)),
    "a matrix": lambda k, x: jnp.stack([k * x / 3, jnp.cos(x + 1.0)]) @ np.array([0.3, 0.7]),
    "a tie of inexact values": lambda k, x: 1.0 * ((x + 1) / 10 > (k + 1) / 10),
}


@pytest.mark.parametrize("fn", EQUAL_IN_REALS.values(), ids=EQUAL_IN_REALS)
def test_inexact_answers_can_be_proved_equal(fn):
    pair = replayed(ja.Family(fn, ja.Integers(4), ja.Integers(4)), fixed([0]))
    assert pair.lower > 0
    assert pair.strength == "numerical"


def test_absorbed_terms_make_no_confident_claim():
    family = ja.Family(lambda t, x: 1 + (1e-20 + x) * t, ja.Box(1, 2), UNIT)
    pair = replayed(family, fixed([0]))
    assert (pair.lower, pair.mismatch, pair.strength) == (0.5, 0, "estimated")


def test_contexts_that_differ_by_rounding_are_an_estimate_and_by_more_are_no_pair():
    near = replayed(table_family(np.array([[0.1 + 0.2, 0], [0.3, 1]])), fixed([0]))
    assert (near.lower, near.strength) == (0.5, "estimated")
    assert near.mismatch == 0.1 + 0.2 - 0.3
    assert replayed(table_family(np.array([[0.3 + 1e-9, 0], [0.3, 1]])), fixed([0])).lower == 0


def test_a_family_with_no_derivative_is_still_searched():
    def looped(t, x):
        return jax.lax.while_loop(lambda level: level < t * x, lambda level: level + 1, 0.0)

    assert replayed(ja.Family(looped, ja.Box(0, 4), UNIT), fixed([0.25])).lower == 1.5


def test_a_single_task_and_no_queries():
    assert replayed(ja.Family(lambda _, x: x, (), UNIT), fixed([])).lower == 0


def test_a_seed_fixes_the_result_and_a_new_one_compiles_nothing(compilations):
    one, other = (ja.indistinguishable(gallery.ramps(), bisection(4), seed=5) for _ in range(2))
    assert (one.tasks, one.x) == (other.tasks, other.x)
    compilations.clear()
    assert ja.indistinguishable(gallery.ramps(), bisection(4), seed=6).tasks != one.tasks
    assert not compilations


class Advised(ja.Family):
    """2^40 steps, too many to list, with whatever adversary a test gives them."""

    def __init__(self, answer):
        super().__init__(lambda t, x: jnp.where(x * 2**40 > t, 1.0, 0), ja.Integers(2**40), UNIT)
        self.answer = answer

    def adversary(self, learner):
        return self.answer


HALF = ja.Bound(float(Fraction(1, 2)), "proved", "both steps lie left of every query")
BETWEEN = 1.5 / 2**40


def test_a_proof_returns_without_a_search(monkeypatch):
    monkeypatch.delattr(two_tasks, "searched")
    pair = replayed(Advised(ja.Lookalikes((1, 2), BETWEEN, HALF)), fixed([0.5]))
    assert (pair.lower_bound, pair.tasks) == (HALF, (1, 2))


@pytest.mark.parametrize("x", [BETWEEN, 0.9], ids=["good", "useless"])
def test_a_pair_without_proof_only_starts_the_search(x):
    pair = replayed(Advised(ja.Lookalikes((1, 2), x)), fixed([0.5]))
    assert (pair.lower, pair.strength) == (0.5, "numerical")


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (ja.Lookalikes((1, 2**40 - 1), 0.25, HALF), ValueError, "tells apart"),
        (ja.Lookalikes((1, 2**40 - 1), 0.25), ValueError, "tells apart"),
        (ja.Lookalikes((1, 2), 0.25, HALF), ValueError, "half the gap"),
        (ja.Lookalikes((1, 2), BETWEEN, ja.Bound(0.500001, "proved", "")), ValueError, "half the"),
        (ja.Lookalikes((-1, 2), 0.0, HALF), ValueError, "two tasks and an input"),
        (ja.Lookalikes((1, 2), 1.5, HALF), ValueError, "outside the box"),
        (ja.Lookalikes((1, 2, 3), BETWEEN, HALF), ValueError, "two tasks and an input"),
        (ja.Lookalikes((1, 2), BETWEEN, 0.5), TypeError, "a Bound"),
        (((1, 2), BETWEEN), TypeError, "Lookalikes"),
    ],
)
def test_a_forged_witness_is_refused(answer, error, message):
    with pytest.raises(error, match=f"Advised.adversary.*{message}"):
        ja.indistinguishable(Advised(answer), fixed([0.5]))


def test_faults_name_their_place():
    with pytest.raises(ja.MeasurementError, match=r"query 1 of 1 is x = 2\.0"):
        ja.indistinguishable(gallery.thresholds(16), fixed([2.0]))
    with pytest.raises(ja.MeasurementError, match="on task 0, the value at x = 1 is nan"):
        ja.indistinguishable(table_family(np.array([[0, np.nan], [0, 1]])), fixed([0]))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="family"):
        ja.indistinguishable(silent, fixed([]))
    with pytest.raises(TypeError, match="learner"):
        ja.indistinguishable(gallery.ramps(), [0.5])
    with pytest.raises(ValueError, match="seed"):
        ja.indistinguishable(gallery.ramps(), fixed([]), seed=-1)


@pytest.mark.parametrize(
    ("fn", "tasks", "domain", "half_gap"),
    [
        (lambda t, x: jnp.exp(t) * x, ja.Box(0, 705), ja.Box(0, 1), np.exp(705) / 2),
        (lambda t, x: t * jnp.expm1(x), ja.Box(-1, 1), ja.Box(0, 705), np.exp(705)),
    ],
)
def test_a_slope_that_overflows_is_no_fault(fn, tasks, domain, half_gap):
    result = ja.indistinguishable(ja.Family(fn, tasks, domain), ja.InContext([0.0], lambda c, x: 0))
    assert result.lower == pytest.approx(half_gap, rel=1e-9)
