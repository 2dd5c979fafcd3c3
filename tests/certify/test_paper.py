"""The paper's upper bounds, against the values that its lemmas give."""

import pytest

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.paper import certificates


@pytest.mark.parametrize("folds", [1, 2, 3])
def test_product_network_errs_by_exactly_its_lemma(folds):
    result = certificates.certify_product(folds)
    assert result.lower <= 0.25 ** (folds + 1) <= result.upper <= result.lower + 1e-9


def test_path_agent_is_exact_on_every_task():
    assert certificates.certify_path_agent(paper.CubicalPath(dim=1, depth=3)).upper <= 1e-9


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
    result = certificates.certify_for_every_hard(family, agent, tol=0.1)
    assert result.lower <= error <= result.upper < 1 / 2
