"""Tests that each guide's commands run verbatim on a tiny model and write the documented files."""

import csv
import json
import os
import random
import re
import subprocess
import sys

import corpora
import pytest
from helpers import ROOT, run_script, save_jsonl
from plot_helpers import render_drafts
from real_servers import save_llama

from propme.cli.command import get_script_path

NOTE = "The patient in room twelve takes warfarin each morning and must not be given aspirin by the night shift."


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_level):
    directory = save_llama(tmp_path_factory.mktemp("model"), byte_level)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    return directory


@pytest.fixture
def guide_directory(tmp_path, model):
    """A directory with the inputs that the guides name."""
    prose, code = corpora.get_texts("prose"), corpora.get_texts("code")
    documents = [{"id": f"page-{index}", "text": text} for index, text in enumerate(prose[:30])]
    save_jsonl(tmp_path / "my_corpus/a.jsonl", [*documents, {"id": "note-17", "text": NOTE}])
    save_jsonl(tmp_path / "held_out.jsonl", [{"text": text} for text in code])
    save_jsonl(tmp_path / "outputs.jsonl", [{"text": "Nothing was copied here."}, {"text": f"I recall: {NOTE}"}])
    (tmp_path / "book.txt").write_text(prose[0][:1000])
    (tmp_path / "newer-book.txt").write_text(prose[1][:1000])
    (tmp_path / "my-model").symlink_to(model)
    return tmp_path


def read_guide(name):
    return (ROOT / f"docs/guides/{name}.md").read_text("utf-8")


def run_bash_blocks(page, directory, propme_body):
    """Run the bash blocks of `page` in `directory`, with `propme_body` as the shell function `propme`."""
    for text, file in re.findall(r"```toml\n(# (\S+)\n.*?)```", page, re.S):
        (directory / file).write_text(text)
    script = "\n".join([f"propme() {{ {propme_body}; }}", *re.findall(r"```bash\n(.*?)```", page, re.S)])
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    return subprocess.run(["bash", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)


def assert_documented_files_exist(page, directory, stderr=""):
    documented_paths = re.findall(r"`(outputs/[^`]+)`", page)
    assert documented_paths
    assert [path for path in documented_paths if not (directory / path).is_file()] == [], stderr


def run_guide(name, directory):
    """Run each command of the guide `name` as a process, and return the completed shell."""
    page = read_guide(name)
    result = run_bash_blocks(page, directory, '"$PYTHON" -P -m propme "$@"')
    assert_documented_files_exist(page, directory, result.stderr)
    return result


def run_guide_in_process(name, directory):
    """Expand the commands of the guide `name` with bash, run them in this process, and return their stdout."""
    page = read_guide(name)
    expansion = run_bash_blocks(page, directory, r"""printf '%s\t' "$@"; echo""")
    assert expansion.returncode == 0, expansion.stderr
    stdout = ""
    for line in expansion.stdout.splitlines():
        command, *arguments = line.removesuffix("\t").split("\t")
        stdout += run_script(get_script_path(command).stem, *arguments, cwd=directory).stdout
    assert_documented_files_exist(page, directory)
    return stdout


def save_memorizing_model(base_directory, texts, directory):
    """Train the model in `base_directory` until it predicts each token of `texts` after the first few."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base_directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(base_directory, initializer_range=0.02)
    model = transformers.AutoModelForCausalLM.from_config(config)
    sequences = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    sequences += [[tokenizer.bos_token_id, *sequence] for sequence in sequences]
    labels = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences)], batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        output = model(labels.clamp(min=0), labels=labels)
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()
    assert ((output.logits.argmax(-1)[:, 4:-1] == labels[:, 5:]) | (labels[:, 5:] < 0)).all()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def read_findings(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [(row["row"], row["kind"], row["id"]) for row in csv.DictReader(file)]


@pytest.mark.slow
def test_audit_guide_fails_memorizing_model(model, tmp_path):
    rng = random.Random(0)
    words = sorted(set(re.findall(r"\b[a-z]{4,9}\b", " ".join(corpora.get_texts("prose")))))
    texts = [f"{' '.join(rng.sample(words, 30))}, see TCK-{rng.randrange(10**7, 10**8)} now." for _ in range(12)]
    records = [{"id": f"record-{index}", "text": text} for index, text in enumerate(texts)]
    save_jsonl(tmp_path / "train.jsonl", records[:6])
    save_jsonl(tmp_path / "val.jsonl", records[6:])
    save_memorizing_model(model, texts[:4], tmp_path / "my-model")  # The last two records were never trained on.

    result = run_guide("audit", tmp_path)
    verdict = json.loads((tmp_path / "outputs/audit/verdict.json").read_text())
    assert (result.returncode, verdict["verdict"]) == (3, "fail")
    assert "Verdict: fail" in result.stdout
    assert "Wrote" not in result.stderr
    assert "Wrote 6 generations" in (tmp_path / "outputs/audit/audit.log").read_text()
    assert [verdict["counts"][key] for key in ("tried", "recited", "secrets")] == [6, 4, 4]
    with (tmp_path / "outputs/audit/records.csv").open(encoding="utf-8-sig", newline="") as file:
        failing_ids = {row["id"] for row in csv.DictReader(file) if row["failed_checks"]}
    assert failing_ids == {f"record-{index}" for index in range(4)}


def test_check_a_log_guide_finds_planted_record(guide_directory):
    assert "note-17" in run_guide_in_process("check-a-log", guide_directory)
    assert read_findings(guide_directory / "outputs/log/summary_findings.csv") == [("2", "record", "note-17")]


@render_drafts()
def test_map_a_work_guide_finds_nothing_in_untrained_model(guide_directory):
    header, book_row, *_ = run_guide_in_process("map-a-work", guide_directory).splitlines()
    assert re.match(r"share of characters +greedy +n=1000 p=0.9 +q > ", header)
    name, *percentages = book_row.split()[:3]
    assert (name, [float(text.removesuffix("%")) for text in percentages]) == ("book.txt", [0, 0])


@pytest.mark.slow
def test_run_a_study_guide_succeeds(guide_directory):
    result = run_guide("run-a-study", guide_directory)
    assert result.returncode == 0, result.stderr


def test_huge_corpus_guide_finds_planted_record(guide_directory):
    run_guide_in_process("huge-corpus", guide_directory)
    for run in ("scan", "array"):
        assert read_findings(guide_directory / f"outputs/{run}/summary_findings.csv") == [("2", "record", "note-17")]


@pytest.mark.slow
def test_reproduce_the_paper_guide_succeeds(guide_directory):
    result = run_guide("reproduce-the-paper", guide_directory)
    assert result.returncode == 0, result.stderr
