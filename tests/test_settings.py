"""The user's JAX settings break no call, and reach every thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxadapt.runtime.progress import side_by_side
from known_maxima import SILENT, UNIT

import jaxadapt as ja
from jaxadapt import gallery, paper
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.precision import Precision

FUSSY = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_disable_jit": True,
    "jax_transfer_guard_host_to_device": "disallow",
}
PARABOLAS = ja.Family(lambda a, x: a * x**2, UNIT, UNIT)
CHORD = ja.InContext([1.0], lambda c, x: c.y[0] * x)


@pytest.fixture
def fussy():
    """The global configuration, which other threads see too."""
    before = {name: getattr(jax.config, name) for name in FUSSY}
    for name, value in FUSSY.items():
        jax.config.update(name, value)
    yield
    after = {name: getattr(jax.config, name) for name in FUSSY}
    for name, value in before.items():
        jax.config.update(name, value)
    assert after == FUSSY


def test_measurements_work_under_fussy_settings(fussy):
    assert ja.worst_case(PARABOLAS, CHORD).lower == pytest.approx(0.25)
    assert ja.certify(PARABOLAS, CHORD).upper == pytest.approx(0.25, abs=1e-4)
    assert ja.indistinguishable(gallery.thresholds(8), CHORD).lower == 0.5
    family = paper.PointedValue(3, paper.Tent(3))
    assert 0 < ja.sweep(family, paper.value_agent(family, 0.01), 64, 64).lower <= 0.01
    assert ja.rollout(gallery.thresholds(), CHORD, 0.5).y == [1]


def test_training_works_under_fussy_settings(fussy):
    options = {"queries": 1, "weights": 8, "steps": 1, "seeds": 1}
    assert ja.train(PARABOLAS, **options).size <= 8


def test_a_fault_is_still_reported_with_its_task(fussy):
    with pytest.raises(ja.MeasurementError, match=r"nan on task 0\.0"):
        ja.sweep(ja.Family(lambda t, x: jnp.sqrt(t - 1), UNIT, UNIT), SILENT, 4, 4)


def test_jobs_side_by_side_keep_the_callers_settings():
    def settings():
        return jax.config.jax_default_device, jax.config.jax_enable_x64

    device = jax.devices("cpu")[0]
    with jax.default_device(device), jax.enable_x64(True):
        assert side_by_side([settings] * 3, "jobs") == [(device, True)] * 3
    assert side_by_side([settings], "jobs") == [(None, False)]


def test_calls_in_threads_draw_what_the_caller_would():
    def draw(key, _):
        return jax.random.bits(key, (3,), "uint32")

    key = jax.random.key(0)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        found = list(map_calls(draw, key, [(0,)] * 3, Precision.host()))
        np.testing.assert_array_equal(found, [draw(key, 0)] * 3)


def test_a_learner_runs_under_the_users_own_jit_with_strict_promotion():
    family = ja.paper.CubicalPath(1, 2)
    agent, task = ja.paper.path_agent(family), np.array([0, 1])

    @jax.jit
    def error(task, x):
        return agent(ja.rollout(family, agent, task), x) - family(task, x)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert error(task, np.array([0.375], np.float32)) == 0
