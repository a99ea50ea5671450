"""Corpus discovery excludes PropMe's outputs, and never excludes user data in the same directory."""

import gzip
import json
import re
import shlex
import shutil

import corpora
import pytest
from helpers import ROOT, load_jsonl, run_script, save_jsonl

import propme
from propme.corpus.discovery import find_files
from propme.corpus.own_outputs import is_output_file
from propme.formats.migrations import unmarked_outputs
from propme.formats.results import read_results
from propme.runtime.journal import Journal

NOVEL_TEXT = "Purple walruses negotiate quarterly umbrella tariffs beneath the frozen orchard"


def list_corpus_files(directory):
    return [file.name for file in find_files([directory]).files]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory, byte_level):
    """A directory with a corpus, its index, and the output of each command under an uninformative file name."""
    directory = tmp_path_factory.mktemp("project")
    save_jsonl(directory / "corpus.jsonl", [{"text": text} for text in corpora.get_texts("prose")[:12]])
    propme.build_index(directory, directory / "index", byte_level, cpus=1)
    prompts_path = save_jsonl(tmp_path_factory.mktemp("elsewhere") / "written.jsonl", [{"text": NOVEL_TEXT}])
    index_flags = ["--index-dir", "index"]

    def get_output_flags(setting):
        results, summary = (f"run/{setting}/{setting}_{name}" for name in ("results.jsonl.zst", "summary.json"))
        return ["--results-output", results, "--summary-output", summary]

    for command in [
        ["compute_unigrams", *index_flags],
        ["make_prompts", "--setting", "specific", "--prompts", prompts_path, "--output-path", "a.jsonl"],
        ["make_prompts", "--setting", "unconditional", "--output-path", "b.txt"],
        ["extract_prefixes", *index_flags, "--num-docs", 2, "--output-path", "c.jsonl.gz"],
        ["sample_docs", *index_flags, "--output-path", "d.jsonl"],
        ["simple_trace", *index_flags, "--dataset", "a.jsonl", *get_output_flags("generic")],
        ["simple_trace", *index_flags, "--dataset", "c.jsonl.gz", *get_output_flags("prefix")],
        ["simple_trace", *index_flags, "--dataset", "c.jsonl.gz", "--shard", "1/2", "--results-output", "e.jsonl"],
        ["validation_full", *index_flags, "-n", 1],
        ["compute_propensity_metrics", "--run-dir", "run", "--output", "f.json", "--table", "--plot"],
        ["make_report", "--run-dir", "run", "--output", "g.html"],
    ]:
        run_script(*command, cwd=directory)
    shutil.copytree(ROOT / "tests/stored", directory / "stored")
    shutil.copy(directory / "stored/1/prefix/prefix_generations.json", directory / "h.replaced-0123abcd.json")
    with pytest.raises(KeyboardInterrupt), Journal(directory / "i.json", "0123456789abcdef") as journal:
        journal.append({"text": NOVEL_TEXT})
        raise KeyboardInterrupt
    return directory


def test_outputs_do_not_invalidate_index(project_directory, byte_level):
    result = run_script(
        "build_index", "--data-dir", ".", "--save-dir", "index", "--tokenizer", byte_level, cwd=project_directory
    )
    assert "index is up to date: 12 documents" in result.stderr


def test_build_excludes_traced_generations(project_directory, tmp_path, byte_level):
    index = propme.build_index(project_directory, tmp_path / "index", byte_level, cpus=1)
    assert index.documents == 12
    assert not propme.trace(index, NOVEL_TEXT)[0].full_match


def test_discovery_excludes_outputs_from_text_corpus(project_directory, tmp_path):
    directory = shutil.copytree(project_directory, tmp_path / "copy")
    (directory / "corpus.jsonl").unlink()
    (directory / "study.toml").write_text('seed = 1\n\n[corpora.mine]\ntokenizer = "gpt2"\ndata = "."\n')
    (directory / "run/story.txt").write_text("A short story.")
    assert list_corpus_files(directory) == ["run/story.txt"]


def test_discovery_reports_only_images_and_logs_as_skipped(project_directory):
    assert {file.path.suffix for file in find_files([project_directory]).skipped_files} == {".png", ".log"}


def test_discovery_skips_model_files(tmp_path):
    save_jsonl(tmp_path / "a.jsonl", [{"text": "mine"}])
    save_jsonl(tmp_path / "tuned/config.json", [{"model_type": "gpt2"}])
    (tmp_path / "tuned/merges.txt").write_text("a b\n" * 999)
    (tmp_path / "tuned/pytorch_model.bin").write_bytes(bytes(9999))
    assert list_corpus_files(tmp_path) == ["a.jsonl"]


def test_experiment_excludes_prompt_files_from_corpus(tmp_path, byte_level):
    save_jsonl(tmp_path / "corpus.jsonl", [{"title": "T", "body": text} for text in corpora.get_texts("prose")[:3]])
    save_jsonl(tmp_path / "mine.jsonl", [{"text": NOVEL_TEXT}])
    save_jsonl(tmp_path / "held out/a.jsonl", [{"title": "U", "body": NOVEL_TEXT}])
    (tmp_path / "study.toml").write_text(
        f"[corpora.mine]\ndata = '.'\nindex = 'index'\ntokenizer = '{byte_level}'\nprompts.specific = 'mine.jsonl'\n"
        "text_field = ['title', 'body']\nexclude = 'held out'\n"
    )
    commands = run_script("run_memorization_experiments", tmp_path / "study.toml", "--dry-run", cwd=tmp_path).stdout
    (arguments,) = [shlex.split(line) for line in commands.splitlines() if "--data-dir" in line]
    run_script(
        "build_index",
        *arguments[next(n for n, argument in enumerate(arguments) if argument.startswith("--")) :],
        cwd=tmp_path,
    )
    index = propme.Index(tmp_path / "index")
    assert (index.documents, index.containing(NOVEL_TEXT).occurrence_count) == (3, 0)
    assert index.tokenizer.decode(index.document(0).ids) == "T\n\n" + corpora.get_texts("prose")[0]


