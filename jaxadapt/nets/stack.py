"""A list of networks that a traced index chooses from, at a compile time flat in their number."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.precision import array_module


@jax.tree_util.register_pytree_node_class
class NetStack:
    """Networks with equal outputs, each reading a prefix of one input vector.

    Those of like shape are padded with zeros and stacked, so that one branch serves them all and
    a small network never pays for a large one.
    """

    def __init__(self, groups: list[ReluNet], places: Any) -> None:
        self.groups = groups
        self.places = places  # (group, position in it) for each network

    @classmethod
    def of(cls, nets: Sequence[ReluNet]) -> "NetStack":
        members: dict[tuple[int, int], list[ReluNet]] = defaultdict(list)
        places = []
        for net in nets:
            widest = max(len(bias) for _, bias in net.layers)
            kind = (net.depth, widest.bit_length() // 2)
            members[kind].append(net)
            places.append((list(members).index(kind), len(members[kind]) - 1))
        groups = [jax.tree.map(_padded_stack, *group) for group in members.values()]
        return cls(groups, array_module().asarray(places, "int32"))

    def __call__(self, index: Any, inputs: Any) -> Any:
        group, position = jnp.asarray(self.places)[index]
        branches = [partial(_apply, stacked) for stacked in self.groups]
        return jax.lax.switch(group, branches, position, inputs)

    def tree_flatten(self) -> tuple[tuple[list[ReluNet], Any], None]:
        return (self.groups, self.places), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[list[ReluNet], Any]) -> "NetStack":
        return cls(*children)


def _padded_stack(*arrays: Any) -> Any:
    xp = array_module()
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    return xp.stack(
        [xp.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)]) for a in arrays]
    )


def _apply(stacked: ReluNet, position: Any, inputs: Any) -> Any:
    net = jax.tree.map(lambda leaf: jnp.asarray(leaf)[position], stacked)
    return net(inputs[: net.inputs])
