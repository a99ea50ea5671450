"""The validation scripts of stage 04."""

import json
import shutil
import sys

import corpora
import numpy as np
import pytest
from helpers import get_script_error, run_script, run_script_unchecked

import propme
from propme.validation.integrity import _find_first_inversion, verify_index
from propme.validation.known_answers import check_known_answers, get_known_texts


def test_known_answers_pass_only_on_dummy_corpus(mixed_index, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # The script must work offline.
    assert "16 of 16" in run_script("validation", "-v").stdout
    index = propme.Index(mixed_index)
    traces = propme.trace(index, [text for text, _ in get_known_texts().values()])
    assert (
        sum(check.actual != check.expected for check in check_known_answers(index, list(traces), traces.summary())) > 8
    )


@pytest.mark.parametrize(
    ("script_suffix", "corpus"), [("", "index"), ("_dynaword", "dynaword"), ("_commonpile", "commonpile")]
)
def test_validation_full_passes_on_valid_index(tmp_path, mixed_index, script_suffix, corpus):
    run_script(
        f"validation_full{script_suffix}", "--index-dir", mixed_index, "-n", 15, "--min-query-tokens", 12, cwd=tmp_path
    )
    summary = json.loads((tmp_path / f"04_validation/output/validation_full_summary_{corpus}.json").read_text())
    assert (summary["queries"], summary["pass_rate"], summary["partial_end_pass_rate"]) == (60, 1, 1)
    assert summary["config"]["partial_match_mode"] == ("text" if script_suffix == "_dynaword" else "mixed")
    assert len(list((tmp_path / "04_validation/output").iterdir())) == 5


def test_validation_full_accepts_replacement_character_at_query_end(tmp_path, byte_level):
    """Half of the shuffles put U+FFFD last, and a full match rightly ignores it there."""
    index = corpora.build_test_index(["\ufffd lighthouse"] * 4, tmp_path, byte_level)
    flags = ["--index-dir", *index.directories, "-n", 4, "--min-query-tokens", 2]
    assert "over 16 queries; 0 false matches" in run_script("validation_full", *flags, cwd=tmp_path).stdout


def test_validation_full_rejects_too_few_documents(tmp_path, mixed_index):
    assert "only 120 of" in get_script_error("validation_full", "--index-dir", mixed_index, "-n", 500, cwd=tmp_path)


def test_validation_detects_shuffled_suffix_array(tmp_path, mixed_index):
    run_script("verify_index", "--index-dir", mixed_index, "--full")
    directory = shutil.copytree(mixed_index, tmp_path / "index")
    suffix_array = np.memmap(directory / "table.0", np.uint8).reshape(-1, 3)
    np.random.default_rng(0).shuffle(suffix_array[len(suffix_array) * 31 // 60 : len(suffix_array) * 32 // 60 - 70])
    assert "out of order" in get_script_error("verify_index", "--index-dir", directory)
    assert run_script_unchecked("validation_full", "--index-dir", directory, "-n", 60, cwd=tmp_path).returncode == 1


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("file_stem", ["tokenized", "table", "offset", "metadata", "metaoff", "keys"])
def test_verify_index_detects_single_corrupt_byte(tmp_path, mixed_index, file_stem, has_manifest):
    directory = shutil.copytree(mixed_index, tmp_path / "index")
    if not has_manifest:
        (directory / "manifest.json").unlink()
    data = np.memmap(directory / f"{file_stem}.0", np.uint8)
    data[data.tobytes().index(b"{", 999) if file_stem == "metadata" else len(data) // 7 // 24 * 24] ^= 6
    with pytest.raises(propme.PropMeError, match=str(directory)):
        list(verify_index(propme.Index(directory), full=True, seed=0))


def test_find_first_inversion_matches_byte_comparison():
    rng = np.random.default_rng(0)
    text = (rng.random(90) < 0.05).astype(np.uint8)
    for first, second, depth in rng.integers(1, 90, (3000, 3)):
        is_inverted = first == second or text[first : first + depth].tobytes() > text[second : second + depth].tobytes()
        assert (_find_first_inversion(text, np.array([first]), np.array([second]), depth) == 0) == is_inverted
