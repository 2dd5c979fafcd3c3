"""The paper's adversaries, checked against exact fractions."""

from fractions import Fraction as F
from functools import partial

import exact
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.paper.address_spike import relay_agent
from jaxadapt.paper.path_learners import descending_agent

VALUE, ADDRESS = paper.PointedValue(5, paper.Tent(45)), paper.AddressSpike(5, paper.Tent(45))
# Points on faces, on centres, on the edges of hats, and anywhere.
awkward = st.integers(0, 64).map(lambda n: n / 64) | st.floats(0, 1) | st.floats(2 / 3, 1)


def fixed(points):
    return ja.InContext(points, lambda context, x: 0.0)


def assert_holds(found, value, points, least):
    first, second = (partial(value, task) for task in found.tasks)
    assert all(first(point) == second(point) for point in points)
    assert abs(first(found.x) - second(found.x)) / 2 >= found.proof.value >= least
    assert found.proof.strength == "proved"


@given(st.lists(st.tuples(awkward, awkward), min_size=1, max_size=47), st.sampled_from([0.1, 0.3]))
def test_fixed_queries_on_the_path(points, eta):
    family = paper.CubicalPath(2, 3, eta)
    least = family.cubes.best_error(len(points), adaptive=False)[0]
    assert least >= 0.5
    assert_holds(family.adversary(fixed(points)), partial(exact.path_value, 2, eta), points, least)


def test_the_threshold_for_fixed_queries_is_sharp():
    family = paper.CubicalPath(2, 3)
    points = next(
        x.learner for x in family.lemmas(48, None) if x.regime == "IC_G" and x.learner
    ).points
    assert family.adversary(fixed(points)).proof.value == 0
    for missing in range(0, 48, 5):
        rest = np.delete(points, missing, axis=0)
        assert_holds(family.adversary(fixed(rest)), partial(exact.path_value, 2, 0.25), rest, 0.5)


def test_a_path_family_too_large_to_enumerate():
    points = np.random.default_rng(0).random((5000, 3))
    pair = ja.indistinguishable(paper.CubicalPath(3, 12), fixed(points))
    assert (pair.lower, pair.lower_bound.strength) == (4.5, "proved")
    first, second = (partial(exact.path_value, 3, 0.25, task) for task in pair.tasks)
    assert all(first(point) == second(point) for point in points[:300])
    assert abs(first(pair.x) - second(pair.x)) == 9


def test_an_agent_with_one_query_too_few():
    family = paper.CubicalPath(2, 3)
    whole = descending_agent(family.cubes, 3, frugal=True)
    short = ja.Agent(whole.first, whole.query[:-1], lambda c, x: 0.0, whole.budget - 1)
    pair = ja.indistinguishable(family, short)
    assert (pair.lower, pair.lower_bound.strength) == (0.5, "proved")
    first, second = (ja.rollout(family, short, task) for task in pair.tasks)
    assert (first.flat() == second.flat()).all()


@given(st.lists(awkward, min_size=1, max_size=5))
def test_fixed_queries_on_the_address_spike(points):
    value = partial(exact.address_spike, 5, ADDRESS.delta, 45)
    assert_holds(ADDRESS.adversary(fixed(points)), value, points, 0.5)


@given(st.lists(awkward | st.sampled_from(list(VALUE.hats.nodes)), min_size=1, max_size=5))
def test_fixed_queries_on_the_pointed_value(points):
    reads_all = all(any(abs(F(p) - F(i, 8)) < VALUE.delta for p in points) for i in range(4))
    value = partial(exact.pointed_value, 5, VALUE.delta, 45)
    assert_holds(VALUE.adversary(fixed(points)), value, points, 0 if reads_all else 0.5)


@pytest.mark.parametrize(
    ("family", "points"),
    [
        (VALUE, [0.125, 0.25, 0.375, 0.7, 0.97]),
        (ADDRESS, 2 / 3 + np.array([0.9, 2.8, 4.7, 6.6, 8.5]) / 32),
        (paper.AddressSpike(5, paper.RandomTable(12)), [0, 0.125, 0.25, 0.375, 2 / 3]),
    ],
)
def test_queries_that_crowd_the_moving_hat(family, points):
    pair = ja.indistinguishable(family, fixed(points))
    assert (pair.lower, pair.lower_bound.strength) == (0.5, "proved")


def test_the_relay_misses_the_repaired_address():
    family = paper.AddressSpike(4, paper.Tent(45))
    assert ja.indistinguishable(family, relay_agent(family.hats, 12)).lower == pytest.approx(0.5)


def test_any_function_may_be_the_address():
    family = paper.AddressSpike(3, lambda u: jnp.sin(u.sum()))
    assert ja.indistinguishable(family, fixed([0, 0.25, 0.8])).lower == pytest.approx(0.5)
