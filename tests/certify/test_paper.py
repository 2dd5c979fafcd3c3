"""The paper's upper bounds, against the values that its lemmas give."""

import pytest

import jaxadapt as ja
from jaxadapt import nets, paper


@pytest.mark.parametrize("folds", [1, 2, 3])
def test_product_network_errs_by_exactly_its_lemma(folds):
    products = ja.Family(lambda _, x: x[0] * x[1], (), ja.Box(0, [1, 1]))
    net = nets.network(lambda v: nets.product(v[0], v[1], folds), inputs=2)
    result = ja.certify(products, ja.InContext([], net), tol=1e-9)
    assert result.lower <= 0.25 ** (folds + 1) <= result.upper <= result.lower + 1e-9


def test_path_agent_is_exact_on_every_task():
    family = paper.CubicalPath(dim=1, depth=3)
    assert ja.certify(family, paper.path_agent(family), tol=1e-9).upper <= 1e-9


def test_path_agent_that_stops_a_level_early_is_caught():
    shallow = paper.path_agent(paper.CubicalPath(dim=1, depth=1))
    result = ja.certify(paper.CubicalPath(dim=1, depth=2), shallow)
    assert result.lower <= 1 <= result.upper <= result.lower + 1e-4


@pytest.mark.parametrize(
    ("multipliers", "error"), [("none", 1 / 4), ("shared", 1 / 16), ("each", 1 / 16)]
)
def test_value_agent_is_below_one_half_for_every_hard_function(multipliers, error):
    family = paper.PointedValue(3, paper.Tent(52))
    agent = paper.value_agent(family, error, multipliers=multipliers)
    result = ja.certify(family.relaxed(), agent, tol=0.1)
    assert result.lower <= error <= result.upper < 1 / 2
