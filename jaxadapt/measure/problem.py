"""A learner's error on a family, as an objective, and the float64 replay of one of its points."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core.family import Family, error_of
from jaxadapt.core.learners import Context, Learner, predict_with, require_shape
from jaxadapt.core.rollout import Dialogue, example, example_context
from jaxadapt.core.spaces import Region, rounding_in
from jaxadapt.measure.kernels import Kernel, kernel_for
from jaxadapt.measure.results import Witness, plain
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.arguments import Floats, PyTree
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import Traced, run, trace
from jaxadapt.solvers.objective import (
    Execution,
    Footprint,
    MeasurementError,
    Outcome,
    Separable,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Problem(Separable):
    """A snapshot in the active precision. A row is a task's row followed by an input's."""

    dialogue: Dialogue
    predictor: ReluNet | Traced
    tasks: Region
    domain: Region

    least = 0.0

    @classmethod
    def of(cls, family: Family, learner: Learner) -> "Problem":
        dialogue = Dialogue.of(family, learner)
        domain, budget = Region.of(family.domain), learner.budget
        predictor: ReluNet | Traced
        if isinstance(learner.predict, ReluNet):
            predictor = learner.predict
            require_shape("predict", predictor, budget * (domain.dim + 1) + domain.dim, 1)
        else:
            examples = example_context(family.domain, budget), example(family.domain)
            predictor = trace(partial(predict_with, learner.predict), *examples)
        return cls(dialogue, predictor, Region.of(family.tasks), domain)

    @property
    def region(self) -> Region:
        return self.tasks.times(self.domain)

    @property
    def factors(self) -> tuple[Region, Region]:
        return self.tasks, self.domain

    @property
    def work(self) -> int:
        budget, asks = self.dialogue.budget, self.dialogue.next_point
        asking = budget * asks.program.work if isinstance(asks, Traced) else _work(asks)
        return (budget + 1) * _work(self.dialogue.answer) + asking + _work(self.predictor)

    @property
    def work_in_a_grid(self) -> int:
        """There, zero weights cost nothing either."""
        predictor = self.predictor
        predicting = predictor.size // 4 if isinstance(predictor, ReluNet) else _work(predictor)
        return 1 + predicting + _work(self.dialogue.answer)

    def evaluate(self, point: PyTree, error: float) -> Outcome:
        task, x = point
        context, outcome = checked_context(self.dialogue, self.domain, task, error)
        prediction = predict_with(self.predictor, context, x)
        return outcome._replace(value=error_of(prediction, self.dialogue.answer(task, x)))

    def in_two_stages(self) -> "Kernels":
        functions = self.predictor, cast(Traced, self.dialogue.answer)
        kernels = (kernel_for(function, self.domain.dim) for function in functions)
        return Kernels(self.dialogue, self.tasks, self.domain, *kernels)

    def replay(self, row: Floats) -> Execution:
        witness = self.witness(row)
        scale = max(abs(witness.prediction), abs(witness.target))
        return Execution(witness.error, scale, str(witness))

    def witness(self, row: Floats) -> Witness:
        """Run one row just as a user would by hand. This must be a float64 snapshot."""
        task, x = self.region.point(self.region.nearest(np.asarray(row, np.float64)))
        with Precision.host().active(), np.errstate(all="ignore"):
            context, asked = run(self.dialogue, task)
            target = run(self.dialogue.answer, task, x)
            if isinstance(self.predictor, Traced):
                prediction = run(self.predictor, context, x)
            else:
                prediction = predict_with(self.predictor, context, x)

        inside = self.domain.contains(asked.reshape(len(asked), self.domain.dim))
        for step in np.flatnonzero(~inside | ~np.isfinite(context.y))[:1]:
            query = f"query {step + 1} of {len(asked)} is x = {plain(asked[step])}"
            fault = f"where the family's value is {context.y[step]}"
            if not inside[step]:
                fault = f"outside the domain, {self.domain}"
            raise MeasurementError(f"on task {plain(task)}, {query}, {fault}")
        witness = Witness(task, x, float(prediction), float(target))
        if not math.isfinite(witness.error):
            raise MeasurementError(
                f"the error is {witness.error} on task {plain(task)} at x = {plain(x)}: "
                f"predicted {witness.prediction}, target {witness.target}"
            )
        return witness


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Kernels:
    """A problem in two stages, with kernels in place of its predictor and its family."""

    dialogue: Dialogue
    outer: Region
    inner: Region
    prediction: Kernel
    target: Kernel

    @property
    def footprint(self) -> Footprint:
        dialogue, target = self.dialogue, self.target.footprint
        rollout = max(
            self.outer.dim,
            dialogue.budget * (self.inner.dim + 1),
            len(dialogue.opening) * target.pair,
            _width(dialogue.next_point),
        )
        own = 1, rollout, max(self.inner.dim, 1)
        return Footprint(*map(max, self.prediction.footprint, target, own))

    def prepare(self, outer: PyTree, count: int) -> tuple[Any, Array]:
        def roll_out(task: PyTree) -> tuple[Context, Array]:
            context, outcome = checked_context(self.dialogue, self.inner, task)
            return context, outcome.sound

        contexts, sound = jax.vmap(roll_out, axis_size=count)(outer)
        return (self.prediction.per_task(contexts), self.target.per_task(outer)), sound

    def values(self, prepared: Any, inner: PyTree) -> Array:
        of_contexts, of_tasks = prepared
        predictions = self.prediction.per_pair(of_contexts, inner)
        return error_of(predictions, self.target.per_pair(of_tasks, inner))


def checked_context(
    dialogue: Dialogue, domain: Region, task: PyTree, error: float | None = None
) -> tuple[Context, Outcome]:
    """The context, and the conditions that its queries be in the domain and its answers finite."""
    context, asked = dialogue(task)
    error = rounding_in(np.dtype(asked.dtype)) if error is None else error
    excess = domain.excess(asked.reshape(len(asked), domain.dim), error)
    return context, Outcome(jnp.zeros(()), excess.ravel(), context.y)


def _work(function: Any) -> int:
    if isinstance(function, Traced):
        return function.program.work
    return sum(leaf.size for leaf in jax.tree.leaves(function)) // 8


def _width(query: Any) -> int:
    """The largest value that a query map, or a stack of networks, computes for one task."""
    if isinstance(query, Traced):
        return query.program.footprint(slice(len(query.captured), None))
    nodes = jax.tree.leaves(query, is_leaf=lambda node: isinstance(node, ReluNet))
    nets = [node for node in nodes if isinstance(node, ReluNet)]
    return max((bias.shape[-1] for net in nets for _, bias in net.layers), default=1)
