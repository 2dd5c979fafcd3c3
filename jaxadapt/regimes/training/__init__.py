"""Realizable learners by gradient descent: query points, query maps and predictor together."""

from jaxadapt.regimes.training.driver import Trained, can_train, check_budgets, train, train_both

__all__ = ["Trained", "can_train", "check_budgets", "train", "train_both"]
