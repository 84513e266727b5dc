"""Errors, files, locks, seeds and progress: nothing of this field."""
