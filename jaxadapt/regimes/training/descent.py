"""The compiled work of a round, for all seeds side by side under `vmap`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxadapt.regimes.training import optimiser
from jaxadapt.regimes.training.blueprint import Blueprint, Parameters
from jaxadapt.regimes.training.scaled import ScaledFamily
from jaxadapt.regimes.training.schedule import Stage
from jaxadapt.runtime.compiling import compiled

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
