"""The general regimes: the best fixed queries and the best strategy, with any predictor."""

from collections.abc import Iterator, Sequence

from numpy.typing import ArrayLike

from jaxadapt.core.family import RegimeName
from jaxadapt.core.learners import InContext
from jaxadapt.regimes.answers import queries_only, say_zero
from jaxadapt.regimes.general.continuous import add_estimates
from jaxadapt.regimes.general.finite import FiniteGame, blind_learner
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime.clock import require_time

_FIXED, _ADAPTIVE = RegimeName.IC_G, RegimeName.A_G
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
        game.narrow(_FIXED, effort=0)  # counting bounds alone, since integer programs are slow
        for regime in _ADAPTIVE, _FIXED:
            game.narrow(regime, effort=1)
            game.add_learners(regime)
        add_estimates(game, budgets, anywhere=candidates is None)
        return

    game = FiniteGame.greedy(known, table, budgets)
    for regime in _FIXED, _ADAPTIVE:  # cheap, and an answer if the first round does not end
        game.add_learners(regime, measure=False)
    for effort in _EFFORTS:
        closed = [game.narrow(regime, effort) for regime in (_ADAPTIVE, _FIXED)]
        for regime in _FIXED, _ADAPTIVE:
            game.add_learners(regime)
        if all(closed):
            return
        yield
