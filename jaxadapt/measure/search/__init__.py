"""Global maximisation over a region: scatter, climb the gradient, and hop where it fails."""

from jaxadapt.measure.search.driver import Maxima, maximise

__all__ = ["Maxima", "maximise"]
