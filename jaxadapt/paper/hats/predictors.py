"""Three networks that draw each hat at the height that its query returned."""

from collections.abc import Callable, Sequence

from jaxadapt.nets.gadgets import absolute, product
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.signals import Signal, network, relu, total
from jaxadapt.paper.hats.layout import Hats

Formula = Callable[[Sequence[Signal], Sequence[Signal]], Signal]
"""From each hat's height, and the distance of x from it in half-widths, to the prediction."""


def predictor(hats: Hats, formula: Formula) -> ReluNet:
    """For a context that visits the static hats in order, and last the moving one's centre."""

    def from_context(inputs: list[Signal]) -> Signal:
        *_, address, _, x = inputs
        distances = [x, *(absolute(x - centre) for centre in [*hats.nodes[1:-1], address])]
        return formula(inputs[1::2], [distance / hats.delta for distance in distances])

    return network(from_context, 2 * hats.queries + 1, nonnegative=True)


def multiplier_each(heights: Sequence[Signal], distances: Sequence[Signal], folds: int) -> Signal:
    """The paper's, equation (20). Supports are disjoint, so its error is one product's."""
    return total([product(y, relu(1 - r), folds) for y, r in zip(heights, distances, strict=True)])


def multiplier_shared(heights: Sequence[Signal], distances: Sequence[Signal], folds: int) -> Signal:
    """One product, of the only hat that is not 0 and its height. The others' heights are gated."""
    gated = [relu(y - relu(r - 1)) for y, r in zip(heights, distances, strict=True)]
    return product(relu(total(gated)), relu(total([relu(1 - r) for r in distances])), folds)


def multiplier_free(heights: Sequence[Signal], distances: Sequence[Signal]) -> Signal:
    """Cones of slope 1 for hats of slope y: error 1/4, in 9N - 5 parameters."""
    return total([relu(y - r) for y, r in zip(heights, distances, strict=True)])
