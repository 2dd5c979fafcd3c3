"""Bringing a network that starts too large down to its budget."""

from typing import Any

import numpy as np

from jaxadapt.regimes.training.networks import Mask


def pruned(masks: list[Mask], saliences: list[Any], allowed: Any) -> list[Mask]:
    """Keep the `allowed` most salient entries of each network; leading axes run over networks.

    Biases always stay, because returning to the family's units can make any of them non-zero.
    """
    scores = []
    for mask, salience in zip(masks, saliences, strict=True):
        score = np.array(salience)
        score[..., -1] = np.inf
        scores.append(np.where(mask, score, -1).reshape(*mask.shape[:-2], -1))
    ranks = np.argsort(np.argsort(-np.concatenate(scores, -1), kind="stable"), kind="stable")
    kept = ranks < np.asarray(allowed)[..., None]
    parts = np.split(kept, np.cumsum([score.shape[-1] for score in scores[:-1]]), axis=-1)
    return [mask & part.reshape(mask.shape) for mask, part in zip(masks, parts, strict=True)]


def allowance(masks: list[Mask], budget: int, share: float) -> Any:
    """How many of the entries in `masks` may remain once `share` of the pruning is done.

    It falls fastest at first, while there is most to spare.
    """
    full = sum(mask.sum(axis=(-2, -1)) for mask in masks)
    return np.floor(np.minimum(full, budget) + np.maximum(full - budget, 0) * (1 - share) ** 3)
