"""In-context learners (Definition 3.1), agents (Definition 3.2), and the context that they see."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxadapt.nets.building import affine
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import TransformerPredictor
from jaxadapt.runtime.arguments import PyTree, finite_array, whole_number
from jaxadapt.runtime.precision import array_module
from jaxadapt.runtime.tracing import evaluate


class Context(NamedTuple):
    """What a learner has seen of a task. In an agent's `query`, rows not yet asked are 0.

    Attributes:
        x: The queries, of shape (N, *domain shape).
        y: Their answers, of shape (N,).

    >>> Context(x=np.array([0.25, 0.5]), y=np.array([1.0, 2.0])).flat().tolist()
    [0.25, 1.0, 0.5, 2.0]
    """

    x: Any
    y: Any

    def flat(self) -> Any:
        """(x1, y1, ..., xN, yN), as networks read it."""
        xp = array_module()
        points, answers = xp.asarray(self.x, float), xp.asarray(self.y, float)
        points = points.reshape(len(answers), math.prod(points.shape[1:]))
        return xp.concatenate([points, answers[:, None]], axis=1).ravel()


def returned(role: str, function: Callable[..., Any], value: Any, shape: tuple[int, ...]) -> Array:
    """`value` as a float array of `shape`. A single number may come in any shape."""
    name = f"{role} ({getattr(function, '__name__', type(function).__name__)})"
    wanted = f"a point of shape {shape}" if shape else "a real scalar"
    try:
        if value is None or jnp.iscomplexobj(array := jnp.asarray(value)):
            raise TypeError(type(value))
    except (TypeError, ValueError) as error:
        kind = value.dtype if isinstance(value, jax.Array | np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must return {wanted}, got {kind}") from error
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise ValueError(f"{name} must return {wanted}, got shape {array.shape}")
    return array.reshape(shape).astype(float)


Network = ReluNet | TransformerPredictor
Predictor = ReluNet | Callable[[Context, Any], Any]
QueryMaps = Sequence[ReluNet] | Callable[[Context, Any], Any]


class Learner(ABC):
    """The base of `InContext` and `Agent`: it asks `budget` queries, then predicts.

    A learner is a pytree of its points and networks, so it passes through `jit` and `grad`.

    Attributes:
        predict: A function `(context, x)`, or a network.
        budget: The number of queries, N.
        cut_short: Whether a time limit stopped the `train` that returned this very object. Copies,
            saved files and all other learners have False.

    >>> learner = InContext([1.0], lambda context, x: context.y[0] * x)
    >>> isinstance(learner, Learner), float(learner(Context([1.0], [3.0]), 0.5))
    (True, 1.5)
    """

    predict: Predictor
    budget: int
    cut_short: bool = False
    _children: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The size of its largest network, or None unless every map is a network."""

    @property
    @abstractmethod
    def opening(self) -> Any:
        """The queries that it asks of every task, stacked."""

    @abstractmethod
    def as_agent(self) -> "Agent":
        """An agent that behaves the same (Proposition 4.1), made of networks if this one is."""

    def __call__(self, context: Context, x: ArrayLike) -> Any:
        """The prediction at the input `x`, after seeing `context`.

        Returns:
            A scalar: in NumPy's float64 on concrete values, and under a transform in its precision.

        Raises:
            TypeError, ValueError: `predict` cannot be traced, or does not return a real scalar.
        """
        if isinstance(self.predict, ReluNet):
            return predict_with(self.predict, context, x)
        xp = array_module()
        arguments = Context(xp.asarray(context.x), xp.asarray(context.y, float)), xp.asarray(x)
        return evaluate(Partial(predict_with, as_pytree(self.predict)), *arguments)

    def __repr__(self) -> str:
        note = ", cut_short=True" if self.cut_short else ""
        return f"{type(self).__name__}(budget={self.budget}, size={self.size}{note})"

    def tree_flatten(self) -> tuple[list[PyTree], int]:
        return [as_pytree(getattr(self, name)) for name in self._children], self.budget

    @classmethod
    def tree_unflatten(cls, budget: int, children: Sequence[PyTree]) -> Self:
        # JAX rebuilds pytrees around arbitrary leaves, so the checks in __init__ must not run.
        learner = object.__new__(cls)
        vars(learner).update(zip(cls._children, children, strict=True), budget=budget)
        return learner


@jax.tree_util.register_pytree_node_class
class InContext(Learner):
    """A learner that queries the same points on every task (Definition 3.1).

    Args:
        points: The N queries, of shape (N, *domain shape). There may be none.
        predict: A JAX function `(context, x)` that returns a scalar; a `TransformerPredictor`; or
            a `ReluNet` with one output that reads (x1, y1, ..., xN, yN, x), flattened.

    Raises:
        TypeError: `points` are not real numbers, or `predict` is not callable.
        ValueError: `points` are not finite or not stacked, or a network has the wrong shape.

    >>> InContext([0.0, 1.0], lambda context, x: context.y.mean())
    InContext(budget=2, size=None)
    >>> InContext([0.0, 1.0], affine([[0, 0.5, 0, 0.5, 0]]))  # the same, as a network
    InContext(budget=2, size=2)
    """

    _children = ("points", "predict")

    def __init__(self, points: ArrayLike, predict: Predictor) -> None:
        self.points = _points("points", points)
        if self.points.ndim == 0:
            raise ValueError(f"points must be stacked on a first axis: use [{points!s}]")
        self.budget = len(self.points)
        self.predict = _checked_predictor(predict, self.budget, math.prod(self.points.shape[1:]))

    @property
    def size(self) -> int | None:
        return self.predict.size if isinstance(self.predict, Network) else None

    @property
    def opening(self) -> Any:
        return self.points

    def as_agent(self) -> "Agent":
        points = self.points
        if self.budget == 0:
            return Agent(None, [], self.predict, 0)
        if not isinstance(self.predict, Network):
            return Agent(points[0], Partial(_nth_point, points), self.predict, self.budget)
        dim = points[0].size
        constants = [
            affine(np.zeros((dim, n * (dim + 1))), points[n].ravel()) for n in range(1, self.budget)
        ]
        return Agent(points[0], constants, self.predict, self.budget)


