"""Each family of the gallery is what its docstring says."""

import ast
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import gallery
from jaxadapt.core.spaces import Region

LINE = np.linspace(0, 1, 181)


def values(family, tasks, inputs=LINE):
    with jax.enable_x64(True):
        table = jax.jit(jax.vmap(jax.vmap(family, (None, 0)), (0, None)))(tasks, inputs)
        return np.asarray(table)


def uniform(low, *shape):
    return np.random.default_rng(0).uniform(low, 1, shape)


@pytest.mark.parametrize("name", gallery.__all__)
def test_a_family_gives_one_scalar_with_and_without_jit_and_is_traced_once(name):
    family, rng = getattr(gallery, name)(), np.random.default_rng(0)
    region = Region.of((family.tasks, family.domain))
    jitted = jax.jit(chex.assert_max_traces(lambda *point: family(*point), n=1))
    chex.clear_trace_counter()
    for unit in rng.random((3, region.dim)):
        point = region.point(region.from_unit(unit))
        with jax.enable_x64(True):
            value = jitted(*point)
        chex.assert_shape(value, ())
        chex.assert_trees_all_close(np.asarray(value), family(*point), rtol=0, atol=1e-14)


def test_thresholds_step_in_the_middle_of_their_cells():
    table = values(gallery.thresholds(4), np.arange(4), np.arange(5) / 4)
    assert (table == np.triu(np.ones((4, 5)), 1)).all()
    assert values(gallery.thresholds(), np.array([0.3]), np.array([0.29, 0.3])).tolist() == [[0, 1]]


def test_a_ramp_rises_at_its_slope():
    assert values(gallery.ramps(4), np.array([0.5]), np.arange(3, 7) / 8).tolist() == [
        [0, 0.5, 1, 1]
    ]


def test_spikes_are_disjoint_and_of_height_one():
    table = values(gallery.spikes(8), np.arange(8))
    assert (table.max(axis=1) == 1).all()
    assert ((table > 0).sum(axis=0) <= 1).all()


def test_lipschitz_functions_start_at_zero_with_the_given_slopes():
    slopes = uniform(-1, 20, 45)
    table = values(gallery.lipschitz(), slopes)
    assert not table[:, 0].any()
    assert np.diff(table) * 180 == pytest.approx(slopes.repeat(4, axis=1))


def test_monotone_functions_rise_from_zero_to_one_in_any_order_of_breakpoints():
    places = uniform(0, 20, 4)
    table = values(gallery.monotone(), np.vstack([places, places[:, ::-1]]))
    assert (np.diff(table) >= 0).all()
    assert table[:, [0, -1]] == pytest.approx(np.tile([0, 1], (40, 1)))
    assert (table[:20] == table[20:]).all()


def test_a_sinusoid():
    task = {"amplitude": 0.5, "frequency": np.pi, "phase": np.pi / 4}
    assert gallery.sinusoids()(task, 0.25) == 0.5


def test_linear_tasks_are_confined_to_the_ball():
    points = np.array([[0.3, 0.4], [1, 1], [0.6, -0.8]])
    shrunk = points / np.array([[1], [2**0.5], [1]])
    assert values(gallery.linear(2), points, points) == pytest.approx(shrunk @ shrunk.T)


def test_sparse_linear_tasks_read_only_their_axes():
    task = {"axes": [3, 0], "weights": [0.5, -1]}
    assert gallery.sparse_linear(4, 2)(task, [0.25, 1, 1, 1]) == 0.25


@pytest.mark.parametrize("name", sorted(set(gallery.__all__) - {"sinusoids"}))
@pytest.mark.parametrize("argument", [0, -1, "4", float("nan"), float("inf")])
def test_a_bad_size_is_refused(name, argument):
    with pytest.raises((TypeError, ValueError), match=r"(count|slope|pieces|steps|dim) must"):
        getattr(gallery, name)(argument)


def test_it_uses_public_names_only():
    tree = ast.parse(Path(gallery.__file__).read_text())
    ours = [n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "jaxadapt" in n.module]
    assert [node.module for node in ours] == ["jaxadapt"]
    assert {alias.name for alias in ours[0].names} <= set(ja.__all__)
