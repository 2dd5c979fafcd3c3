"""Learners of one shape from several seeds, and what happens to them between rounds."""

from time import monotonic
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.witness import confirm
from jaxadapt.regimes.training import optimiser
from jaxadapt.regimes.training.adversary import Pool, draw
from jaxadapt.regimes.training.blueprint import CLAMP_COST, Blueprint, Parameters
from jaxadapt.regimes.training.descent import Seeds, descend, pool_errors
from jaxadapt.regimes.training.pruning import allowance, pruned
from jaxadapt.regimes.training.scaled import ScaledFamily
from jaxadapt.regimes.training.schedule import ROUND, Stage
from jaxadapt.regimes.training.starts import starts

_BATCH_TASKS, _BATCH_INPUTS = 64, 8
_BLURRED_AXES = 8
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
        planned = list(starts(rng, scaled, blueprint, seeds))
        self.parameters = _stacked([blueprint.initial(rng, start.points) for start in planned])
        self.blurs = np.array([start.widest_blur for start in planned], np.float32)
        self.masks = _stacked([blueprint.masks()] * seeds)
        self.states = jax.tree.map(optimiser.start, self.parameters)
        self.pool = Pool.random(rng, seeds, scaled.tasks.dim, blueprint.dim)

    def advance(self, stage: Stage) -> None:
        """One round: prune, find the errors, then descend on examples drawn toward them."""
        self.prune(stage.pruned)
        tasks, inputs, errors = self._survey()
        chosen, at = draw(self.rng, errors, stage.focus, ROUND * _BATCH_TASKS, _BATCH_INPUTS)
        inputs = np.take_along_axis(inputs, at[..., None], axis=2)
        axes = self.rng.permuted(np.tile(np.arange(self.blueprint.dim), (ROUND, 1)), axis=1)
        batches = chosen.reshape(-1, ROUND, _BATCH_TASKS)
        settings = jax.tree.map(np.float32, stage)
        own = Seeds(self.parameters, self.states, self.masks, self.blurs, tasks, inputs, batches)
        parameters, states = jax.device_get(
            descend(self.blueprint, self.scaled, settings, axes[:, :_BLURRED_AXES], own)
        )
        self.parameters = parameters._replace(opening=parameters.opening.clip(-1, 1))
        self.states = jax.tree.map(lambda _, state: optimiser.renewed(state), parameters, states)

    def finalists(self, deadline: float) -> tuple[Finalist, Finalist]:
        """End the run with its best seed, and the constant at the middle of the range."""
        self.prune(1.0)
        for _ in range(_FINAL_SURVEYS):
            tasks, inputs, errors = self._survey()
            if monotonic() > deadline:
                break
        worst = errors.max(axis=(1, 2))

        def finalist(error: float) -> Finalist:
            learner = self.blueprint.export(self.member(int(worst.argmin())), self.scaled)
            return Finalist(learner, float(error) * self.scaled.y.radius.item())

        best = finalist(worst.min())
        # In scaled units the constant is 0 and errs by 1, or more if the sampled range was short.
        self.parameters.predictor[:] = map(np.zeros_like, self.parameters.predictor)
        errors = pool_errors(self.blueprint, self.scaled, self.parameters, tasks, inputs)
        return best, finalist(np.max(np.asarray(errors), initial=1))

    def member(self, seed: int) -> Parameters:
        """A copy of one seed's parameters."""
        member: Parameters = jax.tree.map(lambda leaf: leaf[seed].copy(), self.parameters)
        return member

    def prune(self, share: float) -> None:
        """Go `share` of the way from the full networks to the budget."""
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

    def _survey(self) -> tuple[Any, Any, Any]:
        """The pool's rows and every seed's errors on them. The pool then moves on."""
        tasks = self.scaled.tasks.from_unit(self.pool.tasks)
        inputs = self.scaled.domain.from_unit(self.pool.inputs)
        errors = np.asarray(
            pool_errors(self.blueprint, self.scaled, self.parameters, tasks, inputs)
        )
        if not (finite := np.isfinite(errors)).all():
            seed, task, x = np.argwhere(~finite)[0]
            learner = self.blueprint.export(self.member(seed), self.scaled)
            pair = np.concatenate([tasks[seed, task], inputs[seed, task, x]])
            confirm(Problem.of(self.family, learner), pair)  # raises, unless only float32 failed
            errors = np.where(finite, errors, np.finfo(np.float32).max)
        self.pool = self.pool.successor(self.rng, errors)
        return tasks, inputs, errors


def _stacked(members: list[Parameters]) -> Parameters:
    stacked: Parameters = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return stacked
