"""Find memorized text of any kind from token log-probabilities, with no detector."""
