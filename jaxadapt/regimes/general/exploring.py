"""A strategy for tasks that no table lists: a decision tree that reads each answer only roughly.

One exact answer singles out a sampled task, and says little about the true one. So a node only asks
whether an answer is high, low or on a plateau, and leaves the exact values to the predictor.
"""

import time
from collections import deque

import numpy as np

from jaxadapt.measure.grid import Indices
from jaxadapt.regimes.general.walk import Node
from jaxadapt.runtime.arguments import Floats

_ENSEMBLE = 24
"""A node with fewer tasks than this borrows their neighbours to judge a query."""
_SMALLEST = 4
_NOISE = 1e-9


def rough_tree(values: Floats, depth: int, deadline: float) -> Node:
    """`values` has a row for each sampled task and a column for each query."""
    root = Node(np.arange(len(values)))
    pending: deque[tuple[Node, list[int]]] = deque([(root, [])])
    while pending and time.monotonic() < deadline:
        node, asked = pending.popleft()
        node.query = _least_known(_ensemble(values, node.members), asked)
        parts = _bins(node.members, values[node.members, node.query])
        node.children = [Node(part) for part in parts]
        if len(asked) + 1 < depth:
            pending += [(child, [*asked, node.query]) for child in node.children]
    return root


def _ensemble(values: Floats, members: Indices) -> Floats:
    if len(members) >= _ENSEMBLE:
        return values[members]
    distances = np.square(values - values[members].mean(axis=0)).sum(axis=1)
    return values[np.union1d(members, np.argsort(distances)[:_ENSEMBLE])]


def _least_known(ensemble: Floats, asked: list[int]) -> int:
    """The query whose answer varies most, once all that earlier answers explain is taken out."""
    spread = ensemble - ensemble.mean(axis=0)
    basis, sizes, _ = np.linalg.svd(spread[:, asked], full_matrices=False)
    basis = basis[:, sizes > _NOISE * np.linalg.norm(spread)]
    variances = np.square(spread - basis @ (basis.T @ spread)).sum(axis=0)
    variances[asked] = -1
    return int(variances.argmax())


def _bins(members: Indices, answers: Floats) -> list[Indices]:
    """Cut on both sides of each plateau, or else at the median."""
    levels, level, counts = np.unique(answers, return_inverse=True, return_counts=True)
    if (plateau := counts >= max(len(members) / 8, 2)).any():
        bins = np.concatenate([[0], np.cumsum(plateau[1:] | plateau[:-1])])[level]
    else:
        bins = (answers > np.median(levels)) * (len(members) >= 2 * _SMALLEST)
    return [members[bins == number] for number in np.unique(bins)]
