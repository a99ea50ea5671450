"""Tests that installs from a wheel and a git URL work outside the checkout, with a read-only package directory."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv

import pytest
from helpers import ROOT
from huggingface_hub.constants import HF_HOME

from propme.cli.command import find_scripts


def run_checked(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_package(tmp_path, install_method):
    """Install PropMe, and return a function that runs its command in the directory `empty`."""
    source, venv_directory, working_directory = tmp_path / "source", tmp_path / "environment", tmp_path / "empty"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__", "*.egg-info", "tests"))
    shutil.rmtree(source / "build", ignore_errors=True)  # Stale build files would be included in the wheel.
    if install_method == "wheel":
        run_checked(sys.executable, "-m", "build", "--wheel", source)
        (target,) = source.glob("dist/*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m."],
        ):
            run_checked("git", *arguments, cwd=source)
        target = f"git+{source.as_uri()}"
    variables = {key: value for key, value in os.environ.items() if key not in ("PYTHON", "PYTHONPATH")}
    venv.create(venv_directory)
    pip_command = [sys.executable, "-m", "pip", "--python", venv_directory]
    run_checked(*pip_command, "install", "--no-deps", "--no-compile", target, env=variables)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])  # Avoids installing torch again.
    # A file blocks writes even for root, unlike permissions.
    for directory in {path.parent for path in site_packages.glob("propme/**/*.py")}:
        (directory / "__pycache__").touch()

    working_directory.mkdir()
    variables |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": HF_HOME}

    def run_propme(*arguments, **extra_variables):
        return run_checked(
            venv_directory / "bin/propme", *arguments, cwd=working_directory, env=variables | extra_variables
        )

    return run_propme


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_install_includes_every_command_and_preset(tmp_path, install_method):
    run_propme = install_package(tmp_path, install_method)
    usage = run_propme("--help-all")
    assert all(name.replace("_", "-") in usage for name in find_scripts())
    assert "dynaword-generations" in run_propme("run", "--list")


@pytest.mark.slow
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_install_runs_validation_and_quickstart(tmp_path, install_method):
    run_propme, working_directory = install_package(tmp_path, install_method), tmp_path / "empty"
    assert "16 of 16" in run_propme("validation")
    assert any((tmp_path / "cache").rglob("*.nbi"))
    run_propme("quickstart", NUM_PROMPTS="4", NEW_TOKENS="8")
    assert json.loads((working_directory / "outputs/quickstart/propensity.json").read_text())["non_prefix_settings"]
    assert (working_directory / "outputs/quickstart/report.html").stat().st_size > 10_000
