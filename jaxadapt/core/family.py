"""A family of tasks, and what it may know about itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import jax

from jaxadapt.core.bounds import Bound
from jaxadapt.core.learners import Learner, returned
from jaxadapt.core.spaces import Space, as_point
from jaxadapt.runtime.tracing import evaluate

Number = TypeVar("Number", float, jax.Array)

RegimeName = Literal["IC_G", "A_G", "IC_R", "A_R"]
"""In-context or agentic; general, or realizable by ReLU networks within the weight budget."""

REGIMES: tuple[RegimeName, ...] = get_args(RegimeName)


@dataclass(frozen=True)
class Lemma:
    """A bound on the best error that any learner of a regime reaches."""

    regime: RegimeName
    end: Literal["lower", "upper"]
    bound: Bound
    learner: Learner | None = None
    """For an upper end, a learner of the regime whose error is within it."""

    def __post_init__(self) -> None:
        if self.regime not in REGIMES:
            raise ValueError(f"regime must be one of {REGIMES}, got {self.regime!r}")
        if self.end not in ("lower", "upper"):
            raise ValueError(f"end must be 'lower' or 'upper', got {self.end!r}")
        if self.learner is not None and self.end == "lower":
            raise ValueError("a lower end holds for every learner, so it takes no learner")
        if not isinstance(self.bound, Bound):
            raise TypeError(f"bound must be a Bound(value, strength, evidence), got {self.bound!r}")
        if self.bound.value < 0:
            raise ValueError(f"bound is on an error, so it must be at least 0, got {self.bound}")


@dataclass(frozen=True, eq=False)
class Lookalikes:
    """Two tasks said to give a learner one context, and an input where they differ.

    `proof` bounds the learner's error from below, if the family has shown in exact arithmetic or
    by a lemma that the contexts are equal. The pair is replayed either way.
    """

    tasks: tuple[Any, Any]
    x: Any
    proof: Bound | None = None


class Family:
    """The functions `x -> fn(task, x)` on `domain`, for every task in `tasks`.

    `fn` is plain JAX and returns a scalar. `tasks` is any pytree of spaces; `()` is a single task.
    A subclass may override `adversary`, `known_learners`, `lemmas` and `relaxed`.

    >>> from jaxadapt import Box
    >>> lines = Family(lambda slope, x: slope * x, tasks=Box(-1, 1), domain=Box(0, 1))
    >>> float(lines(0.5, 0.1))
    0.05
    """

    def __init__(self, fn: Callable[[Any, Any], Any], tasks: Any, domain: Space) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function (task, x), got {fn!r}")
        if not all(isinstance(leaf, Space) for leaf in jax.tree.leaves(tasks)):
            raise TypeError(f"tasks must be a Box, Integers or a pytree of them, got {tasks!r}")
        if not isinstance(domain, Space):
            raise TypeError(f"domain must be a Box or Integers, got {domain!r}")
        self.fn, self.tasks, self.domain = fn, tasks, domain

    def __call__(self, task: Any, x: Any) -> Any:
        """The task's value at `x`."""
        return evaluate(self.value, self.as_task(task), as_point("x", self.domain, x))

    def value(self, task: Any, x: Any) -> Any:
        """`fn` with its result checked, for use under a transform."""
        return returned("the family's fn", self.fn, self.fn(task, x), ())

    def as_task(self, task: Any) -> Any:
        """`task` with each leaf an array of its space's shape and kind."""
        structure: Any
        named, structure = jax.tree.flatten_with_path(self.tasks)
        try:
            values = structure.flatten_up_to(task)
        except ValueError as error:
            raise ValueError(f"task must be shaped like {self.tasks}, got {task!r}") from error
        return structure.unflatten(
            as_point(f"task{jax.tree_util.keystr(path)}", space, value)
            for (path, space), value in zip(named, values, strict=True)
        )

    def adversary(self, learner: Learner) -> Lookalikes | None:
        """Two tasks that `learner`'s queries cannot tell apart, or None to have them searched."""
        return None

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        """Good learners at these budgets, by name. `compare` measures those that fit."""
        return {}

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        """The bounds whose hypotheses hold at these budgets."""
        return ()

    def relaxed(self) -> "Family":
        """A family with all of this one's functions and perhaps more, that is easier to certify."""
        return self

    def __repr__(self) -> str:
        return f"Family({getattr(self.fn, '__name__', self.fn)}, {self.tasks}, {self.domain})"


def error_of(prediction: Number, target: Number) -> Number:
    """What every measurement and `train` take a prediction's error to be."""
    return abs(prediction - target)


def require_family(family: object) -> Family:
    if not isinstance(family, Family):
        raise TypeError(f"family must be a Family, got {family!r}")
    return family
