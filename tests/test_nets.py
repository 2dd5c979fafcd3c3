from fractions import Fraction as F
from itertools import pairwise

import chex
import exact
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxadapt import ReluNet, nets
from jaxadapt.nets.relu_net import ExactNet

unit = st.floats(0, 1, allow_subnormal=False)
seeds = st.integers(0, 2**32)


def random_net(rng, *widths):
    return ReluNet.from_layers(
        (rng.normal(size=(b, a)), rng.normal(size=b)) for a, b in pairwise(widths)
    )


def value(net, x):
    return exact.forward(net.to_layers(), x)[0]


def test_size_counts_nonzero_weights_and_biases():
    net = ReluNet.from_layers([([[1, 0], [0, 2], [0, 0]], [0, 3, 0]), ([[4, 0, 5]], [6])])
    assert (net.size, net.depth, net.inputs, net.outputs) == (6, 2, 2, 1)
    assert type(net.size) is int


def test_concrete_calls_are_float64_numpy():
    result = nets.affine([[1.0]], [1e-12])([1.0])
    assert isinstance(result, np.ndarray)
    assert result[0] == 1 + 1e-12


def test_a_network_is_a_pytree_under_jit_vmap_and_grad():
    rng = np.random.default_rng(0)
    net, x = random_net(rng, 3, 5, 1), rng.normal(size=(4, 3))
    np.testing.assert_allclose(jax.jit(jax.vmap(ReluNet.__call__, (None, 0)))(net, x), net(x), 1e-5)
    gradient = jax.grad(lambda net: net(x[0])[0])(net)
    (w, b), _ = net.to_layers()
    np.testing.assert_allclose(gradient.layers[1][0][0], np.maximum(w @ x[0] + b, 0), 1e-5)


class TestWithAndWithoutJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_network_and_its_transformer_keep_leading_axes(self):
        rng = np.random.default_rng(3)
        net, tokens = random_net(rng, 3, 5, 2), rng.normal(size=(4, 1, 3))
        expected = np.array([[exact.forward(net.to_layers(), x)] for (x,) in tokens], float)
        for model in (net, nets.Transformer.from_relu_net(net)):
            found = self.variant(lambda model, x: model(x))(model, tokens)
            chex.assert_shape(found, (4, 1, 2))
            chex.assert_trees_all_close(found, expected, rtol=1e-5)


def test_the_identity_has_slope_one_at_its_kink():
    assert jax.grad(lambda t: nets.pass_through(1, 3)(t)[0])(0.0) > 0
    assert jax.grad(lambda t: nets.pass_through(1, 2)(t)[0])(0.0) == 1


def test_layers_are_copied_both_ways():
    weights = np.ones((1, 1))
    net = ReluNet.from_layers([(weights, [0])])
    weights[:] = net.to_layers()[0][0][:] = 5
    assert net([1.0]) == 1


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "at least one"),
        ([([[1, 2]], [0, 0])], r"shape \(out, in\)"),
        ([([[1]], [0]), ([[1, 1]], [0])], r"layers\[1\]"),
        ([([[np.nan]], [0])], "finite"),
        ([([1], [0])], "matrix"),
        ([np.ones((2, 2))], "pair"),
    ],
)
def test_bad_layers_are_named(layers, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ReluNet.from_layers(layers)


@given(seeds)
def test_the_algebra_computes_what_it_says(seed):
    rng = np.random.default_rng(seed)
    f, g, x = random_net(rng, 2, 4, 3, 1), random_net(rng, 3, 4, 2), rng.normal(size=5)
    np.testing.assert_allclose(nets.compose(f, g)(x[:3]), f(g(x[:3])), atol=1e-12)
    both = nets.side_by_side(f, g)
    np.testing.assert_allclose(both(x), np.append(f(x[:2]), g(x[2:])), atol=1e-12)
    assert (nets.compose(f, g).depth, both.depth) == (4, 3)
    assert (nets.pass_through(5, 4)(x) == x).all()


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=9))
def test_maximum_and_absolute_are_exact(x):
    assert value(nets.network(nets.maximum, len(x)), x) == max(x)
    assert value(nets.network(lambda v: nets.absolute(v[0]), 1), x[:1]) == abs(x[0])


