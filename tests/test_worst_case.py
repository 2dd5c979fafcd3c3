import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from known_maxima import LANDSCAPES, SILENT, UNIT, cube, rastrigin

import jaxadapt as ja
from jaxadapt.runtime import clock


@pytest.mark.parametrize("seed", [2027, 90210])
@pytest.mark.parametrize("landscape", LANDSCAPES)
def test_defaults_reach_the_known_maximum(landscape, seed):
    family, maximum = landscape(np.random.default_rng(seed))
    result = ja.worst_case(family, SILENT, seed=seed)
    assert 0.999 * maximum <= result.lower <= maximum * (1 + 1e-12)
    assert result.upper == np.inf


def test_a_seed_fixes_the_result_and_a_new_one_does_not_recompile(compilations):
    family, _ = rastrigin(np.random.default_rng(2027))
    first = ja.worst_case(family, SILENT, seed=1).witness
    compilations.clear()
    again, other = (ja.worst_case(family, SILENT, seed=seed).witness for seed in (1, 2))
    chex.assert_trees_all_equal(vars(first), vars(again))
    assert (first.task != other.task).any()
    assert not compilations


def test_the_search_goes_through_the_rollout():
    """Three queries bisect to a width of 1/8, and the fourth answer measures what is left."""
    family = ja.Family(lambda t, x: x - t, UNIT, UNIT)

    def query(context, n):
        return context.x[n - 1] - jnp.sign(context.y[n - 1]) * 0.5 ** (n + 1)

    agent = ja.Agent(0.5, query, lambda c, x: x - c.x[-1], 4)
    assert ja.worst_case(family, agent).lower == pytest.approx(1 / 16, 1e-6)


def test_a_nan_gradient_does_not_stop_the_search():
    family = ja.Family(lambda t, x: 2 - jnp.linalg.norm(t) - jnp.sqrt(abs(x - 0.3)), cube(3), UNIT)
    assert ja.worst_case(family, SILENT).lower == pytest.approx(2, 1e-3)


def test_a_function_without_a_gradient_is_searched_without_one():
    def halvings(t, x):
        step = jax.lax.while_loop(lambda v: v > 0.1, lambda v: v / 2, t + x)
        return step * (2 - abs(x - 0.3))

    assert ja.worst_case(ja.Family(halvings, UNIT, UNIT), SILENT).lower == pytest.approx(0.2, 1e-4)


def test_finite_spaces_are_tried_whole():
    table = np.random.default_rng(0).normal(size=(50, 40))
    family = ja.Family(lambda t, x: jnp.asarray(table)[t, x], ja.Integers(50), ja.Integers(40))
    result = ja.worst_case(family, SILENT)
    assert result.exhaustive
    assert result.lower == abs(table).max() == abs(table[result.witness.task, result.witness.x])


def test_a_pole_between_grid_points_is_reported():
    family = ja.Family(
        lambda t, x: jnp.log(jnp.maximum(abs(x - t[0] * t[1]) + abs(t[0] - 0.3) - 1e-7, 0)),
        cube(2),
        UNIT,
    )
    with pytest.raises(ja.MeasurementError, match="inf on task"):
        ja.worst_case(family, SILENT)


def test_float32_searches_and_float64_confirms():
    family = ja.Family(lambda t, x: 1 - (t - 0.3) ** 2 - (x - 0.6) ** 2, UNIT, UNIT)
    result = ja.worst_case(family, SILENT, dtype="float32")
    assert result.lower == family(result.witness.task, result.witness.x) == pytest.approx(1, 1e-6)


def test_many_tasks_get_a_fine_grid():
    """Only the two zigzag paths reach the full depth, each on a plateau of width 2^-13."""
    assert ja.worst_case(ja.paper.CubicalPath(1, 12), SILENT).lower == 12


def test_the_best_corner_of_a_convex_error_in_many_dimensions():
    """The blocks do not interact, so trying each one's corners gives the maximum."""
    blocks = np.random.default_rng(5).normal(size=(4, 8, 8))
    corners = np.indices([2] * 8).reshape(8, -1) * 2.0 - 1
    family = ja.Family(lambda t, x: (jnp.matvec(blocks, t) ** 2).sum(), cube((4, 8), -1), UNIT)
    truth = ((blocks @ corners) ** 2).sum(axis=1).max(axis=1).sum()
    assert ja.worst_case(family, SILENT).lower == pytest.approx(truth, rel=1e-12)


