"""Tests of script imports and wheel contents. import-linter checks the package's layers."""

import ast
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT

from propme.cli.command import find_scripts

# Prints each script's path, the first word of its --help, and the heavy modules that are imported by then.
HELP_PROGRAM = """
import contextlib, io, pathlib, sys
from propme.cli.command import run_script

for script in sys.argv[1:]:
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as stdout, contextlib.suppress(SystemExit):
        run_script(pathlib.Path(script), ["--help"])
    stdout.seek(0)
    heavy_modules = sys.modules.keys() & {"numba", "torch", "transformers", "matplotlib", "openai", "pyarrow"}
    print(script, stdout.read().split()[0], sorted(heavy_modules))
"""


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.glob("0*/*.py")), ids=lambda path: path.name)
def test_numbered_stages_import_no_model_library(path):
    assert not [name for name in iter_imports(path) if name.startswith(("torch", "transformers", "propme.generation"))]


def test_help_imports_no_heavy_modules():
    scripts = [str(path) for path in find_scripts().values() if path.suffix == ".py"]
    lines = subprocess.check_output([sys.executable, "-c", HELP_PROGRAM, *scripts], text=True, cwd=ROOT).splitlines()
    assert lines == [f"{script} usage: []" for script in scripts]


def test_wheel_includes_every_package():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("propme/**/*.py")} <= set(
        listed_packages
    )
