"""ReLU networks (Definition A.1), ways to build them, and transformers (Definition A.2)."""

from jaxadapt.nets.building import (
    Signal,
    affine,
    compose,
    network,
    pass_through,
    relu,
    side_by_side,
)
from jaxadapt.nets.gadgets import absolute, bump, hat, maximum, product, square, tent
from jaxadapt.nets.pytorch import from_torch
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import Head, Transformer, TransformerPredictor

__all__ = [
    "Head",
    "ReluNet",
    "Signal",
    "Transformer",
    "TransformerPredictor",
    "absolute",
    "affine",
    "bump",
    "compose",
    "from_torch",
    "hat",
    "maximum",
    "network",
    "pass_through",
    "product",
    "relu",
    "side_by_side",
    "square",
    "tent",
]
