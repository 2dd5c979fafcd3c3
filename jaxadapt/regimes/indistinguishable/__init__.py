"""Two tasks, one context: what no predictor can do with a learner's queries."""

from jaxadapt.regimes.indistinguishable.find import indistinguishable
from jaxadapt.regimes.indistinguishable.replay import TwoTasks

__all__ = ["TwoTasks", "indistinguishable"]
