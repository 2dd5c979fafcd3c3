"""Pictures of tasks, learners and brackets.

Each function draws on `ax`, or on a new figure, and returns the axes. Colour is never the only
difference between two things.
"""

from jaxadapt.plots.brackets import against_queries, against_weights, regimes
from jaxadapt.plots.figures import address_spike, cubical_path, pointed_value
from jaxadapt.plots.studies import study
from jaxadapt.plots.tasks import task, two_tasks, witness

__all__ = [
    "address_spike",
    "against_queries",
    "against_weights",
    "cubical_path",
    "pointed_value",
    "regimes",
    "study",
    "task",
    "two_tasks",
    "witness",
]
