"""Verify the integrity of an index, and the recall and precision of tracing on it."""
