"""Whole random programs and networks against mpmath, from enclosures up to the cuts of a box."""

import math
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest
from certify.enclosing import UNDEFINED, assert_encloses, mp, random_boxes, real

import jaxadapt as ja
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover.boxes import Boxes, Encloser, examine

SHARED = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - c * b,
    lambda a, b, c: c * a + 0.3,
    lambda a, b, c: a * b,
    lambda a, b, c: a**2,
    lambda a, b, c: a / (1 + b**2),
    lambda a, b, c: abs(a - c),
    lambda a, b, c: abs(c * a) - abs(a),
]
OPERATIONS = [
    *((formula, formula) for formula in SHARED),
    (lambda a, b, c: jnp.maximum(a, b), lambda a, b, c: max(a, b)),
    (lambda a, b, c: jnp.minimum(a, c), lambda a, b, c: min(a, mp.mpf(c))),
    (lambda a, b, c: jnp.maximum(a - b, 0), lambda a, b, c: max(a - b, mp.zero)),
    (lambda a, b, c: jnp.where(a < c, a, b), lambda a, b, c: a if a < c else b),
    (lambda a, b, c: jnp.floor(a + c), lambda a, b, c: mp.floor(a + c)),
    (lambda a, b, c: jnp.sqrt(abs(a)), lambda a, b, c: real("sqrt")(abs(a))),
    (lambda a, b, c: jnp.log(a + 2), lambda a, b, c: real("log")(a + 2)),
    (lambda a, b, c: jnp.exp(-(a**2)), lambda a, b, c: real("exp")(-(a**2))),
    (lambda a, b, c: jnp.sin(3 * a), lambda a, b, c: real("sin")(3 * a)),
    (lambda a, b, c: jnp.tanh(a), lambda a, b, c: real("tanh")(a)),
]


def random_program(rng, dim, length):
    """The same straight-line program for JAX and for mpmath. Its last values are summed."""
    lines = [
        (
            OPERATIONS[rng.integers(len(OPERATIONS))],
            *rng.integers(max(n - 6, 0), n, 2),
            rng.normal(),
        )
        for n in range(dim, dim + length)
    ]

    def run(side, inputs):
        values = [inputs[n] for n in range(dim)]
        for operation, a, b, c in lines:
            values.append(operation[side](values[a], values[b], c))
        return sum(values[dim:])

    return (lambda v: run(0, v)), (lambda v: run(1, v))


def random_network(rng, widths):
    layers = [
        (rng.normal(size=(out, into)), rng.normal(size=out) / 2) for into, out in pairwise(widths)
    ]

    def exact(values):
        for n, (weights, bias) in enumerate(layers):
            values = [max(x, 0) for x in values] if n else values
            values = [
                mp.fdot(row.tolist(), values) + float(b)
                for row, b in zip(weights, bias, strict=True)
            ]
        return values[0]

    net = ja.ReluNet.from_layers(layers)
    return (lambda v: net(v)[0]), exact


def random_function(seed):
    rng = np.random.default_rng(seed)
    dim = (1, 2, 3, 10)[seed % 4]  # past 8 coordinates, products are relaxed differently
    if seed % 3 == 0:
        return rng, dim, *random_network(rng, [dim, 8, 8, 8, 1])
    return rng, dim, *random_program(rng, dim, 12)


@pytest.mark.parametrize("seed", range(36))
def test_enclosures_hold(seed):
    rng, dim, fn, exact = random_function(seed)
    crowded = seed % 5 == 0
    span = assert_encloses(
        fn, exact, *random_boxes(rng, 24, dim), rng, capacity=dim + 4 if crowded else 400
    )
    assert span.defined.any()


@pytest.mark.parametrize("seed", range(100, 124))
def test_no_point_above_the_threshold_is_lost_by_cutting_and_dividing(seed):
    rng, dim, fn, exact = random_function(seed)
    family = ja.Family(lambda _, x: fn(x), (), ja.Box(-np.ones(dim), np.ones(dim)))
    points = rng.uniform(-1, 1, (60, dim))
    points[:20] = points[:20].round()
    errors = []
    for point in points:
        try:
            errors.append(abs(exact([mp.mpf(x) for x in point])))
        except UNDEFINED:
            errors.append(mp.inf)
    threshold = float(sorted(errors)[20])
    threshold = threshold if threshold < math.inf else 1.0

    with Precision.host().active(), np.errstate(all="ignore"):
        encloser = Encloser(Problem.of(family, ja.InContext([], lambda context, x: 0.0)))
        boxes = Boxes.whole(encloser.whole.lo, encloser.whole.hi)
        settled = 0.0
        for _ in range(12):
            boxes = (found := examine(encloser, boxes, threshold)).boxes
            closed = boxes.upper[boxes.upper <= threshold].max(initial=0).item()
            settled = max(settled, closed, threshold * found.cut)
            holds = ((boxes.lo[:, None] <= points) & (points <= boxes.hi[:, None])).all(axis=2)
            for error, holders in zip(errors, holds.T, strict=True):
                assert error <= max(settled, boxes.upper[holders].max(initial=0).item())
            boxes = boxes[holds.any(axis=1) & (boxes.upper > threshold)]
            if not len(boxes):
                break
            boxes = Boxes.joined(list(boxes.divided(encloser.whole, encloser.integer)))
