"""The guarantees that hold whatever training finds: sizes, the domain, and a faithful export."""

from fractions import Fraction
from itertools import count, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.regimes.training import population as schedule
from jaxadapt.regimes.training.model import Blueprint, pruned
from jaxadapt.regimes.training.population import Pool, Population, draw, pool_errors
from jaxadapt.regimes.training.scaling import ScaledFamily
from jaxadapt.runtime.precision import Precision

# A matrix of inputs, one of them pinned, with ends whose differences do not round well.
DOMAIN = ja.Box([[0.1, 1e4], [-7.3, 2.0]], [[1.0, 1e4 + 0.3], [-0.2, 2.0]])
WAVES = ja.Family(
    lambda task, x: 500 + task["gain"] * jnp.sin(x.sum() + task["shift"]),
    {"gain": ja.Box(1, 30), "shift": ja.Integers(3)},
    DOMAIN,
)


@pytest.fixture(scope="module")
def waves():
    with Precision.host().active():
        return ScaledFamily.of(WAVES, np.random.default_rng(0))


def population(waves, queries, weights, **kind):
    blueprint = Blueprint.within(queries, weights, 4, **kind)
    with Precision.host().active():
        return Population(WAVES, waves, blueprint, weights, 1, np.random.default_rng(weights))


def exported(run):
    return run.blueprint.export(run.member(0), run.scaled)


@pytest.mark.parametrize(("adaptive", "transformer"), list(product([False, True], repeat=2)))
def test_every_network_fits_every_budget(waves, adaptive, transformer):
    least = 21 if adaptive else 16 if transformer else 1
    for queries, weights in product([2, 9], [*range(least, 70), 100, 177, 300, 1000]):
        run = population(waves, queries, weights, adaptive=adaptive, transformer=transformer)
        run.prune(1.0)
        assert 0.6 * weights <= exported(run).size <= weights


@pytest.mark.parametrize(("adaptive", "transformer"), [(False, False), (True, False), (True, True)])
def test_the_exported_learner_is_the_one_that_was_trained(waves, adaptive, transformer):
    run = population(waves, 3, 400, adaptive=adaptive, transformer=transformer)
    for matrix in run.parameters.maps[-1:]:
        matrix[..., :-1] *= 40  # so that the queries move, and some are clamped
    rng = np.random.default_rng(1)
    tasks = waves.tasks.from_unit(rng.random((6, 2)))
    inputs = waves.domain.from_unit(rng.random((6, 2, 4)))
    with Precision.host().active():
        errors = pool_errors(run.blueprint, waves, run.parameters, tasks[None], inputs[None])

    learner = exported(run)
    for row, points, trained in zip(tasks, inputs, np.asarray(errors)[0], strict=True):
        task = waves.tasks.point(row)
        context = ja.rollout(WAVES, learner, task)
        found = [abs(learner(context, x) - WAVES(task, x)) for x in points.reshape(2, 2, 2)]
        assert found / waves.y.radius == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize("push", [-9, 9])
def test_no_context_takes_a_query_out_of_the_domain(waves, push):
    run = population(waves, 3, 100, adaptive=True, transformer=False)
    run.parameters.maps[-1][..., -1] = push
    agent, lower, upper = exported(run), DOMAIN.lower.ravel(), DOMAIN.upper.ravel()
    pushed = ja.rollout(WAVES, agent, {"gain": 1, "shift": 0}).x[-1].ravel()
    assert pushed == pytest.approx(lower if push < 0 else upper, abs=1e-11)
    for net in agent.query:
        queries = net(1e9 * np.random.default_rng(2).normal(size=(200, net.inputs)))
        assert ((lower <= queries) & (queries <= upper)).all()
        weights, bias = net.to_layers()[-1]
        for low, width, top in zip(lower, weights.diagonal(), bias, strict=True):
            assert Fraction(top) + Fraction(width) >= Fraction(low)


def test_answers_are_exact_and_their_slope_is_a_central_difference():
    step = ja.Family(lambda task, x: x > 0.6, (), ja.Box(0, 1))
    with Precision.host().active():
        scaled = ScaledFamily.of(step, np.random.default_rng(0))

        @jax.jit
        @jax.value_and_grad
        def answer(point, half_width):
            return scaled.ask(np.zeros((1, 0)), point[None, None], (half_width, np.arange(1)))[0, 1]

        # In scaled units the query is at 0, and the step from -1 to 1 is at 0.2.
        assert answer(np.float32(0), np.float32(0.25)) == (-1, 2)
        assert answer(np.float32(0), np.float32(0.05)) == (-1, 0)


def test_pruning_keeps_biases_and_the_most_salient_weights():
    masks = [np.array([[True, False, True], [True, True, True]]), np.ones((1, 3), bool)]
    saliences = [np.array([[1.0, 9, 0], [5, 2, 0]]), np.array([[3.0, 4, 0]])]
    first, last = pruned(masks, saliences, 5)
    assert first.tolist() == [[False, False, True], [True, False, True]]
    assert last.tolist() == [[False, True, True]]


def test_the_adversary_keeps_its_witness_and_climbs():
    def errors(pool):
        return -np.hypot(pool.tasks - 0.31, pool.inputs[..., 0] - 0.77)

    rng = np.random.default_rng(3)
    pool = Pool.random(rng, 1, 1, 1)
    peaks = [errors(pool := pool.successor(rng, errors(pool))).max() for _ in range(12)]
    assert peaks == sorted(peaks)
    assert peaks[-1] > -3e-4


def test_examples_are_drawn_where_the_error_is():
    errors = np.array([[[0.0, 0.0], [3.0, 0.0], [0.0, 1.0], [0.0, 0.0]]])
    tasks, inputs = draw(np.random.default_rng(4), errors, 0.5, tasks=80, inputs=4)
    assert np.bincount(tasks[0]).tolist() == [10, 46, 14, 10]
    assert inputs[0, 1:3].tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]


def test_the_schedule_hurries_only_when_time_is_short(monkeypatch):
    def shares(deadline):
        monkeypatch.setattr(schedule, "monotonic", count().__next__)
        return list(schedule.shares_done(8, deadline))

    assert shares(100) == [index / 8 for index in range(8)]
    assert shares(4) == [0, 0.25, 0.5, 0.75]
