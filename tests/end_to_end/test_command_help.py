"""Tests of the `propme` command's help."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, run_script

from propme.cli.command import find_scripts


def run_propme(*arguments):
    command = [sys.executable, "-m", "propme", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def parse_command_names(help_text):
    return [name for label in re.findall(r"^  (\S.*?)  ", help_text, re.M) for name in label.split(", ")]


def test_help_lists_only_main_commands():
    help_text = run_propme("--help")
    assert parse_command_names(help_text) == [
        *("quickstart", "audit", "map", "run", "index", "extract-prefixes"),
        *("generate", "generate-vllm", "trace", "extraction", "propensity", "report"),
    ]
    assert "--help-all" in help_text


def test_help_all_lists_every_script():
    assert set(parse_command_names(run_propme("--help-all"))) >= {stem.replace("_", "-") for stem in find_scripts()}


@pytest.mark.parametrize("name", ["audit", "run", "trace", "simple-trace", "validation-full-dynaword"])
def test_usage_line_has_command_name(name):
    assert run_propme(name, "--help").split()[:3] == ["usage:", "propme", name]


def test_usage_line_has_file_name_when_run_as_script():
    assert run_script("audit", "--help").stdout.startswith("usage: audit.py ")
