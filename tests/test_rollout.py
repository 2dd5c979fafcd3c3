import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import nets

UNIT = ja.Box(0, 1)
STEPS = ja.Family(lambda t, x: (x >= t) * 1.0, UNIT, UNIT)
LINES = ja.Family(
    lambda t, x: t["a"] @ x + t["b"], {"a": ja.Box(0, [1, 1]), "b": UNIT}, ja.Box(0, [1, 1])
)


def zero(context, x):
    return 0.0


def bisection(budget):
    def query(context, n):
        return context.x[n - 1] + (0.5 - context.y[n - 1]) * 0.5**n

    return ja.Agent(0.5, query, zero, budget)


def test_bisection_reaches_float64_depth():
    context = ja.rollout(STEPS, bisection(45), 1 / 3)
    assert isinstance(context.x, np.ndarray)
    assert context.x[:3].tolist() == [0.5, 0.25, 0.375]
    assert abs(context.x[-1] - 1 / 3) < 2**-44


def test_an_agent_is_one_scan_whatever_its_budget():
    def names(budget):
        jaxpr = jax.make_jaxpr(lambda t: ja.rollout(STEPS, bisection(budget), t))(0.3)
        return [eqn.primitive.name for eqn in jaxpr.eqns]

    assert names(5) == names(500)
    assert names(5).count("scan") == 1


def test_a_query_map_sees_filled_rows_and_then_zeros():
    agent = ja.Agent(0.5, lambda c, n: (jnp.sum(c.x > 0) + jnp.sum(c.y) + n) / 100, zero, 4)
    assert ja.rollout(STEPS, agent, 0.0).x.tolist() == [0.5, 0.03, 0.06, 0.09]


def test_it_works_under_jit_vmap_and_grad():
    lines = ja.Family(lambda a, x: a * x, UNIT, UNIT)
    agent = ja.Agent(1.0, [nets.affine([[0, 1]])], zero, 2)
    slopes = jax.jit(jax.vmap(jax.grad(lambda a: ja.rollout(lines, agent, a).y[1])))
    np.testing.assert_allclose(slopes(jnp.array([0.25, 0.5])), [0.5, 1.0])


def test_new_weights_of_a_learner_need_no_new_trace():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def second_query(agent):
        return ja.rollout(STEPS, agent, 0.0).x[1]

    for point in (0.25, 0.75):
        assert second_query(ja.Agent(0.5, [nets.affine([[0, point]])], zero, 2)) == point


@pytest.mark.parametrize("predict", [zero, nets.affine(np.arange(11.0)[None])])
def test_an_in_context_learner_embeds_as_an_agent(predict):
    learner = ja.InContext([[0.1, 0.2], [0, 0.4], [0.5, 0.6]], predict)
    agent, task = learner.as_agent(), {"a": [0.3, 0.7], "b": 0.1}
    fixed, adaptive = ja.rollout(LINES, learner, task), ja.rollout(LINES, agent, task)
    np.testing.assert_array_equal(fixed.x, adaptive.x)
    np.testing.assert_allclose(fixed.y, adaptive.y, 1e-15)
    assert (agent.budget, agent.size) == (learner.budget, learner.size)


def test_a_network_reads_the_context_flattened():
    learner = ja.InContext([[1, 2], [4, 5]], nets.affine([10.0 ** np.arange(8)[::-1]]))
    assert learner(ja.Context(learner.points, np.array([3, 6])), [7, 8]) == 12345678


def test_size_is_the_largest_network_and_none_with_a_function():
    small, large = nets.affine([[0, 1]]), nets.affine([[1, 1, 1, 0, 0]], [1])
    assert ja.Agent(0.5, [small], large, 2).size == 4
    assert ja.Agent(0.5, [small], zero, 2).size is None
    assert ja.Agent(0.5, lambda c, n: 0.5, large, 2).size is None


def test_no_queries_at_all():
    context = ja.rollout(LINES, ja.InContext([], zero), {"a": [0, 0], "b": 0})
    chex.assert_shape(list(context), [(0, 2), (0,)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ja.Box(1, 0), "lower must not exceed upper"),
        (lambda: ja.Box([0, 0], [1, 1, 1]), "one shape"),
        (lambda: ja.Box(0, np.inf), "upper must be finite"),
        (lambda: ja.Integers(0), "count"),
        (lambda: ja.Integers(2.5), "count must be a whole number"),
        (lambda: ja.Family(zero, [0, 1], UNIT), "tasks must be"),
        (lambda: ja.Family(zero, UNIT, (0, 1)), "domain must be"),
        (lambda: ja.Agent(0.5, [], zero, 3), "budget - 1 = 2"),
        (lambda: ja.Agent(0.5, [nets.affine([[1]])], zero, 2), r"query\[0\] must have 2 inputs"),
        (lambda: ja.InContext([0.5], nets.affine([[1]])), "predict must have 3 inputs"),
        (lambda: ja.rollout(LINES, ja.InContext([0.5], zero), {"a": [0, 0], "b": 0}), "shape"),
        (lambda: LINES({"a": [0, 0]}, [0, 0]), "task must be shaped"),
        (lambda: LINES({"a": [0], "b": 0}, [0, 0]), r"task\['a'\] must have shape \(2,\)"),
        (lambda: ja.Family(zero, ja.Integers(3), UNIT)(3, 0.5), "integers from 0 to 2"),
        (lambda: ja.Family(lambda t, x: jnp.ones(2), (), UNIT)((), 0.5), "real scalar"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("x64", [False, True])
def test_random_draws_are_the_ones_that_the_user_gets(x64):
    def fn(seed, x):
        return jax.random.normal(jax.random.key(seed)) * x

    with jax.enable_x64(x64):
        assert ja.Family(fn, ja.Integers(4), UNIT)(1, 1.0) == pytest.approx(float(fn(1, 1.0)), 1e-5)


def test_a_loop_may_carry_an_int32():
    def binary(bits, x):
        return x * jax.lax.scan(lambda n, bit: (2 * n + bit, None), jnp.int32(0), bits)[0]

    assert ja.Family(binary, ja.Integers(2, 3), UNIT)([1, 0, 1], 0.1) == 0.5
