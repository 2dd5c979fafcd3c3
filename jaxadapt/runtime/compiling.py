"""The one place where functions are compiled, with the options under which XLA is correct."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from threading import Lock
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxadapt.runtime.settings import STANDARD, active_device, host_device, using

Options = dict[str, Any]

_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
_DISABLED = "xla_disable_hlo_passes"
# XLA's other YNN fusions drop NaN from large reductions and miscompile a vmapped matrix-vector
# product that feeds a reduction. This value keeps only the fast matrix product.
_GUARD: Options = {_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_SUBSTITUTES: tuple[Options, ...] = (
    {},
    {_FUSIONS: ""},
    {_DISABLED: "dot-library-rewriter,library-rewriter"},
)
"""For an XLA that refuses the guard, fastest first. Each has to give the known answers."""
_TUNING: Options = {"xla_cpu_prefer_vector_width": 512}


@cache
def cpu_options() -> Options:
    """Found on first use, since options are experimental and any release may drop one."""
    with using(STANDARD | {"enable_x64": True, "default_device": host_device()}):
        if _accepted(_GUARD | _TUNING):
            return _GUARD | _TUNING
        tuning = _TUNING if _accepted(_TUNING) else {}
        if _accepted(_GUARD):
            return _GUARD
        for substitute in _SUBSTITUTES:
            if _accepted(options := substitute | tuning) and gives_known_answers(options):
                return options
    raise OSError(
        f"jax {jax.__version__} computes wrong reductions on the CPU, and takes none of the "
        "compiler options that prevent it. Upgrade jaxadapt, or install jax 0.10.2."
    )


def gives_known_answers(options: Options) -> bool:
    """Whether the reductions that are known to go wrong come out right, in both precisions."""
    rng = np.random.default_rng(0)
    poisoned = np.where(np.arange(8192) == 77, np.nan, 0)
    matrix, vectors = (rng.integers(-9, 9, (rows, 3)) for rows in (3, 32769))  # exact in floats
    cases = [[a.astype(dtype) for a in (poisoned, matrix, vectors)] for dtype in ("f4", "f8")]

    def reductions(poisoned: Any, matrix: Any, vectors: Any) -> tuple[Any, ...]:
        norms = jax.vmap(lambda vector: abs(matrix @ vector).max())(vectors)
        rows = poisoned.reshape(2, -1).max(axis=1)
        return norms, poisoned.max(), poisoned.min(), jax.nn.relu(poisoned).sum(), rows[0]

    with using({"enable_x64": True}):
        lowered = jax.jit(lambda cases: [reductions(*case) for case in cases]).lower(cases)
        found = jax.device_get(lowered.compile(options)(cases))
    expected = abs(vectors @ matrix.T).max(axis=1)
    return all((norms == expected).all() and np.isnan(nans).all() for norms, *nans in found)


def _accepted(options: Options) -> bool:
    try:
        jax.jit(lambda x: x).lower(np.float32(0)).compile(options)
    except (jax.errors.JaxRuntimeError, ValueError, TypeError):
        return False
    return True


Function = TypeVar("Function", bound=Callable[..., Any])

_KEPT = 128
"""Compiled programs. Each holds up to some hundred memory mappings, and Linux allows 65,530."""


def compiled(function: Function) -> Function:
    """`jax.jit` with the options that keep XLA correct. They bind only as the outermost jit.

    Only the most recently used programs are kept. Static arguments go in a pytree's structure.
    """
    return cast(Function, _Compiled(function))


@dataclass(frozen=True)
class _Compiled:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((getattr(a, "shape", None), getattr(a, "dtype", None)) for a in leaves)
        exact = _needs_exact_division(arguments)
        with _lock:  # threads that meet a new program together must compile it once
            jitted = _kept(self.function, active_device().platform, exact, structure, types)
        return jitted(*arguments)

    def trace(self, *arguments: Any) -> Any:
        """As `jax.jit(function).trace`. Nothing is kept."""
        exact = _needs_exact_division(arguments)
        return _jit(self.function, active_device().platform, exact).trace(*arguments)


def programs_in(tree: Any) -> list[Any]:
    """The programs of the traced functions in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "program"))
    return [node.program for node in nodes if hasattr(node, "program")]


def _needs_exact_division(arguments: Any) -> bool:
    """XLA's simplifier multiplies by reciprocals, which would make `floor(49 / 49)` 0.

    Code runs about a third slower without it, so it stays wherever no jump can meet a quotient.
    """
    programs = programs_in(arguments)
    return any(program.divides for program in programs) and any(p.jumps for p in programs)


def _jit(function: Callable[..., Any], platform: str, exact: bool, *signature: Hashable) -> Any:
    # JAX keeps compiled code for as long as its function lives, so each gets a function of its own.
    @wraps(function)
    def own(*arguments: Any) -> Any:
        return function(*arguments)

    if platform != "cpu":
        return jax.jit(own)
    options = cpu_options()
    if exact:
        options = options | {_DISABLED: ",".join(filter(None, [options.get(_DISABLED), "algsimp"]))}
    return jax.jit(own, compiler_options=options)


_lock = Lock()
_kept = lru_cache(maxsize=_KEPT)(_jit)