def test_a_costly_learner_in_many_dimensions_gets_no_grid():
    weights = np.random.default_rng(0).normal(size=(512, 512)) / 512
    learner = ja.InContext([], lambda c, x: 0 * (weights @ jnp.resize(x, 512)).sum())
    result = ja.worst_case(ja.Family(jnp.dot, cube(4, -1), cube(4, -1)), learner)
    assert (result.lower, result.lower_bound.evidence.count("grid")) == (4, 0)


@pytest.mark.parametrize("dim", [1, 6])
def test_top_gives_the_peaks_in_order_and_no_more_than_there_are(dim):
    centres = np.random.default_rng(dim).permuted(np.tile([0.1, 0.4, 0.6, 0.9], (dim, 1)), axis=1).T
    heights = np.array([1.0, 0.8, 0.7, 0.3])

    def hills(_, x):
        return (heights * jnp.exp(-100 / dim * ((x - centres) ** 2).sum(axis=1))).max()

    result = ja.worst_case(ja.Family(hills, (), cube(dim)), SILENT, top=6)
    assert result.witnesses[0] is result.witness
    assert [witness.error for witness in result.witnesses] == pytest.approx(heights, abs=1e-5)
    chex.assert_trees_all_close(np.array([w.x for w in result.witnesses]), centres, atol=1e-2)


def test_top_on_a_finite_problem_gives_the_worst_pairs_of_the_worst_tasks():
    table = np.random.default_rng(0).normal(size=(50, 40))
    family = ja.Family(lambda t, x: jnp.asarray(table)[t, x], ja.Integers(50), ja.Integers(40))
    errors = [witness.error for witness in ja.worst_case(family, SILENT, top=40).witnesses]
    assert errors == sorted(abs(table).max(axis=1), reverse=True)[:40]


def test_an_exact_learner_has_one_witness():
    assert (
        len(ja.worst_case(ja.Family(lambda t, x: 0 * x, UNIT, UNIT), SILENT, top=3).witnesses) == 1
    )


@pytest.mark.parametrize("ticks", [0.5, 5, 20, 60])
def test_the_clock_only_stops_the_search(monkeypatch, ticks):
    family, maximum = rastrigin(np.random.default_rng(2027))
    monkeypatch.setattr(clock, "monotonic", itertools.count().__next__)
    short = ja.worst_case(family, SILENT, seconds=ticks, top=2)
    assert short.cut_short
    assert "cut short" in str(short)
    assert 0 < short.lower == family(short.witness.task, short.witness.x) <= maximum


def test_a_run_that_finishes_does_not_depend_on_the_clock(monkeypatch):
    family, _ = rastrigin(np.random.default_rng(2027))
    unlimited = ja.worst_case(family, SILENT)
    monkeypatch.setattr(clock, "monotonic", itertools.count().__next__)
    slow = ja.worst_case(family, SILENT, seconds=10**6)
    assert not slow.cut_short
    chex.assert_trees_all_equal(vars(slow.witness), vars(unlimited.witness))


def test_a_finite_sweep_that_is_cut_short_is_not_exhaustive(monkeypatch):
    monkeypatch.setattr(clock, "monotonic", itertools.count().__next__)
    family = ja.Family(lambda t, x: t + x, ja.Integers(2**14), ja.Integers(2**9))
    result = ja.worst_case(family, SILENT, seconds=0.5)
    assert (result.cut_short, result.exhaustive) == (True, False)


@pytest.mark.parametrize(("name", "value"), [("top", 0), ("top", 2.5), ("seconds", 0)])
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ja.worst_case(ja.gallery.ramps(), SILENT, **{name: value})


def test_when_every_pair_is_tried_top_gives_each_wrong_task_once():
    family = ja.Family(lambda t, x: t * (1 + x / 2**20), ja.Integers(4), ja.Integers(2**20))
    witnesses = ja.worst_case(family, SILENT, top=5).witnesses
    assert [(witness.task, witness.x) for witness in witnesses] == [
        (t, 2**20 - 1) for t in (3, 2, 1)
    ]
