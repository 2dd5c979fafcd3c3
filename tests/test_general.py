"""The general regimes against brute force, the paper's staircases and classical theory."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import gallery, paper
from jaxadapt.regimes.general import finite, general_findings

AMPLE = 600


def findings(family, budgets, candidates=None, seconds=AMPLE):
    return general_findings(family, budgets, candidates=candidates, seconds=seconds, seed=0)


def lower(found, regime):
    return max((m.bound.value for m in found.lemmas if m.regime == regime), default=0)


def strengths(found):
    return {lemma.bound.strength for lemma in found.lemmas}


def named(found, words):
    (entrant,) = (entrant for entrant in found.entrants if words in entrant.name)
    return entrant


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


@pytest.mark.parametrize("seed", range(12))
def test_both_brackets_close_on_the_brute_force_optimum(seed, monkeypatch):
    monkeypatch.setattr(finite.Midrange, "follows_plan", lambda *_: True)  # spares compilations
    table = random_table(seed)
    for budget, found in findings(table_family(table), range(7)).items():
        best = brute_force(table, budget)
        assert (lower(found, "IC_G"), lower(found, "A_G")) == best
        assert tuple(entrant.error.value for entrant in found.entrants) == best
        assert strengths(found) <= {"numerical"}
        assert all(entrant.learner.budget <= budget for entrant in found.entrants)


def test_learners_have_the_errors_claimed_for_them():
    family = table_family(random_table(3))
    fixed, agent = findings(family, [3])[3].entrants
    assert (type(fixed.learner), type(agent.learner)) == (ja.InContext, ja.Agent)
    for entrant in (fixed, agent):
        assert (
            ja.sweep(family, entrant.learner, tasks=14, inputs=9).lower == entrant.error.value > 0
        )


def test_a_learner_that_strays_from_its_plan_gets_no_error(monkeypatch):
    monkeypatch.setattr(finite.Walk, "__call__", lambda self, context, n: self.points[0])
    fixed, agent = findings(gallery.thresholds(4), [3])[3].entrants
    assert (fixed.error.value, agent.error) == (0, None)


def test_sixteen_steps_need_four_adaptive_queries_and_fifteen_fixed():
    curve = ja.compare(gallery.thresholds(16), queries=[3, 4, 14, 15])
    assert [c["A_G"].lower for c in curve] == [0.5, 0, 0, 0]
    assert [c["IC_G"].lower for c in curve] == [0.5, 0.5, 0.5, 0]
    assert [c.relation("IC_G", "A_G").symbol for c in curve] == ["=", "<", "<", "="]
    assert curve[1].relation("IC_G", "A_G").strength == "estimated"

    family, agent = gallery.thresholds(16), curve[1]["A_G"].learner
    guess = jax.jit(lambda task, x: agent(ja.rollout(family, agent, task), x))  # in float32
    assert [float(guess(task, 0.5)) for task in range(16)] == [1] * 8 + [0] * 8


@pytest.mark.parametrize("count", [8, 40])
def test_disjoint_spikes_need_all_but_one_query_either_way(count):
    hats = ja.Family(
        lambda cell, x: jnp.maximum(1 - 2 * abs(x * count - cell - 0.5), 0),
        ja.Integers(count),
        ja.Box(0, 1),
    )
    short, enough = findings(hats, [count - 2, count - 1]).values()
    assert [lower(short, "IC_G"), lower(short, "A_G")] == pytest.approx([0.5, 0.5], abs=1e-9)
    assert [entrant.error.value for entrant in enough.entrants] == [0, 0]


@pytest.mark.parametrize(("dim", "depth"), [(1, 4), (2, 3)])
def test_the_path_family_gives_its_staircases(dim, depth):
    path, children = paper.CubicalPath(dim, depth), 2**dim - 1
    fixed_steps = [children * 2 ** (dim * level) for level in range(depth)]
    curve = findings(ja.Family(path.fn, path.tasks, path.domain), range(fixed_steps[-1] + 1))
    for budget, found in curve.items():
        assert lower(found, "A_G") == pytest.approx(max(0, depth - budget // children) / 2)
        assert lower(found, "IC_G") == pytest.approx(sum(budget < n for n in fixed_steps) / 2)
    assert curve[children * depth].entrants[1].error.value == 0
    assert curve[fixed_steps[-1]].entrants[0].error.value == 0
    between = curve[children].entrants[0].learner
    assert ja.sweep(path, between, tasks=64, inputs=512).lower == pytest.approx((depth - 1) / 2)


def test_a_lower_end_is_numerical_only_if_every_query_was_a_candidate():
    family = table_family(np.eye(4))
    assert strengths(findings(family, [1], candidates=[3, 2, 1, 0])[1]) == {"numerical"}
    some = findings(family, [3], candidates=[0, 1, 1, 0])[3]
    assert (lower(some, "A_G"), strengths(some)) == (0.5, {"estimated"})
    assert set(some.entrants[0].learner.points) == {0, 1}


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
    assert strengths(findings(family, [1])[1]) == {"estimated"}


def test_a_single_task_needs_no_queries():
    found = findings(ja.Family(lambda _, x: x * x, (), ja.Box(0, 1)), [2])[2]
    assert not found.lemmas
    assert [(e.learner.budget, e.error.value) for e in found.entrants] == [(0, 0), (0, 0)]


def test_without_time_nothing_is_claimed():
    found = findings(table_family(random_table(3)), [3], seconds=1e-9)[3]
    assert not found.lemmas
    assert [entrant.error for entrant in found.entrants] == [None, None]


def test_nothing_beats_a_half_on_continuous_thresholds():
    family = gallery.thresholds()
    for found in findings(family, [4, 12]).values():
        assert lower(found, "IC_G") == 0.5 >= lower(found, "A_G")
        assert all(entrant.error is None for entrant in found.entrants)  # a sample bounds nothing
    assert named(found, "constant").learner(ja.Context([], []), 0.3) == 0.5


def test_an_agent_finds_the_ramp_that_fixed_queries_miss():
    family = gallery.ramps(16)
    found = findings(family, [4])[4]
    error = ja.sweep(family, named(found, "decision tree").learner, tasks=4096, inputs=256).lower
    assert 0.02 < lower(found, "A_G") <= 1 / 32 <= error < 0.06
    assert lower(found, "IC_G") == pytest.approx(0.5, abs=0.01)


def test_an_agent_is_built_where_one_answer_singles_out_a_sampled_task():
    def ramp(task, x):
        return task[1] * jnp.clip(16 * (x - task[0]) + 0.5, 0, 1)

    family = ja.Family(ramp, ja.Box([0, 0.5], [1, 1]), ja.Box(0, 1))
    found = findings(family, [8])[8]
    assert lower(found, "IC_G") > 0.4
    assert ja.sweep(family, named(found, "rough tree").learner, tasks=512, inputs=256).lower < 0.05


@pytest.mark.parametrize(
    ("family", "budget", "theory"),
    [(gallery.lipschitz(10), 2, 1 / 5), (gallery.linear(2), 1, 1)],
    ids=["lipschitz", "linear"],
)
def test_adaptivity_cannot_help_on_a_convex_symmetric_family(family, budget, theory):
    found = findings(family, [budget])[budget]
    assert [lower(found, "IC_G"), lower(found, "A_G")] == pytest.approx([theory, theory])
    assert strengths(found) == {"estimated"}
    measured = ja.sweep(family, named(found, "fixed").learner, tasks=2048, inputs=256).lower
    assert measured == pytest.approx(theory, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"budgets": [-1]}, ValueError, "queries"),
        ({"budgets": [1.5]}, TypeError, "queries"),
        ({"budgets": []}, ValueError, "budgets"),
        ({"budgets": range(10**9)}, ValueError, "budgets"),
        ({"seconds": 0}, ValueError, "seconds"),
        ({"seconds": math.nan}, ValueError, "seconds"),
        ({"candidates": 10**9}, ValueError, "candidates must number at most"),
        ({"candidates": [0.5, 2]}, ValueError, r"candidates\[1\]"),
    ],
)
def test_bad_and_oversize_requests_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        findings(gallery.thresholds(16), **{"budgets": [1], **arguments})
