"""Adam in the eigenbasis of each matrix's gradient covariances (the SOAP method).

A context's entries are strongly correlated, which plain Adam crawls through. The steps run on the
device; the bases are renewed on the host between rounds, for all seeds at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

_MEMORY = 0.99
_LONGEST_SIDE = 32  # past this an eigendecomposition costs more than it gains
_ADAM = optax.scale_by_adam(b1=0.9, b2=_MEMORY, eps=1e-6)


class Side(NamedTuple):
    """The gradients' covariance along one side of a matrix, and the basis in use there."""

    covariance: Any
    basis: Any


class State(NamedTuple):
    """For one matrix, or a stack of them. A side that is None is not rotated."""

    adam: Any
    rows: Side | None
    columns: Side | None
    power: Any
    """A running sum of each entry's squared gradient, which pruning reads."""


def start(matrices: Any) -> State:
    """The state for `matrices`, whose first axis runs over seeds."""

    def side(size: int) -> Side | None:
        if not 1 < size <= _LONGEST_SIDE:
            return None
        zeros = np.zeros((*matrices.shape[:-2], size, size), np.float32)
        return Side(zeros, zeros + np.eye(size, dtype=np.float32))

    zeros = np.zeros_like(matrices)
    adam = optax.ScaleByAdamState(np.zeros(len(matrices), np.int32), zeros, zeros)
    return State(adam, side(matrices.shape[-2]), side(matrices.shape[-1]), zeros)


def direction(gradient: Any, state: State) -> tuple[Any, State]:
    """The direction to move against, for one seed."""
    adam, rows, columns, power = state
    left, right = (side and side.basis for side in (rows, columns))
    update, adam = _ADAM.update(_rotated(gradient, left, right), adam)
    update = _rotated(update, *(None if basis is None else basis.mT for basis in (left, right)))
    if rows:
        rows = Side(_MEMORY * rows.covariance + gradient @ gradient.mT, left)
    if columns:
        columns = Side(_MEMORY * columns.covariance + gradient.mT @ gradient, right)
    return update, State(adam, rows, columns, _MEMORY * power + gradient**2)


def normalised(gradients: list[Any]) -> list[Any]:
    """Gradients of length one, since the loss's scale swings with the batch. Zero if not finite."""
    length = optax.tree.norm(gradients) + 1e-12
    return jax.tree.map(lambda g: jnp.where(jnp.isfinite(length), g / length, 0), gradients)  # type: ignore[no-any-return]


def renewed(state: State) -> State:
    """The state in the covariances' present eigenbases, with Adam's moments carried over."""
    sides, turns = [], []
    for side in (state.rows, state.columns):
        basis = side and np.linalg.eigh(side.covariance).eigenvectors
        sides.append(side and Side(side.covariance, basis))
        turns.append(side and side.basis.mT @ basis)
    squares = (None if turn is None else turn**2 for turn in turns)
    mu, nu = _rotated(state.adam.mu, *turns), _rotated(state.adam.nu, *squares)
    return State(state.adam._replace(mu=mu, nu=nu), sides[0], sides[1], state.power)


def _rotated(matrix: Any, left: Any, right: Any) -> Any:
    matrix = matrix if left is None else left.mT @ matrix
    return matrix if right is None else matrix @ right
