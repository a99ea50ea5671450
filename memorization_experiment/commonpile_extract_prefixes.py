"""Run cut_prefixes.py on the authors' Common Pile files."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cut_prefixes import main

from propme.cli import run_main

if __name__ == "__main__":
    run_main(lambda: main("commonpile"))
