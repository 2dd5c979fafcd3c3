"""A family of one task: there is nothing to learn, so nothing for adaptivity to gain."""

from collections.abc import Iterable, Mapping

from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import InContext, Learner
from jaxadapt.core.spaces import Box
from jaxadapt.nets.gadgets import tent
from jaxadapt.nets.signals import network
from jaxadapt.paper.constant import midrange_lemma
from jaxadapt.paper.hard import Tent


class SingleTask(Family):
    """The tent map folded `folds` times, which a network of 6 parameters a fold computes."""

    def __init__(self, folds: int = 2) -> None:
        self.task = Tent(folds)
        super().__init__(lambda _, x: self.task(x), (), Box(0, 1))

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        net = network(lambda v: tent(v[0], self.task.folds), inputs=1)
        return {"the task as a network": InContext([], net)}

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        return [midrange_lemma(1, highest=1)]

    def __repr__(self) -> str:
        return f"SingleTask({self.task.folds})"
