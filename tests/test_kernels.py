"""Every kernel against the plain meaning of a network."""

from itertools import pairwise

import jax
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import paper
from jaxadapt.measure.kernels import kernel_for
from jaxadapt.measure.kernels.blocks import BlockKernel
from jaxadapt.measure.kernels.networks import LayeredKernel
from jaxadapt.runtime.precision import Precision


def random_net(rng, widths, density):
    def sparse(*shape):
        return rng.choice([-1, 1, 0.5, 0.3, -1.7], shape) * (rng.random(shape) < density)

    return ja.ReluNet.from_layers((sparse(b, a), sparse(b)) for a, b in pairwise(widths))


def shuffled(net, rng):
    layers, order = [], np.arange(net.inputs)
    for weights, bias in net.to_layers():
        new = rng.permutation(len(bias))
        layers.append((weights[np.ix_(new, order)], bias[new]))
        order = new
    return ja.ReluNet.from_layers(layers)


def assert_matches(net, dim, rng, inputs=None):
    queries = (net.inputs - dim) // (dim + 1)
    rows = rng.random((5, queries, dim + 1))
    inputs = rng.uniform(-1, 1, (7, dim)) if inputs is None else inputs
    kernel = kernel_for(net, dim)
    with Precision.host().active():
        evaluate = jax.jit(lambda k, contexts, x: k.per_pair(k.per_task(contexts), x))
        found = np.asarray(evaluate(kernel, ja.Context(rows[..., :-1], rows[..., -1]), inputs))
    expected = [[net(np.append(context, x))[0] for context in rows] for x in inputs]
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)
    return kernel


@pytest.mark.parametrize("seed", range(16))
def test_random_sparse_networks(seed):
    rng = np.random.default_rng(seed)
    dim, queries = rng.integers(1, 3), rng.integers(3)
    widths = [queries * (dim + 1) + dim, *rng.integers(1, 12, rng.integers(4)), 1]
    assert_matches(random_net(rng, widths, rng.choice([0, 0.15, 0.3, 0.5, 0.7])), dim, rng)


@pytest.mark.parametrize(("width", "density"), [(16, 1.0), (160, 0.03)])
def test_dense_and_tangled_networks_go_by_layers(width, density):
    rng = np.random.default_rng(0)
    net = random_net(rng, [5, 64, width, width, width, width, 1], density)
    layers = [(w + (i in (0, 5)), b) for i, (w, b) in enumerate(net.to_layers())]
    assert isinstance(assert_matches(ja.ReluNet.from_layers(layers), 1, rng), LayeredKernel)


@pytest.mark.parametrize("span", [(0, 1), (0.05, 0.08), (0.55, 0.6)])
def test_idle_gadgets_still_give_their_value(span):
    rng = np.random.default_rng(1)
    net = paper.value_agent(paper.PointedValue(8, paper.Tent(3)), 1e-3).predict
    # With biases, a gadget is not 0 where its hat is.
    layers = [(w, b + 0.01 * (index == 5)) for index, (w, b) in enumerate(net.to_layers())]
    kernel = assert_matches(ja.ReluNet.from_layers(layers), 1, rng, np.linspace(*span, 7)[:, None])
    assert any(gadget.looped for gadget in kernel.gadgets)


def test_compiled_size_is_flat_in_the_copies_and_blind_to_their_order():
    rng, terms = np.random.default_rng(2), set()
    for queries in (8, 64):
        net = paper.value_agent(paper.PointedValue(queries, paper.Tent(3)), 4.0**-7).predict
        for variant in (net, shuffled(net, rng)):
            kernel = kernel_for(variant, 1)
            assert isinstance(kernel, BlockKernel)
            terms.add(sum(gadget.compiled_terms for gadget in kernel.gadgets))
    assert len(terms) == 1
