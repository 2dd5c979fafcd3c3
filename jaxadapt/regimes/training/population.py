"""Learners of one shape from several seeds, and a round of their training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from time import monotonic
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.training import optimiser
from jaxadapt.regimes.training.model import CLAMP_COST, Blueprint, Parameters, allowance, pruned
from jaxadapt.regimes.training.scaling import ScaledFamily
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.compiling import compiled

ROUND = 25
"""The steps between two visits of the adversary."""


class Stage(NamedTuple):
    """The settings of one round."""

    rate: float
    half_width: float
    """Of the central differences, as a share of each side of the domain."""
    power: float
    """The p of the p-norm loss, which nears the worst case as it grows."""
    focus: float
    """The share of examples that are drawn where the error is."""
    pruned: float
    """The share of the pruning that is done."""

    @classmethod
    def at(cls, done: float) -> "Stage":
        """First the mean error of a blurred problem, at last the worst of the true one."""
        return cls(
            rate=0.04 * min(1, 0.25 + 40 * done, (1 - done) / 0.6),
            half_width=0.5 * 0.01**done,
            power=2 + 6 * done,
            focus=0.7 * min(1, 2 * done),
            pruned=min(1, max(0, (done - 0.2) / 0.45)),
        )


def shares_done(rounds: int, deadline: float = math.inf) -> Iterator[float]:
    """The share of the schedule behind each round. It hurries if it would miss the deadline."""
    yield 0.0
    start = monotonic()  # the first round compiled, which says nothing of the pace
    for index in range(1, rounds):
        now = monotonic()
        if now >= deadline:
            return
        yield max(index / rounds, (now - start) / (deadline - start))


_TASKS, _WITNESSES = 256, 32
_INPUTS, _FEWEST_INPUTS, _INPUT_ENTRIES = 32, 8, 512  # fewer inputs for a task if each is large


@dataclass(frozen=True, eq=False)
class Pool:
    """`tasks` (seeds, tasks, dim) and their `inputs` (seeds, tasks, inputs, dim), in unit cubes."""

    tasks: Floats
    inputs: Floats

    @classmethod
    def random(cls, rng: np.random.Generator, seeds: int, task_dim: int, dim: int) -> "Pool":
        """The same uniform sample for every seed, so that their errors compare."""
        count = min(_INPUTS, max(_FEWEST_INPUTS, _INPUT_ENTRIES // dim))
        tasks, inputs = rng.random((1, _TASKS, task_dim)), rng.random((1, _TASKS, count, dim))
        return cls(tasks.repeat(seeds, axis=0), inputs.repeat(seeds, axis=0))

    def successor(self, rng: np.random.Generator, errors: Any) -> "Pool":
        """The worst pairs, neighbours of theirs, and a new sample: one step of a random search."""
        seeds, _, task_dim = self.tasks.shape
        pool = Pool.random(rng, seeds, task_dim, self.inputs.shape[-1])
        seed = np.arange(seeds)[:, None]
        worst = np.argsort(-errors.max(axis=-1), kind="stable")[:, :_WITNESSES]
        tasks = self.tasks[seed, worst]
        x = self.inputs[seed, worst, errors[seed, worst].argmax(axis=-1)]

        pool.tasks[:, : 2 * _WITNESSES] = np.concatenate([tasks, _nudged(rng, tasks)], axis=1)
        half = self.inputs.shape[2] // 2
        around = np.tile(x[:, :, None], (1, 2, half, 1))
        pool.inputs[:, : 2 * _WITNESSES, :half] = _nudged(rng, around)
        pool.inputs[:, :_WITNESSES, 0] = x
        return pool


def draw(
    rng: np.random.Generator, errors: Any, focus: float, tasks: int, inputs: int
) -> tuple[Any, Any]:
    """Indices into a pool: `tasks` for each seed, and `inputs` for each of the pool's tasks.

    A share `focus` of them goes in proportion to the squared error, and the rest evenly.
    """
    chosen = _systematic(rng, errors.max(axis=-1), focus, tasks)
    return chosen[:, rng.permutation(tasks)], _systematic(rng, errors, focus, inputs)


def _systematic(rng: np.random.Generator, errors: Any, focus: float, count: int) -> Any:
    """`count` indices along the last axis, at evenly spaced points of their distribution."""
    size = errors.shape[-1]
    squares = np.square(errors, dtype=np.float64) + 1e-30
    shares = focus * squares / squares.sum(axis=-1, keepdims=True) + (1 - focus) / size
    reached = (count * shares.cumsum(axis=-1) + rng.random((*errors.shape[:-1], 1))).astype(int)
    reached[..., -1] = count
    repeats = np.diff(np.minimum(reached, count), prepend=0)
    indices = np.broadcast_to(np.arange(size), errors.shape)
    return np.repeat(indices.ravel(), repeats.ravel()).reshape(*errors.shape[:-1], count)


def _nudged(rng: np.random.Generator, points: Floats) -> Floats:
    """Random moves of every scale from 0.2 down to 0.002."""
    scales = 0.2 * 0.01 ** rng.random((*points.shape[1:-1], 1))
    return np.clip(points + scales * rng.normal(size=points.shape[1:]), 0, 1)


class Start(NamedTuple):
    """Scaled query points, and the largest half-width that their central differences may have."""

    points: Floats
    widest_blur: float = 1.0


def starts(
    rng: np.random.Generator, family: ScaledFamily, blueprint: Blueprint, seeds: int
) -> Iterator[Start]:
    shape = blueprint.dim, blueprint.queries

    def spread() -> Start:
        """A Latin hypercube."""
        strata = rng.permuted(np.indices(shape)[1], axis=1) + rng.random(shape)
        return Start(2 * strata.T / max(blueprint.queries, 1) - 1)

    def central() -> Start:
        """Close together, for queries that must learn to fan out."""
        return Start(spread().points / 10)

    def telling() -> Start:
        """On narrow features that every task has in one place. A wide blur would lose them."""
        return Start(family.telling_points(rng, blueprint.queries), widest_blur=0.01)

    turns = (central, spread, central, spread, telling, spread)
    for kind in islice(cycle(turns if blueprint.query_map else (spread, telling, spread)), seeds):
        yield kind()


_QUERY_RATE = 0.3  # the predictor has to keep up with the queries


class Seeds(NamedTuple):
    """What differs between seeds, stacked on a first axis."""

    parameters: Parameters
    states: Any
    masks: Parameters
    widest_blur: Any
    tasks: Any
    inputs: Any
    batches: Any
    """For each step, indices into `tasks` and `inputs`."""


@compiled
def pool_errors(
    blueprint: Blueprint, family: ScaledFamily, parameters: Parameters, tasks: Any, inputs: Any
) -> Any:
    """Every seed's scaled errors on its own tasks and inputs."""
    return jax.vmap(blueprint.errors, (0, None, 0, 0))(parameters, family, tasks, inputs)


