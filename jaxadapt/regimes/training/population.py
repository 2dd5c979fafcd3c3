"""Adversarial training of one architecture from several seeds, with gradual pruning."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.training.model import Architecture, Parameters
from jaxadapt.regimes.training.optimiser import DECAY, SOAP, refreshed
from jaxadapt.regimes.training.scaling import ScaledFamily, Stencil
from jaxadapt.runtime.arguments import Floats, Indices, PyTree
from jaxadapt.runtime.clock import out_of_time, require_time
from jaxadapt.runtime.compiling import compiled
from jaxadapt.solvers.sampling import random_unit

ROUND = 25
"""The gradient steps between two steps of the adversary."""
OPTIMISER, PEAK_RATE = SOAP, 0.04

_TASKS, _HARD_TASKS = 256, 32
_INPUTS, _FEWEST_INPUTS, _INPUT_ENTRIES = 32, 8, 512  # fewer inputs for a task if each is large
_BATCH_TASKS, _BATCH_INPUTS = 64, 8
_STENCIL_AXES = 8
_QUERY_RATE = 0.3  # the predictor has to keep up with the queries
_CHECKPOINT_ROUNDS = 8
_FINAL_EVALUATIONS = 12


class Hyperparameters(NamedTuple):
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
    def at(cls, done: float) -> "Hyperparameters":
        """A continuation from the mean error of a smoothed problem to the worst of the true one."""
        return cls(
            rate=PEAK_RATE * min(1, 0.25 + 40 * done, (1 - done) / 0.6),
            half_width=0.5 * 0.01**done,
            power=2 + 6 * done,
            focus=0.7 * min(1, 2 * done),
            pruned=min(1, max(0, (done - 0.2) / 0.45)),
        )


@dataclass(frozen=True, eq=False)
class Examples:
    """`tasks` (seeds, tasks, dim) and their `inputs` (seeds, tasks, inputs, dim), in unit cubes."""

    tasks: Floats
    inputs: Floats

    @classmethod
    def random(cls, rng: np.random.Generator, seeds: int, task_dim: int, dim: int) -> "Examples":
        """The same sample for every seed, so that their errors compare."""
        count = min(_INPUTS, max(_FEWEST_INPUTS, _INPUT_ENTRIES // dim))
        samples = random_unit(rng, 1, _TASKS, task_dim), random_unit(rng, 1, _TASKS, count, dim)
        return cls(*(sample.repeat(seeds, axis=0) for sample in samples))

    def mined(self, rng: np.random.Generator, errors: np.ndarray) -> "Examples":
        """Hard example mining: the worst pairs, random neighbours of theirs, and a new sample."""
        seeds, _, task_dim = self.tasks.shape
        new = Examples.random(rng, seeds, task_dim, self.inputs.shape[-1])
        seed = np.arange(seeds)[:, None]
        worst = np.argsort(-errors.max(axis=-1), kind="stable")[:, :_HARD_TASKS]
        tasks = self.tasks[seed, worst]
        x = self.inputs[seed, worst, errors[seed, worst].argmax(axis=-1)]

        new.tasks[:, : 2 * _HARD_TASKS] = np.concatenate([tasks, _perturbed(rng, tasks)], axis=1)
        half = self.inputs.shape[2] // 2
        around = np.tile(x[:, :, None], (1, 2, half, 1))
        new.inputs[:, : 2 * _HARD_TASKS, :half] = _perturbed(rng, around)
        new.inputs[:, :_HARD_TASKS, 0] = x
        return new


def _perturbed(rng: np.random.Generator, points: Floats) -> Floats:
    """Gaussian moves whose scales are log-uniform from 0.002 to 0.2."""
    scales = 0.2 * 0.01 ** rng.random((*points.shape[1:-1], 1))
    return np.clip(points + scales * rng.normal(size=points.shape[1:]), 0, 1)


def resampled(rng: np.random.Generator, errors: np.ndarray, focus: float, count: int) -> Indices:
    """Systematic resampling of `count` indices along the last axis.

    A share `focus` of them goes in proportion to the squared error, and the rest evenly.
    """
    size = errors.shape[-1]
    squares = np.square(errors, dtype=np.float64) + 1e-30
    shares = focus * squares / squares.sum(axis=-1, keepdims=True) + (1 - focus) / size
    reached = (count * shares.cumsum(axis=-1) + rng.random((*errors.shape[:-1], 1))).astype(int)
    reached[..., -1] = count
    repeats = np.diff(np.minimum(reached, count), prepend=0)
    indices = np.broadcast_to(np.arange(size), errors.shape)
    return np.repeat(indices.ravel(), repeats.ravel()).reshape(*errors.shape[:-1], count)


def _starts(
    rng: np.random.Generator, family: ScaledFamily, architecture: Architecture, seeds: int
) -> Iterator[tuple[Floats, float]]:
    """For each seed, scaled query points and the largest half-width of their stencils."""
    from scipy.stats import qmc  # slow to import, and `compare` may never train

    kinds = ["spread", "informative", "spread"]
    if architecture.query_map:  # an agent's queries may also start together and learn to fan out
        kinds = ["central", "spread", "central", *kinds]
    for kind in islice(cycle(kinds), seeds):
        if kind == "informative" and not out_of_time():
            # These sit on narrow features, which a wide stencil would step over.
            yield family.informative_points(rng, architecture.queries), 0.01
        else:
            unit = qmc.LatinHypercube(architecture.dim, rng=rng).random(architecture.queries)
            yield (2 * unit - 1) / (10 if kind == "central" else 1), 1.0


class State(NamedTuple):
    """What a round changes, stacked over the seeds."""

    parameters: Parameters
    optimiser: PyTree
    fisher: Parameters
    """A running sum of squared gradients: the diagonal of the empirical Fisher information."""


@compiled
def population_errors(
    architecture: Architecture, family: ScaledFamily, parameters: Parameters, examples: PyTree
) -> Array:
    """Every seed's scaled errors on its own tasks and inputs."""
    return jax.vmap(architecture.errors, (0, None, 0, 0))(parameters, family, *examples)


