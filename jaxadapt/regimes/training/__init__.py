"""Realizable learners by gradient descent: query points, query maps and predictor together."""

from jaxadapt.regimes.training.driver import Trained, train, train_both

__all__ = ["Trained", "train", "train_both"]
