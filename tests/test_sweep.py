"""The sweep, and each way in which JAX could make it silently wrong."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from known_maxima import SILENT, UNIT, cube

import jaxadapt as ja
from jaxadapt import nets, paper
from jaxadapt.runtime.lapack import unbatched
from jaxadapt.solvers import grid

WAVES = ja.Family(lambda t, x: jnp.sin(9 * t[0] * x + t[1]), cube(2), UNIT)
CHORD = ja.InContext([0.0, 1.0], lambda c, x: c.y[0] + (c.y[1] - c.y[0]) * x)


def waves_errors(tasks, inputs):
    a, b = tasks[:, :1], tasks[:, 1:]
    return abs(np.sin(b) + (np.sin(9 * a + b) - np.sin(b)) * inputs - np.sin(9 * a * inputs + b))


@pytest.mark.parametrize(("tasks", "inputs"), [(1, 1), (3, 5000), (1031, 77)])
def test_it_matches_numpy_on_grids_that_do_not_fill_their_tiles(tasks, inputs):
    rng = np.random.default_rng(tasks)
    tasks, inputs = rng.random((tasks, 2)), rng.random(inputs)
    result, expected = (
        ja.sweep(WAVES, CHORD, tasks, inputs, per_task=True),
        waves_errors(tasks, inputs),
    )
    np.testing.assert_allclose(result.task_errors, expected.max(axis=1), atol=1e-14)
    row, column = np.unravel_index(expected.argmax(), expected.shape)
    assert (result.witness.task == tasks[row]).all()
    assert result.witness.x == inputs[column]
    assert (result.tasks == tasks).all()
    assert result.upper == np.inf


def test_a_replay_by_hand_gives_the_reported_error():
    result = ja.sweep(WAVES, CHORD, 1031, 77)
    task, x = result.witness.task, result.witness.x
    assert abs(CHORD(ja.rollout(WAVES, CHORD, task), x) - WAVES(task, x)) == result.lower
    assert type(result.lower) is float
    assert result.lower_bound.strength == "numerical"


def test_ties_and_tiles_do_not_change_the_answer(monkeypatch):
    plateau = ja.Family(lambda t, x: jnp.minimum(t + x, 1.5) * (t < 1), UNIT, UNIT)
    before = ja.sweep(plateau, SILENT, 300, 700).witness
    monkeypatch.setattr(grid, "_CPU_TILE", 256)
    monkeypatch.setattr(grid, "_TILES_IN_A_CALL", 16)
    after = ja.sweep(plateau, SILENT, 300, 700).witness
    assert (before.task, before.x) == (after.task, after.x)


def test_one_nan_among_many_is_not_dropped():
    inputs = np.linspace(0, 1, 8192)
    family = ja.Family(
        lambda t, x: jnp.where((x == inputs[5000]) & (t == 9), jnp.nan, 0), ja.Integers(16), UNIT
    )
    with pytest.raises(ja.MeasurementError, match=r"nan on task 9 at x = 0\.610"):
        ja.sweep(family, SILENT, inputs=inputs)


def test_a_nan_is_not_lost_in_a_fused_relu_sum():
    poisoned = np.zeros(8192)
    poisoned[77] = np.nan
    family = ja.Family(lambda t, x: jax.nn.relu(x * poisoned + t).sum(), UNIT, UNIT)
    with pytest.raises(ja.MeasurementError, match="nan"):
        ja.sweep(family, SILENT, 2, 2)


def test_a_nan_answer_that_the_predictor_ignores_is_reported():
    family = ja.Family(lambda t, x: jnp.sin(x - 0.5) / (x - 0.5), (), UNIT)
    with pytest.raises(ja.MeasurementError, match=r"query 2 of 2 is x = 0\.5, where .* nan"):
        ja.sweep(family, ja.InContext([0.1, 0.5], lambda c, x: 0.0), inputs=16)


def test_a_matrix_vector_product_feeding_a_reduction():
    rng = np.random.default_rng(0)
    weights, tasks = rng.normal(size=(3, 3)), rng.random((32769, 3))
    family = ja.Family(lambda t, x: jnp.max(abs(weights @ t)), cube(3), UNIT)
    found = ja.sweep(family, SILENT, tasks, 1, per_task=True).task_errors
    np.testing.assert_allclose(found, abs(tasks @ weights.T).max(axis=1), 1e-13)


def test_a_query_outside_the_domain_is_reported_unless_by_rounding():
    def run(excess):
        agent = ja.Agent(0.5, [nets.affine([[0, 1]], [excess])], lambda c, x: 0.0, 2)
        return ja.sweep(ja.Family(lambda t, x: t, UNIT, UNIT), agent, 16, 16)

    assert run(2e-16).lower == 1
    with pytest.raises(ja.MeasurementError, match=r"task 1\.0, query 2 of 2 .* outside the domain"):
        run(1e-9)


def test_integers_past_32_bits_do_not_wrap():
    family = ja.Family(lambda t, x: t * x, ja.Integers(2**40), ja.Integers(3))
    assert ja.sweep(family, SILENT, 16, 16).lower == 2 * (2**40 - 1)
    with pytest.raises(ja.PrecisionError, match="cannot count"):
        ja.sweep(family, SILENT, 16, 16, dtype="float32")


def test_float64_holds_in_other_threads():
    tiny = ja.Family(lambda t, x: (1 + 1e-12 * x) - t, ja.Box(1, 1), UNIT)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(ja.sweep, tiny, SILENT, 1, 16).result().lower == pytest.approx(
            1e-12, 1e-3, 0
        )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_changed_weight_is_never_stale_and_does_not_recompile(wrap, compilations):
    weights = np.array([1.0, 2.0])
    inner = wrap(
        lambda x: jax.lax.fori_loop(0, 2, lambda i, y: y + weights @ jnp.array([x, x]), 0.0)
    )
    family = ja.Family(lambda _, x: inner(x), (), UNIT)
    assert ja.sweep(family, SILENT, inputs=16).lower == 6
    weights[0] = 5
    compilations.clear()
    assert ja.sweep(family, SILENT, inputs=16, seed=1).lower == 14
    assert not compilations


def test_a_network_changed_in_place_is_never_stale(compilations):
    net, flat = nets.affine([[2.0]], [1.0]), ja.Family(lambda _, x: 0.0, (), UNIT)
    assert ja.sweep(flat, ja.InContext([], net), inputs=16).lower == 3
    net.layers[0][0][:] = 4
    compilations.clear()
    assert ja.sweep(flat, ja.InContext([], net), inputs=16).lower == 5
    assert not compilations


def test_float32_is_confirmed_in_float64():
    result = ja.sweep(WAVES, CHORD, 64, 64, dtype="float32")
    task, x = result.witness.task, result.witness.x
    assert result.lower == pytest.approx(waves_errors(task[None], x).item(), abs=1e-14)
    assert result.lower == pytest.approx(ja.sweep(WAVES, CHORD, 64, 64).lower, abs=1e-5)


def folded(u):
    return jax.lax.fori_loop(0, 40, lambda _, t: 2 * jnp.minimum(t, 1 - t), u[0])


@pytest.mark.parametrize("hard", [paper.Tent(24), folded])
def test_float32_refuses_a_family_that_it_cannot_represent(hard):
    with pytest.raises(ja.PrecisionError, match="float32"):
        ja.sweep(paper.PointedValue(3, hard), SILENT, 4, 4, dtype=np.float32)


def test_several_lapack_calls_do_not_deadlock():
    script = """
