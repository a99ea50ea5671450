"""File readers that corpora, prompts and generations share.

A reader returns all of the intended text, or raises an error that describes what the file contains.
"""
