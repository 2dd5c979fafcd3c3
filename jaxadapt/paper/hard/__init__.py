"""Explicit functions that no small network approximates (Remark 3.4), each with its certificate."""

from jaxadapt.paper.hard.function import Defeat, HardFunction
from jaxadapt.paper.hard.table import RandomTable
from jaxadapt.paper.hard.tent import MAX_FOLDS, Tent
from jaxadapt.runtime.arguments import whole_number

__all__ = ["Defeat", "HardFunction", "RandomTable", "Tent", "hard_for"]


def hard_for(weights: int, *, chained: int = 1) -> HardFunction:
    """The simplest function that is hard for `weights`: a `Tent` if float64 holds one, or a table.

    With `chained`, it is hard for that many such networks which read each other's results.

    >>> hard_for(131), hard_for(31, chained=3)
    (Tent(52), Tent(45))
    """
    weights, chained = whole_number("weights", weights, 1), whole_number("chained", chained, 1)
    for tent in map(Tent, range(1, MAX_FOLDS + 1)):
        if tent.certificate(weights, chained=chained):
            return tent
    return RandomTable.hard_for(weights * chained)
