"""The general regimes: the best fixed queries and the best strategy, with any predictor."""

from collections.abc import Iterator, Sequence

from numpy.typing import ArrayLike

from jaxadapt.core.learners import InContext
from jaxadapt.regimes.answers import queries_only, say_zero
from jaxadapt.regimes.general.continuous import add_estimates
from jaxadapt.regimes.general.finite import FiniteGame, blind_learner
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime.clock import require_time

_EFFORTS = [4**power for power in range(10)]
"""Iterative deepening: each round allows the solvers this many times their first allowance."""


def general_rounds(
    known: KnownBounds, budgets: Sequence[int], candidates: ArrayLike | None
) -> Iterator[None]:
    """Add lower ends for IC_G and A_G, and learners, to `known`. It pauses after each round.

    A family that a table holds gets rounds until its brackets close. A sample gives only
    estimates, so it gets one. `budgets` must increase. May raise `OutOfTime`.
    """
    if not budgets:
        return
    require_time()
    table = Table.of(queries_only(known.family, InContext([], say_zero)), candidates, known.seed)
    if not table.all_tasks:
        known.add_learner(*blind_learner(known.family, table))
        played = [budget for budget in budgets if budget == 0 or not table.singles_out]
        game = FiniteGame.greedy(known, table, played)
        game.narrow(_EFFORTS[0])
        game.add_learners()
        add_estimates(game, budgets, anywhere=candidates is None)
        return

    game = FiniteGame.greedy(known, table, budgets)
    game.add_learners(measure=False)  # cheap, and an answer if the first round does not end
    for effort in _EFFORTS:
        closed = game.narrow(effort)
        game.add_learners()
        if closed:
            return
        yield
