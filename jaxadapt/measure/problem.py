"""A family and a learner as one pytree, which every measurement takes as its argument."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Context, Learner, predict_with, require_shape
from jaxadapt.core.rollout import Dialogue, example, example_context
from jaxadapt.core.spaces import Region
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.tracing import Traced, trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Problem:
    """A snapshot in the active precision. A pair is a task's row followed by an input's row."""

    dialogue: Dialogue
    predictor: ReluNet | Traced
    tasks: Region
    domain: Region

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
    def pairs(self) -> Region:
        return self.tasks.times(self.domain)

    @property
    def work(self) -> int:
        """A rough count of the arithmetic for one pair, its rollout included."""
        budget, asks = self.dialogue.budget, self.dialogue.next_point
        asking = budget * asks.program.work if isinstance(asks, Traced) else _work(asks)
        return (budget + 1) * _work(self.dialogue.answer) + asking + _work(self.predictor)

    @property
    def work_in_a_sweep(self) -> int:
        """The same where pairs share their rollouts, and zero weights cost nothing."""
        predictor = self.predictor
        predicting = predictor.size // 4 if isinstance(predictor, ReluNet) else _work(predictor)
        return 1 + predicting + _work(self.dialogue.answer)

    def error(self, pair: Any) -> Any:
        """The error at one pair. Any fault reads as infinity, which no reduction can drop."""
        task, x = (
            self.tasks.point(pair[: self.tasks.dim]),
            self.domain.point(pair[self.tasks.dim :]),
        )
        context, sound = checked_context(self.dialogue, self.domain, task)
        gap = abs(predict_with(self.predictor, context, x) - self.dialogue.answer(task, x))
        return jnp.where(sound & (gap == gap), gap, jnp.inf)


def checked_context(dialogue: Dialogue, domain: Region, task: Any) -> tuple[Context, Any]:
    """The context, and whether its queries are in the domain and its answers finite."""
    context, asked = dialogue(task)
    inside = domain.contains(asked.reshape(len(asked), domain.dim))
    return context, (inside & jnp.isfinite(context.y)).all()


def _work(function: Any) -> int:
    if isinstance(function, Traced):
        return function.program.work
    return sum(leaf.size for leaf in jax.tree.leaves(function)) // 8