def test_discovery_reads_explicit_output_file(project_directory):
    assert list_corpus_files(project_directory / "d.jsonl") == ["d.jsonl"]


@pytest.mark.parametrize("missing_file", ["manifest.json", "table.0", "tokenizer.json"])
def test_discovery_skips_damaged_index(tmp_path, missing_file):
    shutil.copytree(ROOT / "tests/stored/1/index", tmp_path / "index")
    (tmp_path / "index" / missing_file).unlink()
    save_jsonl(tmp_path / "a.jsonl", [{"text": "mine"}])
    assert list_corpus_files(tmp_path) == ["a.jsonl"]


def test_discovery_includes_records_resembling_outputs(tmp_path):
    quoted = json.dumps({"format_version": 1, "generation": "", "match_mode": "text", "longest_match": 0})
    records = {
        "outputs/prefix/prefix_prompts.jsonl": {"text": "mine", "domain": "news"},
        "outputs/prefix/prefix_results.jsonl": {"text": quoted},
        "shop/manifest.json": {"text": "mine"},
        "shop/table.jsonl": {"text": "mine"},
        "shop/training.json": {"format_version": 1, "text": "mine"},
        "versioned/a.jsonl": {"format_version": 1, "text": "mine", "domain": "news", "id": 7},
        "versioned/b.jsonl": {"format_version": 2, "text": f"{quoted}, {quoted}"},
        "work.unfinished-novel/a.jsonl": {"kind": "full", "doc_ix": 3, "text": "mine"},
    }
    for name, record in records.items():
        save_jsonl(tmp_path / name, [record])
    # Truncated, so the reader rejects it.
    (tmp_path / "z.jsonl.gz").write_bytes(gzip.compress(b'{"text": "mine"}\n' * 9)[:20])
    assert list_corpus_files(tmp_path) == [*records, "z.jsonl.gz"]


def test_discovery_includes_texts_resembling_outputs(tmp_path):
    texts = {
        "propensity_table.md": "| My | table |",
        "propensity_table.tex": r"\begin{table}",
        "report.html": "<!doctype html>\n<title>My report</title>",
        "study.md": "# My study",
        "study.toml": '[corpora.mine]\nsize = 3\n[other]\ndata = "."',
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert list_corpus_files(tmp_path) == list(texts)


def test_marker_identifies_outputs_without_migration(project_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(unmarked_outputs, "is_json_output", lambda record: False)
    monkeypatch.setattr(unmarked_outputs, "TEXT_SIGNATURES", ())
    directory = shutil.copytree(project_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("stored", "h.*"))
    files, skipped_files = find_files([directory])
    assert [file.name for file in files] == ["corpus.jsonl"]
    assert {file.path.suffix for file in skipped_files} == {".png", ".log"}


def test_migration_identifies_outputs_without_marker(project_directory, tmp_path):
    marked_paths = [
        path for path in project_directory.rglob("*") if path.is_file() and b"propme_output" in path.read_bytes()
    ]
    assert {path.suffix for path in marked_paths} >= {".json", ".jsonl", ".txt", ".md", ".tex", ".html"}
    for path in marked_paths:
        if path.suffix not in (".gz", ".zst"):
            content = re.sub(rb',\s*"propme_output": ?true|\A.* propme_output: .*\n', b"", path.read_bytes())
            assert b"propme_output" not in content
            (tmp_path / path.name).write_bytes(content)
            assert is_output_file(tmp_path / path.name), path


@pytest.mark.parametrize("name", ["a.jsonl", "d.jsonl"])
def test_discovery_includes_records_added_to_output(project_directory, tmp_path, name):
    records = load_jsonl(project_directory / name)
    save_jsonl(tmp_path / "appended_field.jsonl", [record | {"response": "mine"} for record in records])
    save_jsonl(tmp_path / "appended_record.jsonl", [*records, {"text": "mine"}])
    save_jsonl(tmp_path / "nested.jsonl", [{"format_version": 1, "body": "mine", "origin": records[0]}])
    save_jsonl(tmp_path / "prepended_field.jsonl", [{"response": "mine"} | record for record in records])
    save_jsonl(tmp_path / "unchanged.jsonl", records)
    expected_names = ["appended_field.jsonl", "appended_record.jsonl", "nested.jsonl", "prepended_field.jsonl"]
    assert list_corpus_files(tmp_path) == expected_names


@pytest.mark.parametrize("name", ["f_table.md", "f_table.tex", "g.html"])
def test_discovery_includes_text_added_to_output(project_directory, tmp_path, name):
    (tmp_path / name).write_text((project_directory / name).read_text("utf-8") + "My own paragraph.", "utf-8")
    assert list_corpus_files(tmp_path) == [name]


def test_marker_is_not_traced_as_column(project_directory):
    (trace,) = read_results(project_directory / "run/generic/generic_results.jsonl.zst")
    assert not trace.columns
