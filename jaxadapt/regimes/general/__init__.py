"""The general regimes: the best fixed queries and the best strategy, with any predictor."""

from jaxadapt.regimes.general.driver import general_findings

__all__ = ["general_findings"]