@compiled
def _descend(
    architecture: Architecture,
    family: ScaledFamily,
    hyper: Hyperparameters,
    axes: Indices,
    *per_seed: PyTree,
) -> State:
    """A round of steps for every seed. Each step takes central differences along its `axes`."""

    def loss(parameters: Parameters, tasks: Array, inputs: Array, stencil: Stencil) -> Array:
        errors = architecture.errors(parameters, family, tasks, inputs, stencil)
        # This has the p-norm's gradient but for its length, and cannot overflow.
        fixed = jax.lax.stop_gradient(errors)
        return ((fixed / (fixed.max() + 1e-30)) ** (hyper.power - 1) * errors).sum()

    def one_seed(
        state: State, masks: Parameters, widest: Array, tasks: Array, inputs: Array, batches: Array
    ) -> State:
        half_width = jnp.minimum(widest, hyper.half_width)
        # A slope holds only within its stencil, so a narrower one takes shorter steps.
        pace = _QUERY_RATE * half_width / hyper.half_width
        shares = Parameters(pace, [pace] * len(masks.maps), [1] * len(masks.predictor))
        rates = jax.tree.map(lambda mask, share: -hyper.rate * share * mask, masks, shares)

        def step(state: State, scanned: tuple[Array, Array]) -> tuple[State, None]:
            batch, stencil = scanned[0], Stencil(half_width, scanned[1])
            gradients = jax.grad(loss)(state.parameters, tasks[batch], inputs[batch], stencil)
            gradients = _normalised(jax.tree.map(jnp.multiply, gradients, masks))
            directions, optimiser = OPTIMISER.update(gradients, state.optimiser)
            updates = jax.tree.map(jnp.multiply, rates, directions)
            fisher = jax.tree.map(lambda old, g: DECAY * old + g**2, state.fisher, gradients)
            return State(optax.apply_updates(state.parameters, updates), optimiser, fisher), None

        return jax.lax.scan(step, state, (batches, jnp.asarray(axes)))[0]

    return jax.vmap(one_seed)(*per_seed)


def _normalised(gradients: PyTree) -> PyTree:
    """Gradients of length one, since the loss's scale swings with the batch. Zero if not finite."""
    length = optax.tree.norm(gradients) + 1e-12
    return jax.tree.map(lambda g: jnp.where(jnp.isfinite(length), g / length, 0), gradients)


class Candidate(NamedTuple):
    """A learner within its budget, and the largest error that training found for it."""

    learner: Learner
    error: float


