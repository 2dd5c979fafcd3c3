"""The general regimes against brute force, the paper's staircases and classical theory."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import gallery, paper
from jaxadapt.regimes.comparison import Budget
from jaxadapt.regimes.general import continuous, decision_trees, fixed_queries, general_rounds
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime import clock

AMPLE = 600


def solved(family, budgets, candidates=None):
    """What the general solvers alone say at each budget, which spares the certificates."""
    known = KnownBounds(family, seed=0)
    list(general_rounds(known, list(budgets), candidates))
    return [known.comparison(Budget(budget, None)) for budget in budgets]


def lowers(comparison):
    return tuple(regime.lower for regime in comparison.values())


def uppers(comparison):
    return tuple(regime.upper for regime in comparison.values())


def strengths(comparison):
    return {regime.lower_bound.strength for regime in comparison.values() if regime.lower}


def table_family(table):
    tasks, inputs = table.shape
    return ja.Family(lambda t, x: jnp.asarray(table)[t, x], ja.Integers(tasks), ja.Integers(inputs))


def random_table(seed):
    """Mostly zeros, so that queries divide unevenly and greedy choices go wrong."""
    rng = np.random.default_rng(seed)
    return rng.choice([0.0, 1.0], (14, 9), p=[0.7, 0.3]) * rng.integers(1, 20, 9)


def brute_force(table, budget):
    """The best fixed and adaptive errors, straight from the definitions."""

    def radius(tasks):
        return np.ptp(table[list(tasks)], axis=0).max() / 2

    def groups(tasks, queries):
        contexts = {}
        for task in tasks:
            contexts.setdefault(tuple(table[task, list(queries)]), []).append(task)
        return map(tuple, contexts.values())

    @functools.cache
    def adaptive(tasks, left):
        if left == 0 or len(tasks) == 1:
            return radius(tasks)
        return min(max(adaptive(g, left - 1) for g in groups(tasks, [x])) for x in inputs)

    everyone, inputs = tuple(range(len(table))), range(table.shape[1])
    designs = itertools.combinations(inputs, budget)
    fixed = min(max(map(radius, groups(everyone, design))) for design in designs)
    return fixed, adaptive(everyone, budget)


def error_by_rollouts(table, learner):
    """The worst error, from running the learner on every task as a user would."""
    family, (tasks, inputs) = table_family(table), map(jnp.arange, table.shape)

    def predictions(task):
        context = ja.rollout(family, learner, task)
        return jax.vmap(lambda x: learner(context, x))(inputs)

    return abs(jax.jit(jax.vmap(predictions))(tasks) - table).max()


@pytest.mark.parametrize("seed", range(12))
def test_both_brackets_close_on_the_brute_force_optimum(seed):
    table = random_table(seed)
    curve = solved(table_family(table), range(7))
    for budget, found in enumerate(curve):
        assert lowers(found) == uppers(found) == brute_force(table, budget)
        assert strengths(found) <= {"numerical"}
        assert all(regime.learner.budget <= budget for regime in found.values())
        assert not found.measured  # each learner followed its plan
    fixed, adaptive = curve[1 + seed % 4].values()
    assert (type(fixed.learner), type(adaptive.learner)) == (ja.InContext, ja.Agent)
    for regime in fixed, adaptive:
        assert error_by_rollouts(table, regime.learner) == regime.upper


def test_rounds_of_more_effort_close_what_the_first_leaves_open(monkeypatch):
    monkeypatch.setattr(decision_trees, "_NODES", 1)
    monkeypatch.setattr(fixed_queries, "_PROGRAMS", 1)
    table = random_table(3)
    known, best = KnownBounds(table_family(table), seed=0), brute_force(table, 3)
    rounds = general_rounds(known, [3], None)
    next(rounds)
    assert lowers(known.comparison(Budget(3, None))) != best
    list(rounds)
    found = known.comparison(Budget(3, None))
    assert lowers(found) == uppers(found) == best


def test_a_learner_that_strays_from_its_plan_is_measured(monkeypatch):
    monkeypatch.setattr(decision_trees.FlatTree, "__call__", lambda self, *_: self.points[0])
    (found,) = solved(table_family(1.0 * np.tri(4)), [2])
    ((agent, result),) = found.measured.values()
    assert (type(agent), lowers(found)[1]) == (ja.Agent, 0)
    assert result.lower >= found["A_G"].upper == 0.5


def test_sixteen_steps_need_four_adaptive_queries_and_fifteen_fixed():
    curve = ja.compare(gallery.thresholds(16), queries=[3, 4, 14, 15], seconds=AMPLE)
    assert [c["A_G"].lower for c in curve] == [0.5, 0, 0, 0]
    assert [c["IC_G"].lower for c in curve] == [0.5, 0.5, 0.5, 0]
    assert [c.relation("IC_G", "A_G").symbol for c in curve] == ["=", "<", "<", "="]
    assert curve[1].relation("IC_G", "A_G").strength == "estimated"

    family, agent = gallery.thresholds(16), curve[1]["A_G"].learner

    def guess(task):
        return agent(ja.rollout(family, agent, task), 0.5)

    expected = 1.0 * (np.arange(16) < 8)
    chex.assert_trees_all_equal(np.array([guess(task) for task in range(16)]), expected)
    chex.assert_trees_all_equal(jax.jit(jax.vmap(guess))(jnp.arange(16)), expected)  # in float32


@pytest.mark.parametrize("count", [8, 40])
def test_disjoint_spikes_need_all_but_one_query_either_way(count):
    hats = ja.Family(
        lambda cell, x: jnp.maximum(1 - 2 * abs(x * count - cell - 0.5), 0),
        ja.Integers(count),
        ja.Box(0, 1),
    )
    short, enough = solved(hats, [count - 2, count - 1])
    assert lowers(short) == pytest.approx([0.5, 0.5], abs=1e-9)
    assert uppers(enough) == (0, 0)


@pytest.mark.parametrize(("dim", "depth"), [(1, 4), (2, 3)])
def test_the_path_family_gives_its_staircases(dim, depth):
    path, children = paper.CubicalPath(dim, depth), 2**dim - 1
    fixed_steps = [children * 2 ** (dim * level) for level in range(depth)]
    curve = solved(ja.Family(path.fn, path.tasks, path.domain), range(fixed_steps[-1] + 1))
    for budget, found in enumerate(curve):
        best = sum(budget < n for n in fixed_steps) / 2, max(0, depth - budget // children) / 2
        assert lowers(found) == pytest.approx(best)
        assert uppers(found) == pytest.approx(best)
    assert curve[children * depth]["A_G"].at_least("numerical").upper == 0
    assert curve[fixed_steps[-1]]["IC_G"].at_least("numerical").upper == 0


def test_a_lower_end_is_numerical_only_if_every_query_was_a_candidate():
    family = table_family(np.eye(4))
    assert strengths(*solved(family, [1], candidates=[3, 2, 1, 0])) == {"numerical"}
    none, some = solved(family, [0, 3], candidates=[0, 1, 1, 0])
    assert (lowers(some), strengths(some)) == ((0.5, 0.5), {"estimated"})
    assert strengths(none) == {"numerical"}
    (enough,) = solved(family, [3], candidates=[0, 1, 3, 0])
    assert set(enough["IC_G"].learner.points) == {0, 1, 3}


@pytest.mark.parametrize(
    "family",
    [
        ja.Family(lambda t, x: jnp.tanh(100.0 * (x - t - 0.5)), ja.Integers(4), ja.Integers(5)),
        table_family(np.array([[0.3, 0, 0], [0.1 + 0.2, 0, 1], [0.3, 1, 0]])),
        ja.Family(lambda t, x: 1 + 1e-20 * t + (x == t), ja.Integers(4), ja.Integers(4)),
    ],
    ids=["saturated", "rounded", "absorbed"],
)
def test_answers_that_only_floats_confuse_give_an_estimate(family):
    assert strengths(*solved(family, [1])) == {"estimated"}


def test_a_single_task_needs_no_queries():
    (found,) = solved(ja.Family(lambda _, x: x * x, (), ja.Box(0, 1)), [2])
    assert [(r.learner.budget, r.lower, r.upper) for r in found.values()] == [(0, 0, 0)] * 2


def test_nothing_beats_a_half_on_continuous_thresholds():
    few, many = solved(gallery.thresholds(), [4, 12])
    assert lowers(few) == uppers(few) == uppers(many) == (0.5, 0.5)
    assert many["IC_G"].lower == 0.5
    # Twelve answers single out every sampled task, but a sample bounds nothing from above.
    assert many["A_G"].at_least("numerical").upper == np.inf
    assert many["A_G"].learner(ja.Context([], []), 0.3) == 0.5


def test_an_agent_finds_the_ramp_that_fixed_queries_miss():
    family = gallery.ramps(16)
    fixed, adaptive = solved(family, [4])[0].values()
    error = ja.sweep(family, adaptive.learner, tasks=4096, inputs=256).lower
    assert 0.02 < adaptive.lower <= 1 / 32 <= error < 0.06
    assert fixed.lower == pytest.approx(0.5, abs=0.01)


def test_an_agent_is_built_where_one_answer_singles_out_a_sampled_task():
    def ramp(task, x):
        return task[1] * jnp.clip(16 * (x - task[0]) + 0.5, 0, 1)

    family = ja.Family(ramp, ja.Box([0, 0.5], [1, 1]), ja.Box(0, 1))
    fixed, adaptive = solved(family, [8])[0].values()
    assert fixed.lower > 0.4
    agents = [lemma.learner for lemma in adaptive.evidence if lemma.learner]
    (agent,) = (agent for agent in agents if isinstance(agent.query, decision_trees.FlatTree))
    assert ja.sweep(family, agent, tasks=512, inputs=256).lower < 0.05


@pytest.mark.parametrize(
    ("family", "budget", "theory"),
    [(gallery.lipschitz(10), 2, 1 / 5), (gallery.linear(2), 1, 1)],
    ids=["lipschitz", "linear"],
)
def test_adaptivity_cannot_help_on_a_convex_symmetric_family(family, budget, theory):
    (found,) = solved(family, [budget])
    assert lowers(found) == pytest.approx([theory, theory])
    assert strengths(found) == {"estimated"}
    measured = ja.sweep(family, found["IC_G"].learner, tasks=2048, inputs=256).lower
    assert measured == pytest.approx(theory, rel=0.02)


@pytest.mark.parametrize("finished", [0, 1])
def test_an_estimate_counts_only_the_searches_that_finished(finished, monkeypatch):
    climb, calls = continuous.climb, itertools.count()

    def late(*arguments, **options):
        if next(calls) == finished:
            monkeypatch.setattr(clock, "monotonic", lambda: 100)
        return climb(*arguments, **options)

    monkeypatch.setattr(clock, "monotonic", lambda: 0)
    monkeypatch.setattr(continuous, "climb", late)
    comparison = ja.compare(gallery.linear(2), 1)
    assert comparison.cut_short
    assert comparison["IC_G"].lower == pytest.approx(finished)
    assert ("the best of 1 sets" in comparison["IC_G"].lower_bound.evidence) == bool(finished)
