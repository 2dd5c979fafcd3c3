"""In-context learners (Definition 3.1), agents (Definition 3.2), and the context that they see."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxadapt.nets.building import affine
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import TransformerPredictor
from jaxadapt.runtime.arguments import finite_array, whole_number
from jaxadapt.runtime.precision import array_module
from jaxadapt.runtime.tracing import evaluate


class Context(NamedTuple):
    """The queries `x`, of shape (N, *domain shape), and their answers `y`, of shape (N,)."""

    x: Any
    y: Any

    def flat(self) -> Any:
        """(x1, y1, ..., xN, yN), as networks read it."""
        xp = array_module()
        points, answers = xp.asarray(self.x, float), xp.asarray(self.y, float)
        points = points.reshape(len(answers), math.prod(points.shape[1:]))
        return xp.concatenate([points, answers[:, None]], axis=1).ravel()


def returned(role: str, function: Callable[..., Any], value: Any, shape: tuple[int, ...]) -> Any:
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
    """Asks `budget` queries, then predicts. A pytree of its points and networks."""

    predict: Predictor
    budget: int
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

    def __call__(self, context: Context, x: Any) -> Any:
        """The prediction at `x`."""
        if isinstance(self.predict, ReluNet):
            return predict_with(self.predict, context, x)
        xp = array_module()
        arguments = Context(xp.asarray(context.x), xp.asarray(context.y, float)), xp.asarray(x)
        return evaluate(Partial(predict_with, as_pytree(self.predict)), *arguments)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(budget={self.budget}, size={self.size})"

    def tree_flatten(self) -> tuple[list[Any], int]:
        return [as_pytree(getattr(self, name)) for name in self._children], self.budget

    @classmethod
    def tree_unflatten(cls, budget: int, children: Sequence[Any]) -> Self:
        # JAX rebuilds pytrees around arbitrary leaves, so the checks in __init__ must not run.
        learner = object.__new__(cls)
        vars(learner).update(zip(cls._children, children, strict=True), budget=budget)
        return learner


@jax.tree_util.register_pytree_node_class
class InContext(Learner):
    """Queries the same `points` on every task. `predict(context, x)` returns a scalar.

    A `ReluNet` may stand for `predict`; it reads (x1, y1, ..., xN, yN, x), flattened.
    """

    _children = ("points", "predict")

    def __init__(self, points: Any, predict: Predictor) -> None:
        self.points = _points("points", points)
        if self.points.ndim == 0:
            raise ValueError(f"points must be stacked on a first axis: use [{points}]")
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
    """Queries `first`, then `query(context, n)` for n = 1, ..., budget - 1, then predicts.

    The first `n` rows of that context are filled and the rest are 0; `n` is traced. A list of
    `budget - 1` `ReluNet`s may stand for `query`; each reads (x1, y1, ...) up to the last answer.
    """

    _children = ("first", "query", "predict")

    def __init__(
        self, first: Any, query: QueryMaps | None, predict: Predictor, budget: int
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


def predict_with(predict: Predictor, context: Context, x: Any) -> Any:
    """The scalar that either kind of predictor gives at `x`."""
    if not isinstance(predict, ReluNet):
        return returned("predict", getattr(predict, "func", predict), predict(context, x), ())
    xp = array_module()
    return predict(xp.concatenate([context.flat(), xp.asarray(x, float).ravel()]))[0]


def as_pytree(value: Any) -> Any:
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


def _nth_point(points: Any, _: Context, n: Any) -> Any:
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
