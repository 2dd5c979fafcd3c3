"""Long work: its progress bars, and running several jobs at once so that Ctrl-C stops them all."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from tqdm import tqdm

from jaxadapt.runtime.settings import ThreadPool

Item = TypeVar("Item")

_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)
"""Within a job of `side_by_side`, the event that tells it to stop."""


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """`items`, with a bar that appears after a second, in a terminal or a notebook only."""
    abandoned = _abandoned.get()
    watched = not abandoned and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    for item in tqdm(items, label, total, leave=False, disable=not watched, delay=1):
        if abandoned and abandoned.is_set():
            raise CancelledError
        yield item


def side_by_side(jobs: Sequence[Callable[[], Item]], label: str) -> list[Item]:
    """The jobs' results, from a thread for each core. An error soon stops the other jobs."""
    abandoned = Event()

    def run(job: Callable[[], Item]) -> Item:
        _abandoned.set(abandoned)
        return job()

    pool = ThreadPool(os.cpu_count())
    try:
        futures = [pool.submit(run, job) for job in jobs]
        for future in progress(as_completed(futures), label, len(futures)):
            future.result()
        return [future.result() for future in futures]
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
