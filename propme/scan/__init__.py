"""Index-free tracing: the generations stay in memory while the corpus is streamed. See docs/scanning.md."""
