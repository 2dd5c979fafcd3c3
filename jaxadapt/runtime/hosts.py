"""What the processes of a `jax.distributed` job tell each other. With one process, nothing."""

import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

Value = TypeVar("Value")

_alone: list[None] = []
"""One entry for each open `on_this_host`. It is global, so that worker threads see it too."""


class OutOfStep(RuntimeError):
    """The processes have reached different points of their work, and cannot go on together."""


@contextmanager
def on_this_host() -> Iterator[None]:
    """Use this process's devices only. It also serves as a decorator.

    Work that reads the clock needs it: processes would part ways, and then wait for each other.
    """
    _alone.append(None)
    try:
        yield
    finally:
        _alone.pop()


def spans_hosts() -> bool:
    return jax.process_count() > 1 and not _alone


def require_same(what: str, checksum: int, advice: str) -> None:
    """Raise in every process unless all give the same 32-bit checksum."""
    if spans_hosts() and (others := np.flatnonzero(np.diff(_exchange(what, checksum))) + 1).size:
        raise ValueError(f"processes 0 and {others[0]} were given different {what}. {advice}")


def on_all(what: str, work: Callable[[], Value]) -> Value:
    """Each process's own `work()`. If it fails in one, all raise."""
    if not spans_hosts():
        return work()
    try:
        value = work()
    except OutOfStep:
        raise
    except (Exception, SystemExit) as error:
        _gathered(what, f"{type(error).__name__}: {error}")
        raise
    for process, failure in enumerate(_gathered(what, None)):
        if failure:
            raise ValueError(f"process {process} failed with {failure}")
    return value


def on_first(what: str, work: Callable[[], Value]) -> Value:
    """What `work()` returns or raises in process 0, which alone calls it, in every process."""
    if not spans_hosts():
        return work()
    outcome: tuple[Any, Exception | None] = None, None
    if jax.process_index() == 0:
        try:
            with on_this_host():
                outcome = work(), None
        except Exception as error:
            outcome = None, error
    value: Value
    value, failure = _gathered(what, outcome)[0]
    if failure:
        raise outcome[1] or failure
    return value


def _exchange(what: str, number: int) -> np.ndarray:
    """Every process's number. All meetings open with this one shape, so a mismatch is seen."""
    opening = np.array([zlib.crc32(what.encode()), number], np.uint32)
    topics, numbers = np.asarray(process_allgather(opening)).T
    if (topics != topics[0]).any():
        raise OutOfStep(
            f"process {jax.process_index()} came to share {what}, but another is elsewhere in its "
            "work. Under jax.distributed, every process must make the same calls in one order."
        )
    return np.asarray(numbers)


def _gathered(what: str, value: Any) -> list[Any]:
    data = pickle.dumps(value)
    longest = int(_exchange(what, len(data)).max())
    padded = data.ljust(max(1 << longest.bit_length(), 1024), b"\0")  # few sizes to compile
    rows = process_allgather(np.frombuffer(padded, np.uint8))
    return [pickle.loads(row.tobytes()) for row in rows]
