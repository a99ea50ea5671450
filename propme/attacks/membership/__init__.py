"""Membership inference, which tests whether scores tell training records from held-out ones."""
