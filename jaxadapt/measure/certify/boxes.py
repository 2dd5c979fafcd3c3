"""Batches of boxes, and how they are divided."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxadapt.measure.certify.arithmetic.cases import CELL, LEAST, MOST
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask
from jaxadapt.runtime.arguments import Floats

MOST_ASSUMPTIONS = 32
_FINEST = 2.0**-64
"""An edge is not halved below this share of the whole. Near 0, floats would allow 1,000 more."""
_ENUMERATED = 4096
"""Integer edges are halved before any other, once they span no more combinations than this."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """One row for each box. A box stands for its points at which its assumptions hold."""

    lo: Floats
    hi: Floats
    assumptions: Floats
    upper: Floats
    """A proved bound on the error there, or infinity."""
    blame: Floats
    """How much of the bound's looseness each edge causes."""
    undecided: Floats
    """The case distinction to make next, if its cell is not -1: see `Cases`."""
    looseness: Floats
    """What it was when it last fell markedly."""
    stalls: Floats
    """How many times the box has been divided since then."""
    symbols: Floats
    """How many its last enclosure needed, which predicts the cost of the next."""

    @classmethod
    def whole(cls, lo: Floats, hi: Floats) -> "Boxes":
        unknown, none = np.full(1, np.inf), np.zeros(1)
        return cls(
            *(lo[None], hi[None], np.empty((1, 0, 3)), unknown, np.ones((1, len(lo)))),
            *(np.full((1, 3), -1.0), unknown, none, none),
        )

    @classmethod
    def joined(cls, parts: list["Boxes"]) -> "Boxes":
        count = max(part.assumptions.shape[1] for part in parts)
        columns = zip(*(part._with_room(count)._arrays() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.upper)

    def __getitem__(self, rows: Any) -> "Boxes":
        return Boxes(*(array[rows] for array in self._arrays()))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def ball(self) -> tuple[Floats, Floats]:
        """Centres and radii that cover the boxes."""
        return Interval(self.lo, self.hi).ball()

    def combinations(self, integer: Mask) -> Floats:
        """How many values the integer coordinates take, or 1 if they are too many to list."""
        counts = np.where(integer, self.hi - self.lo + 1, 1).prod(axis=1)
        return np.where(counts <= _ENUMERATED, counts, 1)

    def divided(self, whole: Interval, integer: Mask) -> tuple["Boxes", "Boxes"]:
        """Two parts of each box that cover it, and apart from them the boxes that have none."""
        middle = self.lo / 2 + self.hi / 2
        share = (self.hi - self.lo) / (whole.hi - whole.lo)
        halvable = np.where(
            integer, share > 0, (self.lo < middle) & (middle < self.hi) & (share > _FINEST)
        )
        enumerating = self.combinations(integer) > 1

        # Blame is a heuristic, so a box that has long stalled also takes turns at its widest edge.
        blame = np.where(halvable, self.blame, 0)
        unguided = ~(blame.sum(axis=1) > 0) | (self.stalls > 2 * len(integer) + 2) & (
            self.stalls % 2 == 1
        )
        score = np.where(unguided[:, None], share, blame)
        score = np.where(enumerating[:, None], share * integer, score)

        made = (self.assumptions[..., CELL] >= 0).sum(axis=1)
        by_case = (self.undecided[:, CELL] >= 0) & (made < MOST_ASSUMPTIONS) & ~enumerating
        by_edge = halvable.any(axis=1) & ~by_case

        edge = np.where(halvable, score, -1)[by_edge].argmax(axis=1) if by_edge.any() else []
        parts = self[by_edge]._halves(np.asarray(edge, int), integer)
        if by_case.any():
            parts = Boxes.joined([parts, self[by_case]._cases(made[by_case])])
        return parts, self[~(by_edge | by_case)]

    def _halves(self, edge: Any, integer: Mask) -> "Boxes":
        halves = self[np.arange(len(self)).repeat(2)]
        rows = np.arange(0, len(halves), 2)
        lo, hi = halves.lo[rows, edge], halves.hi[rows, edge]
        middle = np.where(integer[edge], lo + (hi - lo) // 2, lo / 2 + hi / 2)
        halves.hi[rows, edge], halves.lo[rows + 1, edge] = middle, middle + integer[edge]
        halves.blame[np.arange(len(halves)), edge.repeat(2)] /= 2
        return halves

    def _cases(self, made: Any) -> "Boxes":
        cases = self._with_room(made.max() + 1)[np.arange(len(self)).repeat(2)]
        assumed = cases.undecided.copy()
        middle = (self.undecided[:, LEAST] + self.undecided[:, MOST]) // 2
        assumed[::2, MOST], assumed[1::2, LEAST] = middle, middle + 1
        cases.assumptions[np.arange(len(cases)), made.repeat(2)] = assumed
        cases.undecided[:] = -1
        return cases

    def _with_room(self, count: int) -> "Boxes":
        if (more := count - self.assumptions.shape[1]) <= 0:
            return self
        blank = np.full((len(self), more, 3), -1.0)
        return replace(self, assumptions=np.concatenate([self.assumptions, blank], axis=1))

    def _arrays(self) -> list[Floats]:
        return [getattr(self, field.name) for field in fields(self)]
