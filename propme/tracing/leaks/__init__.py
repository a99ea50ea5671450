"""Find a generation's leaks: passages, whole records and secrets. docs/leaks.md defines them."""
