"""The grid, the search and the prover. Each takes an objective, and knows nothing of learners."""
