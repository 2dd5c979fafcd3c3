"""What the processes of a `jax.distributed` job tell each other. With one process, nothing."""

import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.settings import STANDARD, using

Value = TypeVar("Value")

WHOLE, SPLIT = PartitionSpec(), PartitionSpec("calls")

_alone: list[None] = []
"""One entry for each open `on_this_host`. It is global, so that worker threads see it too."""


class OutOfStep(RuntimeError):
    """The processes have reached different points of their work, and cannot go on together."""


@contextmanager
def on_this_host() -> Iterator[None]:
    """Use only this process's devices, under `jax.distributed`. With one process it does nothing.

    Use it when the processes make different calls, or for work that reads the clock: they would
    stop at different steps, and then wait for each other.

    Returns:
        A context manager, which also serves as a decorator. It holds for all threads.

    >>> import jaxadapt as ja
    >>> with on_this_host():
    ...     ja.sweep(ja.gallery.spikes(), ja.InContext([], lambda context, x: 0.0), inputs=64).lower
    1.0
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
    """Every process's number. Every exchange opens with this shape, so a mismatch is seen."""
    opening = np.array([zlib.crc32(what.encode()), number], np.uint32)
    topics, numbers = _rows_of_all(opening).T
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
    rows = _rows_of_all(np.frombuffer(padded, np.uint8))
    return [pickle.loads(row.tobytes()) for row in rows]


@using(STANDARD)
def _rows_of_all(row: np.ndarray) -> np.ndarray:
    """Each process's row. Unlike `process_allgather`, it waits for every local device."""
    mesh = Mesh(np.array(jax.devices()), "calls")
    shape, sharding = (mesh.size, len(row)), NamedSharding(mesh, SPLIT)
    rows = _gatherer(mesh)(jax.make_array_from_callback(shape, sharding, lambda _: row[None]))
    _, firsts = np.unique([device.process_index for device in jax.devices()], return_index=True)
    return np.asarray(rows.block_until_ready())[firsts]


@cache
def _gatherer(mesh: Mesh) -> Callable[..., Any]:
    gather = partial(jax.lax.all_gather, axis_name="calls", tiled=True)
    return compiled(
        jax.shard_map(gather, mesh=mesh, in_specs=SPLIT, out_specs=WHOLE, check_vma=False)
    )