class Population:
    """One training run. Its methods need float64 active, and raise `OutOfTime` past the deadline.

    `best` and `constant`, which predicts the midrange, may be read at any time, from any thread.
    """

    def __init__(
        self,
        family: Family,
        scaled: ScaledFamily,
        architecture: Architecture,
        weights: int,
        seeds: int,
        rng: np.random.Generator,
    ) -> None:
        self.family, self.scaled, self.architecture = family, scaled, architecture
        self.weights, self.rng = weights, rng
        points, widest = zip(*_starts(rng, scaled, architecture, seeds), strict=True)
        self.widest = np.array(widest, np.float32)
        members = [architecture.initial(rng, start) for start in points]
        self.state: State = _stacked(
            [State(one, OPTIMISER.init(one), jax.tree.map(np.zeros_like, one)) for one in members]
        )
        self.masks: Parameters = _stacked([architecture.masks()] * seeds)
        self.examples = Examples.random(rng, seeds, scaled.tasks.dim, architecture.dim)
        self.best = self.constant = self.candidate(_constant(self.pruned(1)[0]), 0, 1)

    def advance(self, index: int, rounds: int) -> None:
        """One round: prune, find the errors, then descend on examples drawn toward them."""
        hyper, rng = Hyperparameters.at(index / rounds), self.rng
        parameters = self.state.parameters
        if hyper.pruned:
            parameters, self.masks = self.pruned(hyper.pruned)
        (tasks, inputs), errors = self._attack(parameters)

        chosen = resampled(rng, errors.max(axis=-1), hyper.focus, ROUND * _BATCH_TASKS)
        batches = chosen[:, rng.permutation(chosen.shape[1])].reshape(-1, ROUND, _BATCH_TASKS)
        at = resampled(rng, errors, hyper.focus, _BATCH_INPUTS)
        inputs = np.take_along_axis(inputs, at[..., None], axis=2)
        axes = rng.permuted(np.tile(np.arange(self.architecture.dim), (ROUND, 1)), axis=1)
        shared = jax.tree.map(np.float32, hyper), axes[:, :_STENCIL_AXES]
        state = self.state._replace(parameters=parameters)
        per_seed = state, self.masks, self.widest, tasks, inputs, batches
        require_time()
        state = jax.device_get(_descend(self.architecture, self.scaled, *shared, *per_seed))
        parameters = state.parameters._replace(opening=state.parameters.opening.clip(-1, 1))
        self.state = State(parameters, refreshed(state.optimiser), state.fisher)
        if index % _CHECKPOINT_ROUNDS == 0:
            self._checkpoint()

    def finish(self) -> None:
        """Make `best` the final iterate of the seed that stands up best to a longer attack."""
        parameters = self.pruned(1)[0]
        for _ in range(_FINAL_EVALUATIONS):
            examples, errors = self._attack(parameters)
        worst = errors.max(axis=(1, 2))
        self.best = self.candidate(parameters, seed := int(worst.argmin()), worst.min())
        # In scaled units the constant is 0 and errs by 1, or more if the sampled range was short.
        error = self._errors(constant := _constant(parameters), examples).max(initial=1)
        self.constant = self.candidate(constant, seed, error)

    def candidate(self, parameters: Parameters, seed: int, scaled_error: float) -> Candidate:
        """One seed's learner and its error, in the family's own units."""
        member = jax.tree.map(lambda leaf: leaf[seed], parameters)
        error = float(scaled_error) * self.scaled.y.radius.item()
        return Candidate(self.architecture.export(member, self.scaled), error)

    def pruned(self, share: float) -> tuple[Parameters, Parameters]:
        """The parameters and their masks, `share` of the way from full networks to the budget."""
        parameters, _, fisher = self.state
        # Optimal Brain Damage: the second-order estimate of the loss from zeroing an entry.
        saliences = jax.tree.map(lambda w, curvature: w**2 * curvature, parameters, fisher)
        masks = self.architecture.pruned(self.masks, saliences, self.weights, share)
        return jax.tree.map(np.multiply, parameters, masks), masks

    def _checkpoint(self) -> None:
        """Keep the best pruned copy so far, for a run that is cut short. It changes no step."""
        parameters = self.pruned(1)[0]
        worst = self._errors(parameters, self._rows()).max(axis=(1, 2))
        candidate = self.candidate(parameters, int(worst.argmin()), worst.min())
        self.best = min(self.best, candidate, key=lambda one: one.error)

    def _attack(self, parameters: Parameters) -> tuple[tuple[Floats, Floats], np.ndarray]:
        """The examples' rows and every seed's errors on them. The examples then move on."""
        errors = self._errors(parameters, rows := self._rows())
        self.examples = self.examples.mined(self.rng, errors)
        return rows, errors

    def _rows(self) -> tuple[Floats, Floats]:
        tasks, domain = self.scaled.tasks, self.scaled.domain
        return tasks.from_unit(self.examples.tasks), domain.from_unit(self.examples.inputs)

    def _errors(self, parameters: Parameters, rows: tuple[Floats, Floats]) -> np.ndarray:
        require_time()
        errors = np.asarray(population_errors(self.architecture, self.scaled, parameters, rows))
        for seed, task, x in np.argwhere(~np.isfinite(errors))[:1]:
            problem = Problem.of(self.family, self.candidate(parameters, seed, 0).learner)
            # The replay names the fault and raises, unless only float32 failed.
            problem.witness(np.concatenate([rows[0][seed, task], rows[1][seed, task, x]]))
        return np.where(np.isfinite(errors), errors, np.finfo(np.float32).max)


def _constant(parameters: Parameters) -> Parameters:
    return parameters._replace(predictor=jax.tree.map(np.zeros_like, parameters.predictor))


def _stacked(members: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)
