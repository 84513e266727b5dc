"""A linear head in the place of a run's training loop."""
