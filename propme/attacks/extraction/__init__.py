"""The prefix attack, which tests whether a model reproduces the true continuation of a prefix."""
