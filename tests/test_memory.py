"""Grouping tasks by their answers takes little more memory than the answers."""

import tracemalloc

import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.regimes import two_tasks
from jaxadapt.regimes.answers import queries_only, tabulate

TASKS = 2**15


def steps(dim):
    domain = ja.Box(0, np.ones(dim))
    return ja.Family(lambda t, x: 1.0 * (x.mean() * TASKS >= t), ja.Integers(TASKS), domain)


@pytest.mark.parametrize(("queries", "dim"), [(2, 1), (64, 1), (16, 16)])
def test_grouping_holds_the_answers_and_one_slab(queries, dim, monkeypatch):
    monkeypatch.setattr(two_tasks, "_SLAB", 2**17)  # as small beside these tasks as beside 2^20
    points = np.linspace(0, 1, queries)[:, None] * np.ones(dim)
    problem = queries_only(steps(dim), ja.InContext(points, lambda c, x: 0.0))
    two_tasks.widest_pairs(problem, 0)  # compiles
    tracemalloc.start()
    try:
        assert two_tasks.widest_pairs(problem, 0).largest_gap == 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * TASKS * queries + 2**23


@pytest.mark.parametrize(("tasks", "inputs"), [(1, 1), (65, 257), (TASKS - 3, 3)])
def test_a_table_is_right_where_its_tiles_are_not_full(tasks, inputs):
    problem = queries_only(steps(1), ja.InContext([], lambda c, x: 0.0))
    down, across = np.arange(tasks)[:, None] * 1.0, np.linspace(0, 1, inputs)[:, None]
    assert (tabulate(problem, down, across) == (down <= across.T * TASKS)).all()
