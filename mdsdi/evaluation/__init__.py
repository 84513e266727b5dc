"""Scoring models, choosing among them, and using one."""