def test_a_tree_of_maxima_has_linear_size():
    assert all(nets.network(nets.maximum, d).size <= 12 * d for d in (2, 7, 64, 256))


@given(unit, unit, st.integers(0, 12))
def test_tent_square_and_product_match_their_formulas(a, b, folds):
    assert value(nets.network(lambda v: nets.tent(v[0], folds), 1), [a]) == exact.tent(a, folds)
    assert value(nets.network(lambda v: nets.square(v[0], folds), 1), [a]) == exact.square(a, folds)
    multiply = nets.network(lambda v: nets.product(v[0], v[1], folds), 2)
    assert value(multiply, [a, b]) == exact.multiply(a, b, folds)
    assert abs(value(multiply, [a, b]) - F(a) * F(b)) <= F(1, 4 ** (folds + 1))
    assert value(multiply, [a, 0]) == value(multiply, [0, b]) == 0


@given(st.lists(unit, min_size=1, max_size=4), st.sampled_from([0.125, 0.25, 0.3]))
def test_hat_and_bump_match_their_formulas(x, eta):
    net = nets.network(lambda v: nets.bump(v, [0.25] * len(x), 0.5, eta), len(x))
    assert abs(value(net, x) - exact.bump([0] * len(x), F(1, 2), eta, x)) < 1e-15
    hat = nets.network(lambda v: nets.hat(v[0], 0.5, 0.25), 1)
    assert value(hat, x[:1]) == max(1 - 4 * abs(F(x[0]) - F(1, 2)), 0)


@given(seeds)
def test_exact_knots_hold_every_bend(seed):
    rng = np.random.default_rng(seed)
    net, start, end = random_net(rng, 2, 4, 4, 1), *rng.normal(size=(2, 2))
    for (left, (before,)), (right, (after,)) in pairwise(ExactNet(net).along(start, end).items()):
        at = (2 * left + right) / 3
        point = [F(a) + at * (F(b) - F(a)) for a, b in zip(start, end, strict=True)]
        assert value(net, point) == (2 * before + after) / 3


def test_signals_refuse_what_a_network_cannot_do():
    with pytest.raises(TypeError, match="product"):
        nets.network(lambda v: v[0] * v[1], 2)
    with pytest.raises(TypeError, match="truth value"):
        nets.network(lambda v: v[0] if v[1] else 0, 2)


def test_attention_matches_a_loop_over_tokens():
    rng = np.random.default_rng(1)
    heads = [tuple(rng.normal(size=(rows, 3)) for rows in (2, 2, out)) for out in (2, 3)]
    bias, readout, tokens = (
        rng.normal(size=5),
        (rng.normal(size=(1, 5)), [0.5]),
        rng.normal(size=(4, 3)),
    )
    transformer = nets.Transformer.from_layers([(heads, bias)], readout, sharpness=0.7)
    for token, found in zip(tokens, transformer(tokens), strict=True):
        attended = []
        for query, key, values in heads:
            weights = [np.exp(0.7 * (query @ token) @ (key @ other) / 2**0.5) for other in tokens]
            attended += list(np.average(tokens @ values.T, axis=0, weights=weights))
        np.testing.assert_allclose(found, readout[0] @ np.maximum(attended + bias, 0) + 0.5, 1e-12)


def test_a_converted_network_is_itself_on_one_token_and_averages_several():
    rng = np.random.default_rng(2)
    net, tokens = random_net(rng, 3, 6, 6, 2), rng.normal(size=(4, 3))
    transformer = nets.Transformer.from_relu_net(net)
    assert (transformer.size, transformer.depth) == (net.size, net.depth)
    np.testing.assert_allclose(transformer(tokens[:1]), net(tokens[:1]), 1e-12)
    np.testing.assert_allclose(transformer(tokens)[0], net(tokens.mean(axis=0)), 1e-12)
