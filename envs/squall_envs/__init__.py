"""The built-in tasks. A task defines the environment or dataset that agents learn from, and the score of a run."""
