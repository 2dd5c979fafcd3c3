"""The one place where functions are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    # XLA's other YNN fusions drop NaN from large reductions and miscompile a vmapped
    # matrix-vector product that feeds a reduction. This value keeps only the fast matrix product.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}


def compiled(function: Function, *, static: tuple[str, ...] = ()) -> Function:
    """`jax.jit` with the options that keep XLA correct. They bind only as the outermost jit."""
    return cast(Function, jax.jit(function, static_argnames=static, compiler_options=_OPTIONS))
