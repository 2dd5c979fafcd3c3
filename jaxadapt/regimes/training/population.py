"""Learners of one shape from several seeds, trained side by side under `vmap`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.witness import confirm
from jaxadapt.regimes.training import optimiser
from jaxadapt.regimes.training.adversary import Pool, draw
from jaxadapt.regimes.training.blueprint import CLAMP_COST, Blueprint, Parameters
from jaxadapt.regimes.training.pruning import allowance, pruned
from jaxadapt.regimes.training.scaled import ScaledFamily
from jaxadapt.regimes.training.schedule import ROUND, Stage
from jaxadapt.runtime.compiling import compiled

_BATCH_TASKS, _BATCH_INPUTS = 64, 8
_BLURRED_AXES = 8
_QUERY_RATE = 0.3  # the predictor has to keep up with the queries
_FINAL_SURVEYS = 12


class Finalist(NamedTuple):
    """A trained learner, and the largest error that training found for it."""

    learner: Learner
    error: float


class Population:
    """The state of one training run. Its methods need float64 active."""

    def __init__(
        self,
        family: Family,
        scaled: ScaledFamily,
        blueprint: Blueprint,
        weights: int,
        seeds: int,
        rng: np.random.Generator,
    ) -> None:
        self.family, self.scaled, self.blueprint = family, scaled, blueprint
        self.weights, self.rng = weights, rng
        # Some families want queries that fan out from the middle, and some want them far apart.
        spreads = np.resize([0.1, 1.0] if blueprint.query_map else [1.0], seeds)
        self.parameters = _stacked([blueprint.initial(rng, spread) for spread in spreads])
        self.masks = _stacked([blueprint.masks()] * seeds)
        self.states = jax.tree.map(optimiser.start, self.parameters)
        self.pool = Pool.random(rng, seeds, scaled.tasks.dim, blueprint.dim)

    def advance(self, stage: Stage) -> None:
        """One round: prune, find the errors, then descend on examples drawn toward them."""
        self._prune(stage.pruned)
        tasks, inputs, errors = self._survey()
        chosen, at = draw(self.rng, errors, stage.focus, ROUND * _BATCH_TASKS, _BATCH_INPUTS)
        inputs = np.take_along_axis(inputs, at[..., None], axis=2)
        axes = self.rng.permuted(np.tile(np.arange(self.blueprint.dim), (ROUND, 1)), axis=1)
        batches = chosen.reshape(-1, ROUND, _BATCH_TASKS)
        settings = np.array([stage.rate, stage.half_width, stage.power], np.float32)
        own = self.parameters, self.states, self.masks, tasks, inputs, batches
        parameters, states = jax.device_get(
            _descend(self.blueprint, self.scaled, settings, axes[:, :_BLURRED_AXES], own)
        )
        self.parameters = parameters._replace(opening=parameters.opening.clip(-1, 1))
        self.states = jax.tree.map(lambda _, state: optimiser.renewed(state), parameters, states)

    def best(self) -> Finalist:
        """The seed whose worst error is smallest after a last search, within the budget."""
        self._prune(1.0)
        for _ in range(_FINAL_SURVEYS):
            tasks, inputs, errors = self._survey()
        worst = errors.max(axis=(1, 2))
        winner, error = self._member(int(worst.argmin())), float(worst.min())

        # With a zero predictor the learner answers the middle of the range, which errs by 1 in
        # scaled units, or by more if the sampled range was short. That is the one to beat.
        silent = self.parameters._replace(predictor=[0 * m for m in self.parameters.predictor])
        extremes = np.asarray(_errors(self.blueprint, self.scaled, silent, tasks, inputs))
        if error >= (baseline := max(float(extremes.max()), float(self.scaled.y.radius.any()))):
            winner.predictor[:], error = map(np.zeros_like, winner.predictor), baseline
        learner = self.blueprint.export(winner, self.scaled)
        return Finalist(learner, error * self.scaled.y.radius.item())

    def _member(self, seed: int) -> Parameters:
        member: Parameters = jax.tree.map(lambda leaf: leaf[seed].copy(), self.parameters)
        return member

    def _survey(self) -> tuple[Any, Any, Any]:
        """The pool's rows and every seed's errors on them. The pool then moves on."""
        tasks = self.scaled.tasks.from_unit(self.pool.tasks)
        inputs = self.scaled.domain.from_unit(self.pool.inputs)
        errors = np.asarray(_errors(self.blueprint, self.scaled, self.parameters, tasks, inputs))
        if not (finite := np.isfinite(errors)).all():
            seed, task, x = np.argwhere(~finite)[0]
            learner = self.blueprint.export(self._member(seed), self.scaled)
            pair = np.concatenate([tasks[seed, task], inputs[seed, task, x]])
            confirm(Problem.of(self.family, learner), pair)  # raises, unless only float32 failed
            errors = np.where(finite, errors, np.finfo(np.float32).max)
        self.pool = self.pool.successor(self.rng, errors)
        return tasks, inputs, errors

    def _prune(self, share: float) -> None:
        if share == 0:
            return
        full = self.blueprint.masks()
        # The second-order estimate of what the loss gains when an entry is set to zero.
        saliences = jax.tree.map(lambda w, state: w**2 * state.power, self.parameters, self.states)
        budgets = {
            "predictor": self.weights,
            "maps": self.weights - CLAMP_COST * self.blueprint.dim,
        }
        for part, budget in budgets.items():
            if masks := getattr(self.masks, part):
                allowed = allowance(getattr(full, part), budget, share)
                masks[:] = pruned(masks, getattr(saliences, part), allowed)
        self.parameters = jax.tree.map(np.multiply, self.parameters, self.masks)


def _stacked(members: list[Parameters]) -> Parameters:
    stacked: Parameters = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return stacked


@partial(compiled, static=("blueprint",))
def _errors(
    blueprint: Blueprint, family: ScaledFamily, parameters: Parameters, tasks: Any, inputs: Any
) -> Any:
    return jax.vmap(blueprint.errors, (0, None, 0, 0))(parameters, family, tasks, inputs)


@partial(compiled, static=("blueprint",))
def _descend(blueprint: Blueprint, family: ScaledFamily, settings: Any, axes: Any, own: Any) -> Any:
    """A round of steps. `own` holds what differs between seeds, on a first axis."""
    rate, half_width, power = settings

    def loss(parameters: Parameters, tasks: Any, inputs: Any, axes: Any) -> Any:
        errors = blueprint.errors(parameters, family, tasks, inputs, (half_width, axes))
        # This has the p-norm's gradient but for its length, and cannot overflow.
        fixed = jax.lax.stop_gradient(errors)
        return ((fixed / (fixed.max() + 1e-30)) ** (power - 1) * errors).sum()

    def one_seed(
        parameters: Parameters, states: Any, masks: Any, tasks: Any, inputs: Any, batches: Any
    ) -> Any:
        structure: Any = jax.tree.structure(parameters)
        shares = Parameters(
            _QUERY_RATE, [_QUERY_RATE] * len(masks.maps), [1] * len(masks.predictor)
        )
        rates = jax.tree.map(lambda mask, share: -rate * share * mask, masks, shares)

        def step(carry: tuple[Parameters, Any], scanned: tuple[Any, Any]) -> tuple[Any, None]:
            (parameters, states), (batch, axes) = carry, scanned
            gradients = jax.grad(loss)(parameters, tasks[batch], inputs[batch], axes)
            gradients = optimiser.normalised(jax.tree.map(jnp.multiply, gradients, masks))
            pairs = structure.flatten_up_to(jax.tree.map(optimiser.direction, gradients, states))
            directions, states = map(structure.unflatten, zip(*pairs, strict=True))
            updates = jax.tree.map(jnp.multiply, rates, directions)
            return (optax.apply_updates(parameters, updates), states), None

        return jax.lax.scan(step, (parameters, states), (batches, axes))[0]

    return jax.vmap(one_seed)(*own)
