"""Tests of reading results files of each format version."""

import pytest
from helpers import ROOT, load_jsonl, save_jsonl

from propme.errors import PropMeError
from propme.formats.results import ReportTrace, decode_result, read_results

FORMAT_1_PATH, FORMAT_2_PATH = (ROOT / f"tests/stored/{version}/prefix/prefix_results.jsonl" for version in (1, 2))


def test_format_1_result_is_upgraded_as_unchecked():
    line, stored = FORMAT_1_PATH.read_bytes().splitlines()[0], load_jsonl(FORMAT_1_PATH)[0]
    result = decode_result(line, ReportTrace, FORMAT_1_PATH, 0)
    assert (result.leaks, result.generation, result.longest_copy) == (None, stored["generation"], 12)


def test_read_results_rejects_unchecked_results():
    with pytest.raises(PropMeError, match=r"line 1: .*leaks.*trace again"):
        list(read_results(FORMAT_1_PATH))


def test_read_results_rejects_newer_format_version(tmp_path):
    path = save_jsonl(tmp_path / "results.jsonl", [load_jsonl(FORMAT_2_PATH)[0] | {"format_version": 20}])
    with pytest.raises(PropMeError, match="upgrade PropMe"):
        list(read_results(path))


def test_read_results_accepts_reformatted_lines(tmp_path):
    path = save_jsonl(tmp_path / "results.jsonl", load_jsonl(FORMAT_2_PATH))
    assert list(read_results(path)) == list(read_results(FORMAT_2_PATH))
