"""Reading of prompt files, and extraction of prompts from a corpus."""
