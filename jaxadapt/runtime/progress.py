"""Long work: its progress bars, and running several jobs at once so that Ctrl-C stops them all.

rich renders the bars of nested loops on one line, which a carriage return redraws. Its `Live`
display is not used: in a notebook that needs ipywidgets, and it leaves a thread behind a loop that
was interrupted.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextvars import ContextVar
from dataclasses import dataclass
from operator import length_hint
from threading import Event, RLock
from time import monotonic
from typing import TypeVar

from jaxadapt.runtime.settings import ThreadPool

Item = TypeVar("Item")

_DELAY, _INTERVAL = 1.0, 0.1
"""Seconds before a bar first shows, and between two drawings."""

_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)
"""Within a job of `in_threads`, the event that tells it to stop."""


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """`items`, with a bar that appears after a second, in a terminal or a notebook only."""
    cancelled = _cancelled.get()
    watched = not cancelled and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    for item in _line.tracked(items, label, total) if watched else items:
        if cancelled and cancelled.is_set():
            raise CancelledError
        yield item


def erase_bars() -> None:
    """Call it before printing inside a loop. The bars come back at its next item."""
    _line.show("")


def in_threads(jobs: Sequence[Callable[[], Item]], label: str) -> list[Item]:
    """The jobs' results, from a thread for each core. An error soon stops the other jobs."""
    cancelled = Event()

    def run(job: Callable[[], Item]) -> Item:
        _cancelled.set(cancelled)
        return job()

    pool = ThreadPool(os.cpu_count())
    try:
        futures = [pool.submit(run, job) for job in jobs]
        for future in progress(as_completed(futures), label, len(futures)):
            future.result()
        return [future.result() for future in futures]
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(eq=False)
class _Bar:
    label: str
    total: int
    """0 if it is not known."""
    start: float
    done: int = 0


class _StatusLine:
    def __init__(self) -> None:
        self._bars: list[_Bar] = []  # of the open loops, outermost first
        self._text, self._drawn_at, self._lock = "", 0.0, RLock()

    def tracked(self, items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
        self._bars.append(bar := _Bar(label, total or length_hint(items), monotonic()))
        try:
            for item in items:
                if not self._text or monotonic() - self._drawn_at >= _INTERVAL:
                    self._draw()
                yield item
                bar.done += 1
        finally:
            self._bars.remove(bar)
            if monotonic() - bar.start >= _DELAY:
                self.show("")

    def show(self, text: str) -> None:
        with self._lock:
            if text != self._text:
                print("", text.ljust(len(self._text)), "", sep="\r", end="", file=sys.stderr)
                sys.stderr.flush()
                self._text = text

    def _draw(self) -> None:
        self._drawn_at = now = monotonic()
        if due := [bar for bar in self._bars if now - bar.start >= _DELAY]:
            self.show(_rendered(due, now))


_line = _StatusLine()


def _rendered(bars: list[_Bar], now: float) -> str:
    # Imported here, so that only a call which is already slow pays for it.
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    cells: list[str | ProgressBar] = []
    for bar in bars:
        count = f"{bar.done:,}/{bar.total:,}" if bar.total else f"{bar.done:,}"
        cells += [bar.label, *[ProgressBar(bar.total, bar.done, width=16)] * bool(bar.total)]
        cells += [f"{count} [{now - bar.start:.0f} s] "]
    row = Table.grid(padding=(0, 1))
    row.add_row(*cells)
    console = Console(stderr=True, force_jupyter=False, color_system=None, markup=False)
    options = console.options.update(width=console.width - 1)  # a full line would wrap
    return "".join(segment.text for segment in console.render_lines(row, options, pad=False)[0])
