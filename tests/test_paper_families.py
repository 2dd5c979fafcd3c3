"""The paper's families and learners against exact fractions."""

from fractions import Fraction as F
from functools import cache, partial
from itertools import combinations, product

import exact
import jax
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.paper.path_learners import Cubes, covering_learner, descending_agent


def on_points(family, tasks, inputs):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(jax.vmap(family))(tasks, inputs))


def test_path_values():
    rng, family = np.random.default_rng(0), paper.CubicalPath(3, 4, eta=0.3)
    paths = rng.integers(8, size=(200, 4))
    inputs = family.cubes.centres(paths)[:, -1] + rng.normal(size=(200, 3)) / 32
    expected = [exact.path_value(3, 0.3, *pair) for pair in zip(paths, inputs, strict=True)]
    np.testing.assert_allclose(on_points(family, paths, inputs), np.float64(expected), atol=1e-14)
    assert family.cubes.exact_value(paths[0], inputs[0]) == expected[0]


@pytest.mark.parametrize("kind", ["value", "address"])
def test_hat_values(kind):
    rng = np.random.default_rng(1)
    if kind == "value":
        family, reference = paper.PointedValue(5, paper.Tent(40)), exact.pointed_value
        tasks = {"s": rng.random((400, 3)), "address": rng.uniform(2 / 3, 1, 400)}
    else:
        family, reference = paper.AddressSpike(5, paper.Tent(40)), exact.address_spike
        tasks = {"s": rng.random((400, 4)), "bit": rng.integers(2, size=400)}
    inputs = rng.random(400)
    expected = [
        float(reference(5, family.delta, 40, jax.tree.map(lambda a, i=i: a[i], tasks), x))
        for i, x in enumerate(inputs)
    ]
    assert np.count_nonzero(np.array(expected)[inputs > 0.6]) > 3
    np.testing.assert_allclose(on_points(family, tasks, inputs), expected, atol=1e-14)


def test_hats_are_narrow_enough_and_disjoint():
    for queries in [*range(3, 70), 1024]:
        hats = paper.PointedValue(queries, paper.Tent(1)).hats
        assert F(1, 12 * queries) <= hats.delta < F(1, 6 * queries)
        assert hats.disjoint


@pytest.mark.parametrize("eta", [0.25, 0.3])
@pytest.mark.parametrize(("dim", "depth"), [(1, 12), (2, 6), (3, 4)])
def test_the_path_agent_is_exact_on_every_task(dim, depth, eta):
    family = paper.CubicalPath(dim, depth, eta)
    agent = paper.path_agent(family)
    # Off-centre in each smallest cube, so every task's last bump is met on its flank.
    inputs = family.cubes.centres(np.array(exact.all_paths(dim, depth)))[:, -1] + 0.4 / 2**depth
    assert agent.budget == 2**dim * depth
    assert ja.sweep(family, agent, tasks=4096, inputs=inputs).lower < 1e-14


@pytest.mark.parametrize("frugal", [False, True])
def test_the_path_agent_is_exact_in_fractions(frugal):
    agent, rng = paper.path_agent(paper.CubicalPath(2, 3), frugal=frugal), np.random.default_rng(2)
    assert agent.budget == (4 - frugal) * 3
    for path in exact.all_paths(2, 3)[::3]:
        task = partial(exact.path_value, 2, 0.25, path)
        x = Cubes(2, 3, 0.25).centres(path)[-1] + rng.uniform(-1, 1, 2) / 16
        asked, prediction = exact.run_agent(agent, task, x)
        assert prediction == task(x)
        assert all(0 < coordinate < 1 for point in asked for coordinate in point)


def test_rounding_does_not_pile_up_over_forty_levels():
    family, path = paper.CubicalPath(1, 40, eta=0.3), np.random.default_rng(3).integers(2, size=40)
    agent = paper.path_agent(family, frugal=True)
    flat = [*agent.first, float(exact.path_value(1, 0.3, path, agent.first))]
    for net in agent.query:
        point = net(flat)
        flat += [*point, float(exact.path_value(1, 0.3, path, point))]
    x = family.cubes.centres(path)[-1] + 0.4 / 2**40
    assert abs(agent.predict([*flat, *x])[0] - exact.path_value(1, 0.3, path, x)) < 1e-12


@pytest.mark.parametrize(("queries", "folds", "multipliers"), [(8, 6, "each"), (4, 2, "shared")])
def test_the_value_agent_errs_by_one_product(queries, folds, multipliers):
    family, eps = paper.PointedValue(queries, paper.Tent(52)), 4.0 ** -(folds + 1)
    agent = paper.value_agent(family, eps, multipliers=multipliers)
    assert 0.999 * eps <= ja.worst_case(family, agent).lower <= eps * (1 + 1e-9)
    # It is attained where a hat and its height are both in the middle of the square's first piece.
    middle = 0.5 ** (folds + 1)
    task = {"s": np.full(queries - 2, middle), "address": 1.0}
    x = F(family.hats.nodes[1]) + F(family.delta) * (1 - F(middle))
    value = partial(exact.pointed_value, queries, family.delta, 52, task)
    assert exact.run_agent(agent, lambda point: value(*point), [x])[1] - value(x) == eps


