"""The guarantees that hold whatever training finds: sizes, the domain, and a faithful export."""

from fractions import Fraction
from itertools import product

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.regimes.training.model import Architecture, most_salient
from jaxadapt.regimes.training.optimiser import SOAP, refreshed
from jaxadapt.regimes.training.population import (
    Examples,
    Population,
    _descend,
    population_errors,
    resampled,
)
from jaxadapt.regimes.training.scaling import ScaledFamily, Stencil
from jaxadapt.runtime.compiling import compiled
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
    architecture = Architecture.within(queries, weights, 4, **kind)
    with Precision.host().active():
        return Population(WAVES, waves, architecture, weights, 1, np.random.default_rng(weights))


def exported(run):
    return run.candidate(run.state.parameters, 0, 0).learner


@pytest.mark.parametrize(("adaptive", "transformer"), list(product([False, True], repeat=2)))
def test_every_network_fits_every_budget(waves, adaptive, transformer):
    least = 21 if adaptive else 16 if transformer else 1
    for queries, weights in product([2, 9], [*range(least, 70), 100, 177, 300, 1000]):
        run = population(waves, queries, weights, adaptive=adaptive, transformer=transformer)
        learner = run.candidate(run.pruned(1)[0], 0, 0).learner
        assert 0.6 * weights <= learner.size <= weights


@pytest.mark.parametrize(("adaptive", "transformer"), [(False, False), (True, False), (True, True)])
def test_the_exported_learner_is_the_one_that_was_trained(waves, adaptive, transformer):
    run = population(waves, 3, 400, adaptive=adaptive, transformer=transformer)
    for matrix in run.state.parameters.maps[-1:]:
        matrix[..., :-1] *= 40  # so that the queries move, and some are clamped
    rng = np.random.default_rng(1)
    tasks = waves.tasks.from_unit(rng.random((6, 2)))
    inputs = waves.domain.from_unit(rng.random((6, 2, 4)))
    with Precision.host().active():
        errors = population_errors(
            run.architecture, waves, run.state.parameters, (tasks[None], inputs[None])
        )
    chex.assert_shape(errors, (1, 6, 2))

    learner = exported(run)
    for row, points, trained in zip(tasks, inputs, np.asarray(errors)[0], strict=True):
        task = waves.tasks.point(row)
        context = ja.rollout(WAVES, learner, task)
        found = [abs(learner(context, x) - WAVES(task, x)) for x in points.reshape(2, 2, 2)]
        assert found / waves.y.radius == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize("push", [-9, 9])
def test_no_context_takes_a_query_out_of_the_domain(waves, push):
    run = population(waves, 3, 100, adaptive=True, transformer=False)
    run.state.parameters.maps[-1][..., -1] = push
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
            return scaled.ask(
                np.zeros((1, 0)), point[None, None], Stencil(half_width, np.arange(1))
            )[0, 1]

        # In scaled units the query is at 0, and the step from -1 to 1 is at 0.2.
        assert answer(np.float32(0), np.float32(0.25)) == (-1, 2)
        assert answer(np.float32(0), np.float32(0.05)) == (-1, 0)


def test_pruning_keeps_biases_and_the_most_salient_weights():
    masks = [np.array([[True, False, True], [True, True, True]]), np.ones((1, 3), bool)]
    saliences = [np.array([[1.0, 9, 0], [5, 2, 0]]), np.array([[3.0, 4, 0]])]
    first, last = most_salient(masks, saliences, 5)
    assert first.tolist() == [[False, False, True], [True, False, True]]
    assert last.tolist() == [[False, True, True]]


def test_the_adversary_keeps_its_witness_and_climbs():
    def errors(examples):
        return -np.hypot(examples.tasks - 0.31, examples.inputs[..., 0] - 0.77)

    rng = np.random.default_rng(3)
    examples = Examples.random(rng, 1, 1, 1)
    peaks = [errors(examples := examples.mined(rng, errors(examples))).max() for _ in range(12)]
    assert peaks == sorted(peaks)
    assert peaks[-1] > -3e-4


@pytest.mark.parametrize("focus", [0, 0.3, 1])
def test_each_example_is_drawn_within_one_of_its_share(focus):
    rng = np.random.default_rng(4)
    errors = rng.exponential(size=(3, 50))
    for row, drawn in zip(errors, resampled(rng, errors, focus, 400), strict=True):
        shares = focus * row**2 / (row @ row) + (1 - focus) / 50
        assert abs(np.bincount(drawn, minlength=50) - 400 * shares).max() < 1


def test_soap_is_adam_in_rotated_coordinates():
    """So once its bases are known, rotating a problem rotates its steps, unlike Adam's."""
    rng = np.random.default_rng(5)
    left, right = (np.linalg.qr(rng.normal(size=(n, n))).Q.astype(np.float32) for n in (3, 4))
    gradients = rng.normal(size=(6, 3, 4)).astype(np.float32)

    def last_direction(gradients):
        state = SOAP.init(gradients[0])
        for gradient in gradients[:-1]:
            _, state = SOAP.update(gradient, state)
        fresh = SOAP.init(gradients[0]).adam  # the moments so far are those of the first bases
        return SOAP.update(gradients[-1], refreshed(state._replace(adam=fresh)))[0]

    turned = last_direction(left @ gradients @ right)
    chex.assert_trees_all_close(turned, left @ last_direction(gradients) @ right, atol=1e-3)


def test_the_whole_schedule_shares_one_trace(waves, monkeypatch):
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(_descend.function, n=1)
    monkeypatch.setattr("jaxadapt.regimes.training.population._descend", compiled(counted))
    run = population(waves, 2, 30, adaptive=False, transformer=False)
    assert exported(run).size > 30
    with Precision.host().active():
        for index in range(4):
            run.advance(index, rounds=4)
    assert exported(run).size <= 30
