"""How training changes as it goes, and how far along it is."""

import math
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

ROUND = 25
"""The steps between two visits of the adversary."""


class Stage(NamedTuple):
    """The settings of one round."""

    rate: float
    half_width: float
    """Of the central differences, as a share of each side of the domain."""
    power: float
    """The p of the p-norm loss, which nears the worst case as it grows."""
    focus: float
    """The share of examples that are drawn where the error is."""
    pruned: float
    """The share of the pruning that is done."""

    @classmethod
    def at(cls, done: float) -> "Stage":
        """First the mean error of a blurred problem, at last the worst of the true one."""
        return cls(
            rate=0.04 * min(1, 0.25 + 40 * done, (1 - done) / 0.6),
            half_width=0.5 * 0.01**done,
            power=2 + 6 * done,
            focus=0.7 * min(1, 2 * done),
            pruned=min(1, max(0, (done - 0.2) / 0.45)),
        )


def shares_done(rounds: int, deadline: float = math.inf) -> Iterator[float]:
    """The share of the schedule behind each round. It hurries if it would miss the deadline."""
    yield 0.0
    start = monotonic()  # the first round compiled, which says nothing of the pace
    for index in range(1, rounds):
        now = monotonic()
        if now >= deadline:
            return
        yield max(index / rounds, (now - start) / (deadline - start))
