"""Build, open and search indexes in infini-gram's format."""

from propme.index.index import Index, Position

__all__ = ["Index", "Position"]
