"""What `certify` returns."""

from dataclasses import dataclass
from enum import StrEnum

from jaxadapt.measure.results import WorstCase


class Stop(StrEnum):
    """Why `certify` stopped. The bracket is valid in every case."""

    TOLERANCE = "tolerance"
    TIME = "time"
    MEMORY = "memory"
    RESOLUTION = "resolution"


_ADVICE = {
    Stop.TOLERANCE: "the bracket is within tol",
    Stop.TIME: "time ran out; raise seconds or tol",
    Stop.MEMORY: "too many boxes were open; raise tol",
    Stop.RESOLUTION: "no division narrows the bracket; raise tol, or look for a pole or a tie",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate(WorstCase):
    """A worst case with both ends proved, unless `upper` is infinite."""

    stopped: Stop
    boxes: int
    """How many boxes were bounded."""

    @property
    def advice(self) -> str:
        """Why it stopped, and what to try."""
        return _ADVICE[self.stopped]

    def __repr__(self) -> str:
        ending = f"stopped after {self.boxes:,} boxes: {self.advice}"
        return f"{super().__repr__()}\n  {ending}"
