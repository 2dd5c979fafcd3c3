"""From enclosures on boxes to their bounds, the parts worth keeping, and where to divide them."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from jaxadapt.measure.certify.arithmetic.cases import Cases
from jaxadapt.measure.certify.arithmetic.forms import Enclosure, Form
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask, down, up
from jaxadapt.measure.certify.arithmetic.planes import given, planes
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.measure.certify.boxes import Boxes
from jaxadapt.measure.certify.prover import Prover
from jaxadapt.runtime.arguments import Floats

_SLOPE_BLAME = 0.1
"""An edge's own slope loosens nothing, so it counts for little in the choice of edge."""
_MARKED_FALL = 0.75
_PATIENCE = 3
"""After this many divisions without such a fall, halving edges is taken not to help."""
_FEW_CASES = 3


@dataclass(frozen=True, eq=False)
class Examination:
    boxes: Boxes
    """With new bounds, and cut down to where the error may exceed the threshold."""
    cut: bool
    """Whether a part was cut off, of which we know only that it is below the threshold."""
    peaks: Floats
    """For each box, a corner where the error, or a query's excess, promises to be large."""
    exhausted: Mask
    """Where nothing but rounding is left to narrow."""


def examine(prover: Prover, boxes: Boxes, threshold: float, deadline: float) -> Examination:
    cases, whole = Cases(boxes.assumptions), Interval(boxes.lo, boxes.hi)
    (error, excess, finite), symbols = prover.on(whole, cases, deadline)

    # A box is done when each of these is within its limit, so only the others get more work.
    goals = Enclosure.joined([error, -error, excess])
    is_query = np.arange(goals.span.hi.shape[1]) >= 2
    limits, tops = np.where(is_query, 0, threshold), goals.span.hi
    met = (tops <= limits).all(axis=0)
    unmet = np.flatnonzero(~met if not met.all() else ~is_query)
    forms = goals.form.map(lambda x: x[..., unmet])
    best, needed = _tightened(symbols, cases, forms, limits[unmet], boxes)
    tops[:, unmet] = np.fmin(tops[:, unmet], best.highest())

    over = ~(tops <= limits)
    sound = finite & ~over[:, is_query].any(axis=1)
    upper = np.minimum(boxes.upper, np.where(sound, tops[:, :2].max(axis=1), np.inf))
    kept = _hull(needed, over[:, unmet]).where(finite[:, None], whole)
    cut = (upper > threshold) & ((kept.lo > boxes.lo) | (kept.hi < boxes.hi)).any(axis=1)
    kept = _possible(kept, cases, boxes, prover.integer)
    upper = np.where(kept.defined.all(axis=1), upper, np.minimum(upper, threshold))
    upper[cases.impossible] = 0

    urgency = np.where(sound[:, None] | is_query, tops - limits, -np.inf)[:, unmet]
    plane = best.map(lambda x: x[..., np.arange(len(boxes)), urgency.argmax(axis=1)])
    slopes = plane.padded(prover.dim).T
    peaks = np.select([slopes > 0, slopes < 0], [boxes.hi, boxes.lo], boxes.ball()[0])
    shrinkage = (kept.hi - kept.lo) / (boxes.hi - boxes.lo)
    boxes = replace(boxes, lo=kept.lo, hi=kept.hi, upper=upper)
    boxes = _advised(boxes, symbols, cases, plane, finite, shrinkage)
    exhausted = finite & (plane.radius() <= plane.slack) & (plane.slack < np.inf)
    exhausted &= (boxes.stalls >= _PATIENCE) & (cases.doubt == 0) & (not symbols.crowded)
    exhausted &= (boxes.assumptions < 0).all(axis=(1, 2))  # else no point may come near the bound
    return Examination(boxes, bool(cut.any()), peaks, exhausted)


def _tightened(
    symbols: Symbols, cases: Cases, goals: Form, limits: Floats, boxes: Boxes
) -> tuple[Form, Interval]:
    """The lowest plane over each goal, and the part of the box where every plane tops the limit."""
    best, needed = goals, _reaching(goals, limits, boxes)
    for plane in chain(planes(symbols, goals), given(cases.conditions, goals)):
        best = plane.where(plane.highest() < best.highest(), best)
        reaching = _reaching(plane, limits, boxes)
        needed = needed.meet(reaching.lo, reaching.hi)
    return best, needed


def _reaching(plane: Form, limits: Floats, boxes: Boxes) -> Interval:
    """Ends, of shape (coordinates, boxes, goals), outside which `plane` is below its limit."""
    centre, radius, lo, hi = (x.T[..., None] for x in (*boxes.ball(), boxes.lo, boxes.hi))
    slopes = plane.padded(len(centre))
    inward = down(down(1 - up(up(plane.highest() - limits) / abs(slopes))) * radius)
    return Interval(
        np.fmax(lo, np.where(slopes > 0, down(centre + inward), lo)),
        np.fmin(hi, np.where(slopes < 0, up(centre - inward), hi)),
    )


def _possible(kept: Interval, cases: Cases, boxes: Boxes, integer: Mask) -> Interval:
    """`kept`, cut to where the assumptions can hold, and to whole numbers where it must be."""
    for assumed, condition in cases.conditions:
        holds = _reaching(condition, np.zeros(1), boxes).map(lambda x: x[..., 0].T)
        kept = kept.meet(holds.lo, holds.hi).where(assumed[:, None], kept)
    return Interval(np.ceil(kept.lo), np.floor(kept.hi)).where(integer, kept)


def _hull(parts: Interval, wanted: Mask) -> Interval:
    """The smallest box around the wanted parts; its ends are crossed if there are none."""
    wanted = wanted & parts.defined.all(axis=0)
    return Interval(
        np.where(wanted, parts.lo, np.inf).min(axis=2).T,
        np.where(wanted, parts.hi, -np.inf).max(axis=2).T,
    )


def _advised(
    boxes: Boxes, symbols: Symbols, cases: Cases, plane: Form, finite: Mask, shrinkage: Floats
) -> Boxes:
    """`boxes` with what guides their division. None of it bears on soundness."""
    weights = abs(plane.padded(symbols.count))
    looseness = np.where(finite, weights[symbols.inputs :].sum(axis=0) + plane.slack, np.inf)
    weights[: symbols.inputs] *= _SLOPE_BLAME
    fell = looseness < _MARKED_FALL * boxes.looseness
    stalls = np.where(fell, 0, boxes.stalls + 1)
    by_case = (cases.doubt <= _FEW_CASES) | (stalls >= _PATIENCE)
    by_case |= ~(np.nextafter(boxes.lo, np.inf) < boxes.hi).any(axis=1)
    return replace(
        boxes,
        undecided=np.where(by_case[:, None], cases.undecided, -1),
        blame=np.nan_to_num(symbols.blame(weights).T * shrinkage, posinf=0) * finite[:, None],
        looseness=np.where(fell, looseness, boxes.looseness),
        stalls=stalls,
        symbols=symbols.used(len(boxes)),
    )
