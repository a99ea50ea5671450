#!/usr/bin/env bash
# Lint, type-check and test. Creates .venv and installs into it if needed. Arguments are passed to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
PROPME_INSTALL='.[test]' source memorization_experiment/steps/environment.sh

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
"$PYTHON" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache

# Precompile: if Python cannot write bytecode, each of the hundreds of test subprocesses would recompile the package.
"$PYTHON" -m compileall -q propme
# There is one pytest worker per core, so limit torch to one thread.
OMP_NUM_THREADS=1 "$PYTHON" -m pytest -q -n auto --maxprocesses 8 --dist loadfile "$@"
