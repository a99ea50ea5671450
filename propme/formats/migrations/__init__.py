"""Upgrade files of older format versions once, on load, so that other code sees only the current version."""
