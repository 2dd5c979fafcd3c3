from fractions import Fraction as F
from itertools import pairwise

import exact
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxadapt as ja
from jaxadapt import nets, paper
from jaxadapt.paper.hard import enough_bits

TABLE = paper.RandomTable(12, seed=0)


@given(st.floats(0, 1, allow_subnormal=False), st.integers(0, 52))
def test_the_tent_is_exact_in_float64(t, folds):
    assert paper.Tent(folds)([t, 0.7]) == paper.Tent(folds).exact(F(t)) == exact.tent(t, folds)


@pytest.mark.parametrize("hard", [paper.Tent(52), TABLE])
def test_jax_numpy_and_fractions_agree(hard):
    points = np.append(np.random.default_rng(0).random(50) ** 9, [0, 1])
    with jax.enable_x64(True):
        traced = np.asarray(jax.jit(jax.vmap(hard))(points[:, None]))
    for point, value in zip(points, traced, strict=True):
        assert hard([point]) == value == pytest.approx(float(hard.exact(F(point))), abs=1e-16)


@pytest.mark.parametrize("hard", [paper.Tent(52), TABLE])
@pytest.mark.parametrize("value", [0, 0.375, 1])
def test_preimages_are_exact(hard, value):
    assert hard.exact(F(hard.preimage(value))) == value


def test_the_certified_sizes():
    assert [paper.Tent(k).max_weights for k in (0, 12, 19, 52)] == [0, 32, 49, 133]
    for queries, most in [(3, 54), (4, 36), (6, 22)]:
        assert paper.Tent(52).certificate(most, chained=queries - 1)
        assert not paper.Tent(52).certificate(most + 1, chained=queries - 1)
    for weights, bits in [(50, 2332), (200, 25210), (1000, 532499)]:
        assert enough_bits(bits, weights)
        assert not enough_bits(bits - 1, weights)


def test_no_certificate_covers_a_network_that_fits():
    for folds in range(1, 53):
        assert (
            paper.Tent(folds).max_weights
            < nets.network(lambda v, k=folds: nets.tent(v[0], k), 1).size
        )


@pytest.mark.parametrize(("weights", "chained"), [(1, 1), (133, 1), (134, 1), (2, 5), (37, 3)])
def test_hard_for_is_certified(weights, chained):
    assert (
        paper.hard_for(weights, chained=chained).certificate(weights, chained=chained).strength
        == "proved"
    )


def test_only_fresh_entropy_proves_a_table():
    fresh = paper.RandomTable(12)
    assert "except with probability 2^-64" in fresh.certificate(50).evidence
    assert fresh.to_hex() != paper.RandomTable(12).to_hex()
    restored = paper.RandomTable.from_hex(fresh.to_hex())
    assert (restored.bits == fresh.bits).all()
    for table in (restored, TABLE):
        assert table.certificate(50).strength == "estimated"
        assert "assuming" in table.certificate(50).evidence


@pytest.mark.parametrize("hard", [paper.Tent(20), TABLE])
def test_every_network_within_the_budget_is_defeated(hard):
    rng = np.random.default_rng(1)
    rivals = [nets.network(lambda v: nets.tent(v[0], 8), 1), nets.affine([[0.0]], [0.5])]
    rivals += [
        ja.ReluNet.from_layers(
            (rng.normal(size=(b, a)), rng.normal(size=b)) for a, b in pairwise([2, 4, 4, 1])
        )
        for _ in range(5)
    ]
    for net in rivals:
        found = hard.defeat(net)
        assert abs(exact.forward(net.to_layers(), found.u)[0] - F(float(hard(found.u)))) >= F(1, 2)


def test_a_network_that_folds_only_by_rounding_is_defeated():
    folds, big = 20, 2.0**33
    net = nets.network(
        lambda v: nets.absolute(v[0] - (nets.relu(v[0] + big) - big)) * 2.0**folds,
        1,
        nonnegative=True,
    )
    assert paper.Tent(folds).defeat(net).error == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paper.Tent(53), "at most 52"),
        (lambda: jax.jit(paper.Tent(30))(np.zeros(1)), "30 bits"),
        (lambda: paper.Tent(3).defeat(nets.network(lambda v: nets.tent(v[0], 3), 1)), "only up to"),
        (lambda: paper.hard_for(10**6), "limit"),
        (lambda: paper.RandomTable.from_hex("00ff"), "to_hex"),
        (lambda: paper.Tent(3).preimage(2), "value"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
