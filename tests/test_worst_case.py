import jax
import jax.numpy as jnp
import numpy as np
import pytest
from known_maxima import LANDSCAPES, SILENT, UNIT, cube, rastrigin

import jaxadapt as ja


@pytest.mark.parametrize("landscape", LANDSCAPES)
def test_defaults_reach_the_known_maximum(landscape):
    family, maximum = landscape(np.random.default_rng(2027))
    result = ja.worst_case(family, SILENT)
    assert 0.999 * maximum <= result.lower <= maximum * (1 + 1e-12)
    assert result.upper == np.inf


def test_a_seed_fixes_the_result_and_a_new_one_does_not_recompile(compilations):
    family, _ = rastrigin(np.random.default_rng(2027))
    first = ja.worst_case(family, SILENT, seed=1).witness
    compilations.clear()
    again, other = (ja.worst_case(family, SILENT, seed=seed).witness for seed in (1, 2))
    assert (first.task == again.task).all()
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