import jax.numpy as jnp, numpy as np, jaxadapt as ja
def solved(t):
    return sum(jnp.linalg.solve(k * np.eye(20) + t, np.ones(20))[0] for k in (1, 2, 4))
family = ja.Family(lambda t, x: solved(t), ja.Box(0, 1), ja.Box(0, 1))
learner = ja.InContext([0.1, 0.5], lambda c, x: solved(c.y[0]) - solved(c.y[1]))
print(ja.sweep(family, learner, 2**13, 32).lower)
"""
    output = subprocess.check_output([sys.executable, "-c", script], timeout=200)
    assert float(output) == pytest.approx(1.75)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_a_function_that_is_not_batched_keeps_its_derivatives(differentiate):
    function = unbatched(lambda t, n: [jnp.linalg.solve(jnp.diag(t), jnp.ones(2)) * n, n])
    slopes = jax.jit(jax.vmap(differentiate(lambda t: function(t, 3)[0])))(jnp.array([[1.0, 2.0]]))
    np.testing.assert_allclose(slopes[0], [[-3, 0], [0, -0.75]], 1e-6)


def test_a_billion_pairs_take_under_a_gibibyte():
    pytest.importorskip("resource")
    script = """
import resource, sys, jaxadapt as ja
family = ja.Family(lambda t, x: t * x, ja.Box(0, 1), ja.Box(0, 1))
assert ja.sweep(family, ja.InContext([], lambda c, x: 0.0), 2**15, 2**15).lower == 1
if sys.platform == "linux":  # there, ru_maxrss is inherited from the parent
    print(next(int(l.split()[1]) * 1024 for l in open("/proc/self/status") if "VmHWM" in l))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2**30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": 0}, "tasks must be from 1"),
        ({"tasks": 2**60}, "1,152,921,504,606,846,976"),
        ({"tasks": 2**30, "inputs": 2**30}, "pairs; the limit"),
        ({"inputs": 0.5}, "inputs must be a whole number"),
        ({"inputs": [0.5, 1.5]}, r"inputs\[1\] = \[1\.5\] is outside"),
        ({"tasks": np.zeros((4, 3))}, "expected shapes"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ja.sweep(WAVES, CHORD, **options)


def test_a_float32_copy_of_an_end_is_inside_the_box():
    circle = ja.Family(lambda t, x: t * jnp.cos(x), UNIT, ja.Box(0, 2 * np.pi))
    points = jnp.linspace(0, 2 * np.pi, 5)
    assert float(points[-1]) > 2 * np.pi
    assert ja.sweep(circle, ja.InContext(points, lambda c, x: 0.0), 2, points).lower == 1
