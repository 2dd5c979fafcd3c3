from itertools import product

import exact
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt.core.spaces import Region
from jaxadapt.solvers.sampling import Grid


def points(spaces, count, seed=0):
    grid = Grid.spread(Region.of(spaces), count, seed)
    return grid.rows(0, grid.count)


def test_a_finite_space_is_enumerated_when_it_fits():
    rows = points((ja.Integers(3, 2), ja.Box(0.5, 0.5), ja.Integers(2)), 100)
    assert rows.tolist() == [list(p) for p in product(range(3), range(3), [0.5], range(2))]


@pytest.mark.parametrize("dim", [1, 3, 10])
def test_all_corners_are_on_the_grid(dim):
    rows = points(ja.Box(np.full(dim, -0.1), 0.7), 2 ** (dim + 1))
    assert set(product([-0.1, 0.7], repeat=dim)) <= set(map(tuple, rows))


@given(st.integers(1, 300), st.integers(0, 70), st.integers(0, 9))
def test_points_lie_in_their_space_and_do_not_depend_on_the_stretch(count, dim, seed):
    region = Region.of({"a": ja.Box(-np.ones(dim), 3), "b": ja.Integers(1000), "c": ja.Box(2, 2)})
    grid = Grid.spread(region, count, seed)
    rows = grid.rows(0, count)
    assert (region.nearest(rows) == rows).all()
    assert (grid.rows(count // 2, count) == rows[count // 2 :]).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("folds", [10, 30, 45])
def test_grids_of_dyadic_size_do_not_alias(axis, folds):
    values = [exact.tent(t, folds) for t in points(ja.Box(0, [1, 1]), 1024)[:, axis]]
    assert max(values) > 0.99
    assert 0.4 < np.mean(values) < 0.6


def test_a_line_has_no_gap_of_more_than_two_strata():
    assert np.diff(np.sort(points(ja.Box(0, 1), 1002)[:, 0])).max() <= 2 / 1000


def test_a_huge_finite_space_is_sampled_evenly():
    rows = points(ja.Integers(8, 40), 4096)
    assert len(np.unique(rows[2048:], axis=0)) == 2048
    assert abs(np.bincount(rows[2048:, 39].astype(int)) - 256).max() < 16
