"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

A context's entries are strongly correlated, which slows plain Adam. The `optimisers` part of
benchmarks/training.py compares it with optax's. The steps run on the device. `refreshed` finds the
bases on the host between rounds, which keeps batched LAPACK out of compiled code.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxadapt.runtime.arguments import PyTree

DECAY = 0.99
_LONGEST_SIDE = 32  # past this an eigendecomposition costs more than it gains
_ADAM = optax.scale_by_adam(b1=0.9, b2=DECAY, eps=1e-6)


class _State(NamedTuple):
    """For one matrix, or a stack of them. Each list is (rows, columns), with None if unrotated."""

    adam: optax.ScaleByAdamState
    covariances: list[Any]
    bases: list[Any]


def _init(matrix: np.ndarray) -> _State:
    bases = [
        np.tile(np.eye(n, dtype=np.float32), (*matrix.shape[:-2], 1, 1))
        if 1 < n <= _LONGEST_SIDE
        else None
        for n in matrix.shape[-2:]
    ]
    adam = optax.ScaleByAdamState(np.int32(0), np.zeros_like(matrix), np.zeros_like(matrix))
    return _State(adam, jax.tree.map(np.zeros_like, bases), bases)


def _update(gradients: PyTree, states: PyTree, parameters: PyTree = None) -> tuple[PyTree, PyTree]:
    def update(gradient: jax.Array, state: _State) -> tuple[jax.Array, _State]:
        direction, adam = _ADAM.update(_rotated(gradient, state.bases), state.adam)
        covariances = [
            None if old is None else DECAY * old + side @ side.mT
            for old, side in zip(state.covariances, (gradient, gradient.mT), strict=True)
        ]
        inverses = jax.tree.map(lambda basis: basis.mT, state.bases)
        return _rotated(direction, inverses), _State(adam, covariances, state.bases)

    structure: Any = jax.tree.structure(gradients)
    pairs = structure.flatten_up_to(jax.tree.map(update, gradients, states))
    directions, states = map(structure.unflatten, zip(*pairs, strict=True))
    return directions, states


SOAP = optax.GradientTransformation(lambda matrices: jax.tree.map(_init, matrices), _update)


def refreshed(states: PyTree) -> PyTree:
    """SOAP's states in their covariances' present eigenbases, with Adam's moments carried over."""

    def is_soap(node: object) -> bool:
        return isinstance(node, _State)

    def refresh(state: _State) -> _State:
        bases = jax.tree.map(lambda matrix: np.linalg.eigh(matrix).eigenvectors, state.covariances)
        turns = jax.tree.map(lambda old, new: old.mT @ new, state.bases, bases)
        mu = _rotated(state.adam.mu, turns)
        nu = _rotated(state.adam.nu, jax.tree.map(np.square, turns))
        return _State(state.adam._replace(mu=mu, nu=nu), state.covariances, bases)

    return jax.tree.map(lambda s: refresh(s) if is_soap(s) else s, states, is_leaf=is_soap)


def _rotated(matrix: Any, bases: list[Any]) -> Any:
    left, right = bases
    matrix = matrix if left is None else left.mT @ matrix
    return matrix if right is None else matrix @ right
