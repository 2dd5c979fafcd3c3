"""Fast ways to evaluate a function on every pair of a tile of tasks and a tile of inputs."""
