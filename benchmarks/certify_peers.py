"""Two other ways to bound a ReLU network's maximum, under one plain branch and bound.

Neither accounts for rounding. This file needs only NumPy and the peer, so it also runs in an
environment without jaxadapt.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Layers = list[tuple[Any, Any]]
Bounder = Callable[[Any, Any], Any]
"""From the ends of a batch of boxes to an upper bound on the network's output in each."""

BATCH = 256


class Outcome(NamedTuple):
    lower: float
    upper: float
    boxes: int


def torch_crown(layers: Layers) -> Bounder:
    """CROWN: every layer's bounds by substitution back to the input, with the adaptive slope."""
    import torch

    tensors = [(torch.tensor(weights), torch.tensor(bias)) for weights, bias in layers]

    def bound(lo: Any, hi: Any) -> Any:
        centre, radius = (torch.tensor(x / 2)[..., None] for x in (hi + lo, hi - lo))
        lines: list[tuple[Any, Any, Any]] = []
        for depth, (weights, bias) in enumerate(tensors):
            rows, offset = torch.cat([weights, -weights]), torch.cat([bias, -bias])[:, None]
            for (w, b), (above, lift, below) in zip(
                tensors[:depth][::-1], lines[::-1], strict=True
            ):
                offset = offset + rows.clamp(min=0) @ lift.mT
                rows = rows * torch.where(rows > 0, above, below)
                offset, rows = offset + rows @ b[:, None], rows @ w
            top, negated = (rows @ centre + rows.abs() @ radius + offset).mT.chunk(2, dim=-1)
            rise, fall = top.clamp(min=0), negated.clamp(min=0)
            slope = rise / (rise + fall).clamp(min=1e-300)
            lines.append((slope, slope * fall, (rise > fall).double()))
        return top[:, 0, 0].numpy()

    return bound


def immrax_crown(layers: Layers) -> Bounder:
    """immrax's `crown`, compiled once for a full batch."""
    import immrax  # type: ignore[import-not-found]
    import jax

    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]

    def network(x: Any) -> Any:  # immrax takes the matrix on the left only
        for depth, (weights, bias) in enumerate(layers):
            x = jax.numpy.asarray(weights) @ (jax.nn.relu(x) if depth else x) + bias
        return x

    def one(lo: Any, hi: Any) -> Any:
        box = immrax.interval(lo, hi)
        return immrax.crown(network)(box)(box).upper[0]

    batched = jax.jit(jax.vmap(one))

    def bound(lo: Any, hi: Any) -> Any:
        padded = (np.resize(end, (BATCH, end.shape[1])) for end in (lo, hi))
        return np.asarray(batched(*padded))[: len(lo)]

    return bound


PEERS = {"torch": torch_crown, "immrax": immrax_crown}


def forward(layers: Layers, x: Any) -> Any:
    for depth, (weights, bias) in enumerate(layers):
        x = (np.maximum(x, 0) if depth else x) @ weights.T + bias
    return x


def maximum(
    bound: Bounder, layers: Layers, lo: Any, hi: Any, tol: float, seconds: float
) -> Outcome:
    """Best first, halving the edge that is widest when weighted by the first layer's norms."""
    deadline, rng = time.monotonic() + seconds, np.random.default_rng(0)
    norms = abs(layers[0][0]).sum(axis=0)
    lower = forward(layers, rng.uniform(lo, hi, (1024, len(lo)))).max()
    ends = np.array([[lo], [hi]])
    uppers, boxes, settled = bound(*ends), 1, lower
    while len(uppers) and time.monotonic() < deadline:
        order = np.argpartition(-uppers, min(BATCH // 2, len(uppers)) - 1)
        chosen, rest = order[: BATCH // 2], order[BATCH // 2 :]
        left, right, rows = ends[:, chosen], ends[:, chosen], np.arange(len(chosen))
        edge = ((left[1] - left[0]) * norms).argmax(axis=1)
        left[1, rows, edge] = right[0, rows, edge] = left[:, rows, edge].mean(axis=0)
        halves = np.concatenate([left, right], axis=1)
        corners = np.where(rng.random(halves[0].shape) < 0.5, *halves)
        lower = max(lower, forward(layers, np.vstack([halves.mean(axis=0), corners])).max())
        found = np.minimum(bound(*halves), np.tile(uppers[chosen], 2))
        ends, uppers = np.hstack([ends[:, rest], halves]), np.append(uppers[rest], found)
        keep, boxes = uppers > lower + tol, boxes + len(found)
        settled = max(settled, uppers[~keep].max(initial=-np.inf))
        ends, uppers = ends[:, keep], uppers[keep]
    return Outcome(float(lower), float(uppers.max(initial=settled)), boxes)