@compiled
def descend(blueprint: Blueprint, family: ScaledFamily, stage: Stage, axes: Any, own: Seeds) -> Any:
    """Every seed's parameters and optimiser states after a round, which blurs along `axes`."""

    def loss(parameters: Parameters, tasks: Any, inputs: Any, blur: Any) -> Any:
        errors = blueprint.errors(parameters, family, tasks, inputs, blur)
        # This has the p-norm's gradient but for its length, and cannot overflow.
        fixed = jax.lax.stop_gradient(errors)
        return ((fixed / (fixed.max() + 1e-30)) ** (stage.power - 1) * errors).sum()

    def one_seed(seed: Seeds) -> Any:
        parameters, states, masks, widest_blur, tasks, inputs, batches = seed
        structure: Any = jax.tree.structure(parameters)
        half_width = jnp.minimum(widest_blur, stage.half_width)
        pace = _QUERY_RATE * half_width / stage.half_width  # short sight, short steps
        shares = Parameters(pace, [pace] * len(masks.maps), [1] * len(masks.predictor))
        rates = jax.tree.map(lambda mask, share: -stage.rate * share * mask, masks, shares)

        def step(carry: tuple[Parameters, Any], scanned: tuple[Any, Any]) -> tuple[Any, None]:
            (parameters, states), (batch, axes) = carry, scanned
            gradients = jax.grad(loss)(parameters, tasks[batch], inputs[batch], (half_width, axes))
            gradients = optimiser.normalised(jax.tree.map(jnp.multiply, gradients, masks))
            pairs = structure.flatten_up_to(jax.tree.map(optimiser.direction, gradients, states))
            directions, states = map(structure.unflatten, zip(*pairs, strict=True))
            updates = jax.tree.map(jnp.multiply, rates, directions)
            return (optax.apply_updates(parameters, updates), states), None

        return jax.lax.scan(step, (parameters, states), (batches, axes))[0]

    return jax.vmap(one_seed)(own)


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
            Problem.of(self.family, learner).witness(pair)  # raises, unless only float32 failed
            errors = np.where(finite, errors, np.finfo(np.float32).max)
        self.pool = self.pool.successor(self.rng, errors)
        return tasks, inputs, errors


def _stacked(members: list[Parameters]) -> Parameters:
    stacked: Parameters = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return stacked