def test_the_sizes_of_the_value_agents():
    for queries, folds in product([3, 4, 9, 30], [1, 2, 7]):
        family = paper.PointedValue(queries, paper.Tent(1))
        shared = paper.value_agent(family, 4.0 ** -(folds + 1), multipliers="shared")
        assert shared.size == 16 * queries + 15 * folds + 3
        assert paper.value_agent(family, 0.25, multipliers="none").size == 9 * queries - 5


def test_the_multiplier_free_agent_errs_by_a_quarter():
    family = paper.PointedValue(6, paper.Tent(19))
    agent = paper.value_agent(family, 0.25, multipliers="none")
    assert agent.size == 49 <= family.hard.max_weights
    assert ja.sweep(family, agent).lower == pytest.approx(0.25, rel=1e-3)


def test_the_counterexample_in_fractions():
    (family, agent), rng = paper.counterexample(), np.random.default_rng(4)
    assert agent.size == 31 <= family.hard.max_weights

    def run(s, bit, x):
        task = partial(exact.address_spike, 4, family.delta, 12, {"s": s, "bit": bit})
        asked, prediction = exact.run_agent(agent, lambda point: task(*point), [x])
        return asked[-1][0], abs(prediction - task(x))

    for s in rng.random((40, 3)):
        last, error = run(s, 1, rng.random())
        assert abs(last - F(2, 3) - exact.tent(s[0], 13) / 3) < 1e-15
        assert error <= F(2, 7)
    # The second query is shifted as far as it goes, and x is where the cone reaches 0.
    assert run([1 / 32, 4 / 7, 0], 0, F(1 / 6) + F(1, 64))[1] == pytest.approx(2 / 7, abs=1e-15)


def exhaustive_errors(dim, depth, eta, budgets):
    """The best fixed and adaptive errors, over queries at the centres of the smallest cubes."""
    paths, cubes = exact.all_paths(dim, depth), Cubes(dim, depth, eta)
    queries = cubes.centres(np.array(paths))[:, -1]
    answers = [[exact.path_value(dim, eta, path, q) for path in paths] for q in queries]
    # Every cube's centre, and the points a third of the way across, where bumps stack.
    axis = [F(i, 6 * 2**depth) for i in range(6 * 2**depth) if i % 6 in (0, 2, 3, 4)]
    inputs = list(product(axis, repeat=dim))
    values = np.float64([[exact.path_value(dim, eta, path, x) for x in inputs] for path in paths])

    @cache
    def radius(tasks):
        return np.ptp(values[list(tasks)], axis=0).max() / 2

    def groups(tasks, chosen):
        found = {}
        for task in tasks:
            found.setdefault(tuple(answers[q][task] for q in chosen), []).append(task)
        return map(tuple, found.values())

    @cache
    def adaptive(tasks, left):
        if not left or len(tasks) == 1:
            return radius(tasks)
        return min(max(adaptive(g, left - 1) for g in groups(tasks, [q])) for q in everything)

    def fixed(count):
        return min(max(map(radius, groups(everything, c))) for c in combinations(everything, count))

    everything = tuple(range(len(paths)))
    return [(fixed(n), adaptive(everything, n)) for n in budgets]


@pytest.mark.parametrize(
    ("dim", "depth", "budgets"), [(1, 3, range(6)), (2, 2, [0, 2, 3, 11, 12]), (1, 4, range(4))]
)
@pytest.mark.parametrize("eta", [0.17, 0.3, 0.1])
def test_the_staircases_against_exhaustive_search(dim, depth, budgets, eta):
    budgets = budgets if eta == 0.17 or dim == 1 else [2, 3]
    for queries, found in zip(budgets, exhaustive_errors(dim, depth, eta, budgets), strict=True):
        for adaptive, error in enumerate(found):
            lower, upper = Cubes(dim, depth, eta).best_error(queries, adaptive=bool(adaptive))
            assert lower - 1e-12 <= error <= upper + 1e-12
            assert lower == upper or eta < 1 / 6


def test_the_double_nearest_one_sixth_is_below_it():
    assert Cubes(1, 3, 1 / 6).best_error(0, adaptive=True) == (0.5, 1.5)
    assert Cubes(1, 3, np.nextafter(1 / 6, 1)).best_error(0, adaptive=True) == (1.5, 1.5)


@pytest.mark.parametrize(
    ("build", "budget", "error"),
    [
        (partial(covering_learner, levels=2), 12, 0.5),
        (partial(descending_agent, levels=1, frugal=True), 3, 1),
    ],
)
def test_learners_stand_on_the_staircases(build, budget, error):
    family = paper.CubicalPath(2, 3, eta=0.3)
    learner = build(family.cubes)
    assert learner.budget == budget
    assert ja.sweep(family, learner).lower == pytest.approx(error, abs=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paper.CubicalPath(0, 3), "dim"),
        (lambda: paper.CubicalPath(1, 3, eta=0.5), "eta"),
        (lambda: paper.PointedValue(2, paper.Tent(1)), "queries must be from 3"),
        (lambda: paper.AddressSpike(3, 12), "hard must be a function"),
        (lambda: paper.path_agent(paper.CubicalPath(12, 3)), "12,288 query networks"),
        (lambda: paper.value_agent(paper.PointedValue(3, paper.Tent(1)), 1e-20), "eps"),
        (lambda: paper.address_agent(paper.SingleTask()), "AddressSpike"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
