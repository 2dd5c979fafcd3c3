"""What a source of evidence hands to `compare`."""

from dataclasses import dataclass, field

from jaxadapt.core.bounds import Bound
from jaxadapt.core.family import Lemma
from jaxadapt.core.learners import Learner


@dataclass(frozen=True, eq=False)
class Entrant:
    """A learner whose worst case bounds its regimes from above."""

    name: str
    learner: Learner
    error: Bound | None = None
    """An upper bound on its worst case, if one is known. Otherwise `compare` measures it."""


@dataclass(frozen=True, eq=False)
class Findings:
    """Bounds on whole regimes, and learners, at one pair of budgets."""

    lemmas: list[Lemma] = field(default_factory=list)
    entrants: list[Entrant] = field(default_factory=list)
