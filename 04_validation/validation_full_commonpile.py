"""Validate an index of the Common Pile as the paper traces it: partial queries in `mixed` mode.

python 04_validation/validation_full_commonpile.py --index-dir commonpile_index/
"""

from validation_full import main, run_main

if __name__ == "__main__":
    run_main(lambda: main(__doc__, "commonpile", "mixed"))
