"""One run: the loop, checkpoints, precision and its processes."""
