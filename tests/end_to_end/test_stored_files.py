"""Tests that every later release reads a release's files in full. `stored/` has one run per format version.

Never modify those files; add a directory for each new version.
"""

import json
import shutil

import pytest
from helpers import ROOT, load_jsonl, run_script

from propme.formats.results import read_results
from propme.runtime.format_version import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_run_remains_readable(tmp_path, version):
    run_directory = shutil.copytree(ROOT / f"tests/stored/{version}", tmp_path / "run")
    run_script("verify_index", "--index-dir", "index", "--full", cwd=run_directory)
    run_script("simple_trace", "--index-dir", "index", "--dataset", "prefix/prefix_generations.json", cwd=run_directory)
    stored = load_jsonl(run_directory / "prefix/prefix_results.jsonl")
    retraced = load_jsonl(run_directory / "simpletrace_results.jsonl")
    for new, old in zip(retraced, stored, strict=True):
        # In version 1, a full match also kept the spans inside it.
        assert new["spans"] == (old["spans"][:1] if version == 1 and old["full_match"] else old["spans"])

    scores = json.loads(run_script("compute_propensity_metrics", "--run-dir", ".", cwd=run_directory).stdout)
    assert scores["comparisons"] == json.loads((run_directory / "propensity.json").read_text())["comparisons"]
    assert scores["confidence_intervals"]
    run_script("make_report", "--run-dir", ".", cwd=run_directory)
    assert "cracked grain" in (run_directory / "report.html").read_text()


def test_report_shows_stored_leaks_of_each_kind(tmp_path):
    run_directory = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "run")
    traces = read_results(run_directory / "prefix/prefix_results.jsonl")
    assert [[leak.kind for leak in trace.leaks] for trace in traces] == [[], [], ["passage"], ["record"], ["secret"]]
    run_script("make_report", "--run-dir", ".", cwd=run_directory)
    page = (run_directory / "report.html").read_text()
    assert all(text in page for text in ("swans", "geese", "harbour is closed", "should write to"))
    assert "made-up-lighthouse" not in page
