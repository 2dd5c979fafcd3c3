"""Bounds on regimes, and the orderings that carry a bound from one regime or budget to another."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxadapt.core.family import Lemma, RegimeName
from jaxadapt.core.learners import Agent, Learner
from jaxadapt.nets.relu_net import ReluNet


class Budget(NamedTuple):
    """At most this many queries, and networks of at most this size."""

    queries: int
    weights: int | None


def regime_of(learner: Learner) -> RegimeName:
    """The most constrained regime that holds `learner`, given enough weights."""
    adaptive = isinstance(learner, Agent) and learner.budget > 1
    if learner.size is not None and isinstance(learner.predict, ReluNet):
        return "A_R" if adaptive else "IC_R"
    return "A_G" if adaptive else "IC_G"


@dataclass(frozen=True, eq=False)
class Evidence:
    """A lemma and the budget at which it holds."""

    lemma: Lemma
    budget: Budget

    def carried_to(self, regime: RegimeName, budget: Budget, dim: int) -> Lemma | None:
        """What it says about another regime and budget, on a domain of dimension `dim`.

        What a smaller class of learners achieves, a larger one does too. What the larger cannot,
        the smaller cannot either.
        """
        lemma = self.lemma
        sides = (lemma.regime, self.budget), (regime, budget)
        smaller, larger = sides if lemma.end == "upper" else sides[::-1]
        reasons = _inclusion(*smaller, *larger, dim, lemma.learner)
        if reasons is None:
            return None
        bound, learner = lemma.bound, lemma.learner
        if reasons:
            bound = replace(bound, evidence=f"{bound.evidence}; from {lemma.regime} by {reasons}")
        if learner and regime.startswith("A"):
            learner = learner.as_agent()
        return Lemma(regime, lemma.end, bound, learner)


def _inclusion(
    small: RegimeName,
    small_budget: Budget,
    large: RegimeName,
    large_budget: Budget,
    dim: int,
    learner: Learner | None,
) -> str | None:
    """Why every learner of the one class is matched in the other; None if it need not be."""
    small_weights, large_weights = (
        (budget.weights or 0) if name.endswith("R") else math.inf
        for name, budget in ((small, small_budget), (large, large_budget))
    )
    if small_budget.queries > large_budget.queries or small_weights > large_weights:
        return None
    if small.startswith("A") and large.startswith("IC"):
        return None
    reasons = []
    if small.startswith("IC") and large.startswith("A"):
        if large.endswith("R") and _size_as_agent(learner, small_budget, dim) > large_weights:
            return None
        reasons.append("Proposition 4.1")
    if small.endswith("R") and large.endswith("G"):
        reasons.append("Remark 3.3")
    return " and ".join(reasons)


def _size_as_agent(learner: Learner | None, budget: Budget, dim: int) -> int:
    """A constant query map costs a bias for each coordinate."""
    return (learner.as_agent().size or 0) if learner else dim * (budget.queries > 1)
