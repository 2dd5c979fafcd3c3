"""A family of tasks, and what it may know about itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, TypeVar

import jax
from numpy.typing import ArrayLike

from jaxadapt.core.bounds import Bound
from jaxadapt.core.learners import Learner, returned
from jaxadapt.core.spaces import Space, as_point
from jaxadapt.runtime.arguments import PyTree
from jaxadapt.runtime.tracing import evaluate

Number = TypeVar("Number", float, jax.Array)


class RegimeName(StrEnum):
    """A class of learners. Each is equal to its name as a string, which may stand for it.

    Attributes:
        adaptive: Whether a query may depend on earlier answers (A), or all are fixed (IC).
        realizable: Whether learners are ReLU networks within the weight budget (R), or any
            functions (G).

    >>> RegimeName("A_G").adaptive, RegimeName.A_G.realizable, RegimeName.A_G == "A_G"
    (True, False, True)
    """

    IC_G = "IC_G"
    A_G = "A_G"
    IC_R = "IC_R"
    A_R = "A_R"

    @property
    def adaptive(self) -> bool:
        return self in (RegimeName.A_G, RegimeName.A_R)

    @property
    def realizable(self) -> bool:
        return self in (RegimeName.IC_R, RegimeName.A_R)

    def __repr__(self) -> str:
        return repr(self.value)


REGIMES = tuple(RegimeName)


@dataclass(frozen=True, init=False)
class Lemma:
    """A bound on the least worst-case error that any learner of a regime has.

    `Family.lemmas` gives them to `compare`, which takes their word, and `Regime.evidence` lists
    all that it knew or found.

    Args:
        regime: "IC_G", "A_G", "IC_R" or "A_R". It is kept as a `RegimeName`.
        end: "lower" or "upper".
        bound: The value, how far it can be trusted, and why.
        learner: For an upper end, a learner of the regime whose error is within it.

    Raises:
        ValueError: The regime or the end is unknown, the bound is negative, or a lower end has a
            learner.
        TypeError: `bound` is not a `Bound`.

    >>> Lemma("A_G", "lower", Bound(0.5, "proved", "some spike avoids every query")).regime.adaptive
    True
    """

    regime: RegimeName
    end: Literal["lower", "upper"]
    bound: Bound
    learner: Learner | None = None

    def __init__(
        self,
        regime: str,
        end: Literal["lower", "upper"],
        bound: Bound,
        learner: Learner | None = None,
    ) -> None:
        if regime not in REGIMES:
            raise ValueError(f"regime must be one of {REGIMES}, got {regime!r}")
        if end not in ("lower", "upper"):
            raise ValueError(f"end must be 'lower' or 'upper', got {end!r}")
        if learner is not None and end == "lower":
            raise ValueError("a lower end holds for every learner, so it takes no learner")
        if not isinstance(bound, Bound):
            raise TypeError(f"bound must be a Bound(value, strength, evidence), got {bound!r}")
        if bound.value < 0:
            raise ValueError(f"bound is on an error, so it must be at least 0, got {bound}")
        vars(self).update(regime=RegimeName(regime), end=end, bound=bound, learner=learner)


@dataclass(frozen=True, eq=False)
class Lookalikes:
    """What `Family.adversary` returns: two tasks said to give a learner one context.

    `indistinguishable` replays the pair, and refuses it if the learner tells the tasks apart.

    Args:
        tasks: The two tasks, each shaped like the family's `tasks`.
        x: An input where they differ.
        proof: A lower bound on the learner's error, if exact arithmetic or a lemma shows that the
            contexts are equal. Without one, the pair only starts the search.

    >>> Lookalikes((1, 3), x=1, proof=Bound(0.5, "proved", "no query hits either")).tasks
    (1, 3)
    """

    tasks: tuple[PyTree, PyTree]
    x: ArrayLike
    proof: Bound | None = None


class Family:
    """The functions `x -> fn(task, x)` on `domain`, for every task in `tasks`.

    A subclass may say what it knows by overriding `adversary`, `known_learners`, `lemmas` and
    `relaxed`.

    Args:
        fn: A plain JAX function `(task, x)` that returns a scalar. Both arguments are traced.
        tasks: A `Box`, `Integers`, or any pytree of them. `()` is a single task.
        domain: The `Box` or `Integers` that queries and inputs lie in.

    Raises:
        TypeError: `fn` is not callable, or `tasks` or `domain` is not made of spaces.

    >>> from jaxadapt import Box
    >>> lines = Family(lambda slope, x: slope * x, tasks=Box(-1, 1), domain=Box(0, 1))
    >>> float(lines(0.5, 0.1))
    0.05
    """

    def __init__(self, fn: Callable[[PyTree, Any], Any], tasks: PyTree, domain: Space) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function (task, x), got {fn!r}")
        if not all(isinstance(leaf, Space) for leaf in jax.tree.leaves(tasks)):
            raise TypeError(f"tasks must be a Box, Integers or a pytree of them, got {tasks!r}")
        if not isinstance(domain, Space):
            raise TypeError(f"domain must be a Box or Integers, got {domain!r}")
        self.fn, self.tasks, self.domain = fn, tasks, domain

    def __call__(self, task: PyTree, x: ArrayLike) -> Any:
        """The task's value at `x`: in float64, or under a transform as a JAX array."""
        return evaluate(self.value, self.as_task(task), as_point("x", self.domain, x))

    def value(self, task: PyTree, x: Any) -> Any:
        """`fn` with its result checked, for use under a transform."""
        return returned("the family's fn", self.fn, self.fn(task, x), ())

    def as_task(self, task: PyTree) -> PyTree:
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
