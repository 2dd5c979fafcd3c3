"""The one clock. Effort is counted in steps; the clock only stops work, and remembers that it did.

Nothing may plan by it, so that a run which finishes gives one result on any machine.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from jaxadapt.runtime.arguments import number_between


class OutOfTime(Exception):
    """The deadline passed in the middle of a step."""


@dataclass(eq=False)
class Clock:
    deadline: float
    outer: "Clock | None" = None
    cut_short: bool = False
    """Whether some work under it has stopped for want of time."""


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[Clock]:
    """Stop the work inside after `seconds`, or when an enclosing limit does."""
    allowed = math.inf if seconds is None else number_between("seconds", seconds, 0, math.inf)
    outer = _clock.get()
    deadline = min(monotonic() + allowed, outer.deadline if outer else math.inf)
    with _running(Clock(deadline, outer)) as clock:
        yield clock


@contextmanager
def no_time_limit() -> Iterator[None]:
    """For the little work without which there would be no result at all."""
    with _running(Clock(math.inf)):
        yield


def out_of_time() -> bool:
    """Ask only before work that is then skipped, since a yes marks the result as cut short."""
    clock = _clock.get()
    if clock is None or clock.deadline == math.inf or monotonic() <= clock.deadline:
        return False
    while clock:
        clock.cut_short, clock = True, clock.outer
    return True


def require_time() -> None:
    if out_of_time():
        raise OutOfTime


def seconds_left() -> float:
    """For a library that keeps its own clock."""
    clock = _clock.get()
    return max(clock.deadline - monotonic(), 0) if clock else math.inf


@contextmanager
def _running(clock: Clock) -> Iterator[Clock]:
    token = _clock.set(clock)
    try:
        yield clock
    finally:
        _clock.reset(token)