@jax.tree_util.register_pytree_node_class
class Agent(Learner):
    """A learner that chooses each query from the answers so far (Definition 3.2).

    Args:
        first: The first query, in the domain's shape.
        query: A JAX function `(context, n)` that returns the next query, for n = 1, ...,
            budget - 1. The first `n` rows of that context are filled and the rest are 0. `n` is
            traced: index or mask with it, but do not slice. Or a list of `budget - 1` `ReluNet`s,
            each reading (x1, y1, ...) up to the last answer. None will do if there is no second.
        predict: As for `InContext`.
        budget: The number of queries, N.

    Raises:
        TypeError: `query` or `predict` is of neither kind, or `budget` is not a whole number.
        ValueError: `first` is not finite, or the networks' number or shapes are wrong.

    >>> import jaxadapt as ja
    >>> def bisect(context, n):
    ...     return context.x[n - 1] + (0.5 - context.y[n - 1]) * 0.5**n
    >>> agent = Agent(0.5, bisect, lambda context, x: x >= bisect(context, 3), budget=3)
    >>> steps = ja.Family(lambda t, x: x >= t, ja.Box(0, 1), ja.Box(0, 1))
    >>> ja.rollout(steps, agent, 0.3).x.tolist()
    [0.5, 0.25, 0.375]
    """

    _children = ("first", "query", "predict")

    def __init__(
        self, first: ArrayLike | None, query: QueryMaps | None, predict: Predictor, budget: int
    ) -> None:
        self.budget = whole_number("budget", budget)
        self.first = _points("first", first) if self.budget else np.zeros(())
        self.query = _checked_query_maps(
            [] if query is None else query, self.budget, self.first.size
        )
        self.predict = _checked_predictor(predict, self.budget, self.first.size)

    @property
    def size(self) -> int | None:
        if callable(self.query) or not isinstance(self.predict, Network):
            return None
        return max([self.predict.size, *(net.size for net in self.query)])

    @property
    def opening(self) -> Any:
        return self.first[None][: self.budget]

    def as_agent(self) -> "Agent":
        return self


def predict_with(predict: Predictor, context: Context, x: ArrayLike) -> Any:
    """The scalar that either kind of predictor gives at `x`."""
    if not isinstance(predict, ReluNet):
        return returned("predict", getattr(predict, "func", predict), predict(context, x), ())
    xp = array_module()
    return predict(xp.concatenate([context.flat(), xp.asarray(x, float).ravel()]))[0]


def as_pytree(value: object) -> PyTree:
    """A plain function as a pytree without leaves; anything else as it is."""
    return Partial(value) if callable(value) and jax.tree_util.all_leaves([value]) else value


def require_learner(name: str, learner: object) -> Learner:
    if not isinstance(learner, Learner):
        raise TypeError(f"{name} must be an InContext or an Agent, got {learner!r}")
    return learner


def require_shape(name: str, net: ReluNet, inputs: int, outputs: int) -> None:
    if (net.inputs, net.outputs) != (inputs, outputs):
        raise ValueError(
            f"{name} must have {inputs} inputs and {outputs} output(s) for this budget and "
            f"domain, got {net.inputs} and {net.outputs}"
        )


def _points(name: str, value: Any) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, float)
    return finite_array(name, value)


def _nth_point(points: Array, _: Context, n: Array) -> Array:
    return jnp.asarray(points)[n]


def _checked_predictor(predict: Predictor, budget: int, dim: int) -> Predictor:
    if not callable(predict):
        raise TypeError(f"predict must be a function (context, x) or a ReluNet, got {predict!r}")
    if isinstance(predict, ReluNet):
        # With no queries, only the family can tell how many inputs are right.
        inputs = budget * (dim + 1) + dim if budget else predict.inputs
        require_shape("predict", predict, inputs, 1)
    return predict


def _checked_query_maps(query: QueryMaps, budget: int, dim: int) -> QueryMaps:
    if callable(query) and not isinstance(query, ReluNet):
        return query
    if not isinstance(query, Sequence) or not all(isinstance(net, ReluNet) for net in query):
        raise TypeError(f"query must be a function (context, n) or a list of ReluNets: {query!r}")
    if len(query) != (needed := max(budget - 1, 0)):
        raise ValueError(f"query must hold budget - 1 = {needed} networks, got {len(query)}")
    for index, net in enumerate(query):
        require_shape(f"query[{index}]", net, (index + 1) * (dim + 1), dim)
    return list(query)
