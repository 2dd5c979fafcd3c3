"""The best that any learner can do: information bounds, training, and their comparison."""
