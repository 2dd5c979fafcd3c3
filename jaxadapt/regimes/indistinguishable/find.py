"""The order in which two-task witnesses are sought."""

from dataclasses import replace

import numpy as np

from jaxadapt.core.bounds import ZERO, Bound, Strength
from jaxadapt.core.family import Family, require_family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.indistinguishable.ascent import Outcome
from jaxadapt.regimes.indistinguishable.climbing import climb
from jaxadapt.regimes.indistinguishable.grouping import widest_pairs
from jaxadapt.regimes.indistinguishable.oracle import queries_only
from jaxadapt.regimes.indistinguishable.replay import Replay, TwoTasks, vetted
from jaxadapt.runtime.arguments import Floats, whole_number
from jaxadapt.runtime.hosts import on_this_host

_SLACK = 2**10
"""A replay rounds differently from a batch, and an agent's queries may amplify the difference."""
_NO_PAIR = replace(ZERO, evidence="no two different tasks with one context were found")


@on_this_host()
def indistinguishable(family: Family, learner: Learner, *, seed: int = 0) -> TwoTasks:
    """Two tasks that give `learner` one context and differ as much as possible at some input.

    Half their gap bounds from below the error of every predictor that uses these queries. The
    family's `adversary` is asked first. Otherwise tasks are grouped by context, all of them if they
    are few enough, and a search widens the best pairs. If none is found, `lower` is 0.

    >>> import jaxadapt as ja
    >>> steps = ja.Family(lambda t, x: 1.0 * (x >= t), ja.Integers(4), ja.Integers(4))
    >>> pair = indistinguishable(steps, ja.InContext([0, 1], lambda context, x: 0.0))
    >>> pair.lower, [int(task) for task in pair.tasks], int(pair.x)
    (0.5, [2, 3], 2)
    """
    problem, seed = queries_only(require_family(family), learner), whole_number("seed", seed)
    if (claim := family.adversary(learner)) is None:
        return searched(problem, seed)
    trial, replay = vetted(family, problem, claim)
    if claim.proof is not None:
        return replace(replay.pair, lower_bound=claim.proof)
    first, second, x = np.split(trial, np.array([1, 2]) * problem.tasks.dim)
    return searched(problem, seed, hints=np.stack([trial, np.concatenate([second, first, x])]))


def searched(problem: Problem, seed: int, *, hints: Floats | None = None) -> TwoTasks:
    """The widest pair that grouping and then climbing find."""
    grouped = widest_pairs(problem, seed)
    starts = grouped.trials if hints is None else np.vstack([hints, grouped.trials])
    if not grouped.exhaustive:
        return strongest(problem, climb(problem, starts, seed))
    replays = (Replay.of(problem, trial, slack=_SLACK) for trial in starts)
    agreeing = [replay for replay in replays if replay.contexts_agree and replay.half_gap]
    best = max(
        agreeing, key=lambda r: r.half_gap - r.rounding * bool(r.pair.mismatch), default=None
    )
    pair = best.judged(problem) if best else _no_pair(problem)
    why = "the midrange of the tasks that fit a context, checked on every task and input"
    upper = Bound(max(grouped.largest_gap / 2, pair.lower), Strength.NUMERICAL, why)
    return replace(pair, upper_bound=upper)


def strongest(problem: Problem, found: Outcome) -> TwoTasks:
    """The first of a search's trials that survives a replay."""
    for trial, gap, scale, flat in zip(
        found.trial, found.gap, found.scale, found.flat, strict=True
    ):
        replay = Replay.of(problem, trial, scale, _SLACK)
        noise = _SLACK * replay.rounding
        if gap <= noise * (replay.pair.mismatch > 0 or not flat):
            break  # contexts that differ by rounding explain a gap this small
        if replay.contexts_agree and 2 * replay.half_gap >= max(gap - noise, gap / 2):
            return replay.judged(problem)
    return _no_pair(problem)


def _no_pair(problem: Problem) -> TwoTasks:
    """One task twice."""
    trial = np.concatenate([problem.tasks.lower, problem.pairs.lower])
    return replace(Replay.of(problem, trial).pair, lower_bound=_NO_PAIR)
