"""Validate an index of Dynaword as the paper traces it: partial queries in `text` mode.

python 04_validation/validation_full_dynaword.py --index-dir dynaword_index/
"""

from validation_full import main, run_main

if __name__ == "__main__":
    run_main(lambda: main(__doc__, "dynaword", "text"))
