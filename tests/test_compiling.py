"""Compiled code is bounded, and correct whichever compiler options JAX still takes."""

import gc
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend
from known_maxima import SILENT, UNIT, cube

import jaxadapt as ja
from jaxadapt.runtime import compiling

UNKNOWN = {"xla_cpu_no_such_option": 1}
UNKNOWN_VALUE = {compiling._FUSIONS: "NO_SUCH_VALUE"}


@pytest.fixture
def fresh(monkeypatch):
    """A small empty cache, and options that are found anew."""
    monkeypatch.setattr(compiling, "_kept", lru_cache(8)(compiling._jit))
    monkeypatch.setattr(compiling, "cpu_options", lru_cache(compiling.cpu_options.__wrapped__))


def test_the_options_in_use_give_the_known_answers():
    assert compiling.gives_known_answers(compiling.cpu_options())


@pytest.mark.parametrize(
    "lost",
    [
        {"_TUNING": UNKNOWN},
        {"_GUARD": UNKNOWN_VALUE},
        {
            "_GUARD": UNKNOWN,
            "_TUNING": UNKNOWN,
            "_SUBSTITUTES": [
                UNKNOWN if compiling._FUSIONS in options else options
                for options in compiling._SUBSTITUTES
            ],
        },
    ],
    ids=["tuning", "the guard's value", "both options"],
)
def test_a_lost_option_brings_no_fault_back(lost, fresh, monkeypatch):
    for name, value in lost.items():
        monkeypatch.setattr(compiling, name, value)
    rng = np.random.default_rng(0)
    weights, vectors = rng.normal(size=(3, 3)), rng.random((32769, 3))
    norm = jax.vmap(lambda vector: abs(weights @ vector).max())
    norms = ja.Family(lambda t, x: norm(t).sum(), ja.Box(0, np.ones_like(vectors)), UNIT)
    assert norms(vectors, 0.0) == pytest.approx(abs(vectors @ weights.T).max(axis=1).sum(), 1e-12)

    poisoned = np.where(np.arange(8192) == 77, np.nan, 0)
    family = ja.Family(lambda t, x: (x * poisoned + t).max(), UNIT, UNIT)
    with pytest.raises(ja.MeasurementError, match="nan"):
        ja.sweep(family, SILENT, 2, 2)


def test_a_compiler_that_stays_wrong_is_refused(fresh, monkeypatch):
    monkeypatch.setattr(compiling, "_GUARD", UNKNOWN)
    monkeypatch.setattr(compiling, "gives_known_answers", lambda options: False)
    with pytest.raises(OSError, match="computes wrong reductions"):
        ja.Family(lambda t, x: t * x, UNIT, UNIT)(0.5, 0.5)


def scaled(number):
    return ja.Family(lambda t, x: (1 + number / 7) * t * x, UNIT, UNIT)


def summed(number):
    return ja.Family(lambda t, x: t.sum() * x, cube(number + 1), UNIT)


@pytest.mark.parametrize(
    "work",
    [
        lambda n: [scaled(4 * n + k)(0.5, 0.5) for k in range(4)],
        lambda n: ja.sweep(scaled(n), SILENT, 4, 4),
        lambda n: ja.sweep(summed(n), SILENT, 4, 4),
    ],
    ids=["values", "a changing float", "a changing shape"],
)
def test_old_programs_are_freed_and_the_users_are_not(work, fresh, compilations):
    def live_after(numbers):
        for number in numbers:
            work(number)
        gc.collect()
        return len(get_backend().live_executables())

    users = jax.jit(lambda x: jnp.sin(x) + 1)
    users(1.0)
    assert live_after(range(4)) >= live_after(range(4, 7))
    compilations.clear()
    work(6)
    users(1.0)
    assert not compilations
