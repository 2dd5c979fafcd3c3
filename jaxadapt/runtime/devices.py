"""Many independent calls of one compiled function, on every core and device there is."""

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.hosts import SPLIT, WHOLE, require_same
from jaxadapt.runtime.lapack import runs_alone
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.programs import as_numpy
from jaxadapt.runtime.settings import ThreadPool

_MAX_THREADS = 32
_ADVICE = (
    "Make a RandomTable, or a learner whose training was cut short, in one process and load it in "
    "the others, or measure within jaxadapt.on_this_host()."
)


def map_calls(
    function: Callable[..., Any],
    shared: Any,
    calls: Iterable[tuple[Any, ...]],
    precision: Precision,
) -> Iterator[Any]:
    """`function(shared, *arguments)` for each of `calls`, in order, as NumPy values.

    All calls have arguments of one shape, and only a few are held at a time. Under
    `jax.distributed`, every process must make the same calls, and each gets all the results.
    """
    devices, on_cpu = precision.devices, precision.device.platform == "cpu"
    if on_cpu and runs_alone(shared):
        return _threaded(function, shared, iter(calls), precision, threads=1)
    if len(devices) > 1:
        return _sharded(function, shared, iter(calls), precision, Mesh(np.array(devices), "calls"))
    threads = min(os.cpu_count() or 1, _MAX_THREADS) if on_cpu else 2
    return _threaded(function, shared, iter(calls), precision, threads)


def tiles(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """`rows` in pieces of one size, so that they share compiled code. The last row fills up."""
    pieces = [rows[start : start + size] for start in range(0, len(rows), size)]
    if short := len(rows) % size:
        pieces[-1] = pieces[-1][np.minimum(np.arange(size), short - 1)]
    return pieces


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _threaded(
    function: Callable[..., Any],
    shared: Any,
    calls: Iterator[tuple[Any, ...]],
    precision: Precision,
    threads: int,
) -> Iterator[Any]:
    """XLA spreads small loops over cores badly, so each core gets calls of its own."""

    def call(arguments: Sequence[Any]) -> Any:
        with precision.active():
            return jax.tree.map(np.asarray, compiled(function)(shared, *arguments))

    opening = list(islice(calls, 2))
    if len(opening) < 2:  # not worth a thread
        yield from map(call, opening)
        return
    with precision.active():
        shared = jax.device_put(shared)
    pending: deque[Future[Any]] = deque()
    pool = ThreadPool(threads)
    try:
        for arguments in chain(opening, calls):
            pending.append(pool.submit(call, arguments))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _sharded(
    function: Callable[..., Any],
    shared: Any,
    calls: Iterator[tuple[Any, ...]],
    precision: Precision,
    mesh: Mesh,
) -> Iterator[Any]:
    """Each device gets one whole call, so no result depends on how many devices there are."""

    def results(spread: Any, count: int) -> Iterator[Any]:
        fetched = jax.device_get(spread)
        return (jax.tree.map(itemgetter(index), fetched) for index in range(count))

    replicas, running = None, None
    while batch := list(islice(calls, mesh.size)):
        padded = batch + batch[-1:] * (mesh.size - len(batch))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        if running:  # the host has made this batch while the devices ran the last
            yield from results(*running)
        elif mesh.is_multi_process:
            require_same("families, learners or settings", _checksum((shared, stacked)), _ADVICE)
        with precision.active():
            if not running:
                replicas = _placed(shared, NamedSharding(mesh, WHOLE))
            arguments = _placed(stacked, NamedSharding(mesh, SPLIT))
            spread = _on_each_device(function, mesh)(replicas, arguments)
        if mesh.is_multi_process:
            # Fetching waits for one device only, and no collective may overlap the next.
            spread = jax.tree.map(lambda leaf: leaf.block_until_ready(), spread)
        running = spread, len(batch)
    if running:
        yield from results(*running)


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    def place(leaf: Any) -> Any:
        array = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(place, tree)


def _checksum(tree: Any) -> int:
    total = 0
    for array in map(as_numpy, jax.tree.leaves(tree)):
        total = zlib.crc32(array.tobytes(), zlib.crc32(str(array.shape).encode(), total))
    return total


@cache
def _on_each_device(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    def one_call(shared: Any, arguments: Any) -> Any:
        results = function(shared, *jax.tree.map(lambda leaf: leaf[0], arguments))
        if mesh.is_multi_process:
            return jax.lax.all_gather(results, "calls")
        # One host reads its devices directly, so they never wait for each other.
        return jax.tree.map(lambda leaf: leaf[None], results)

    out = WHOLE if mesh.is_multi_process else SPLIT
    return compiled(
        jax.shard_map(one_call, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=out, check_vma=False)
    )
