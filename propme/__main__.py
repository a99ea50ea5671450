"""The entry point of `python -m propme`."""

from propme.cli.command import main

main()
