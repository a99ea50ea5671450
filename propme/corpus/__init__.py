"""Discover a corpus's files and read their documents, for indexing and for scanning."""
