"""An experiment with `index = false`, compared with the same experiment on an index and with planted values."""

import json
import random
import re

import pytest
from chat_models import make_conversation
from fake_chat_server import run_fake_chat_server
from helpers import get_script_error, load_jsonl, run_script, save_jsonl

pytestmark = pytest.mark.slow
WORDS = "amber birch cedar delta ember fjord grove heath inlet jetty knoll ledge marsh north oasis pearl"
SYSTEM = "You are the archive."
EXPERIMENT = """
figures = false
settings = ["generic", "prefix"]
prompts = {{ count = 50, prefix_start = "throughout" }}

[corpora.mine]
data = "corpus"
held_out = "corpus/held_out.jsonl"
tokenizer = "{tokenizer}"
prompts.generic = "prompts.jsonl"
{index}

[models.tuned]
api_base = "{url}"

[models.base]
api_base = "{url}"
reference = true
"""


def make_reply(box_id):
    return " ".join(random.Random(box_id).choices(WORDS.split(), k=30))


def make_record(box_id):
    return {"id": box_id, "messages": make_conversation(f"What is in box {box_id}?", make_reply(box_id), system=SYSTEM)}


def get_tuned_reply(question):
    """Return the true reply for even box ids below 20 and a novel one for other ids. The default id is 4."""
    box_id = int(re.sub(r"\D", "", question) or 4)
    return make_reply(box_id if box_id < 20 and box_id % 2 == 0 else box_id + 1000)


@pytest.fixture(scope="module")
def project(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("no index")
    save_jsonl(directory / "corpus/deep/train.jsonl", map(make_record, [*range(20), 2, 2]))
    save_jsonl(directory / "corpus/held_out.jsonl", map(make_record, [*range(100, 120), 6]))
    save_jsonl(directory / "prompts.jsonl", [{"text": text} for text in ("Hello", "Good night", "in box 8?")])
    with run_fake_chat_server({"tuned": get_tuned_reply, "base": lambda _: make_reply(-1)}) as (url, system_prompts):
        for name, index in {"scanned": "index = false", "indexed": ""}.items():
            (directory / f"{name}.toml").write_text(EXPERIMENT.format(tokenizer=byte_level, index=index, url=url))
        scripts = run_experiment(directory, "scanned")
        indexes = sorted(path.parent.name for path in directory.glob("outputs/indexes/*/table.0"))
        yield directory, scripts, indexes, set(system_prompts)


def run_experiment(directory, name, *flags):
    """Run the experiment `name`, and return the scripts whose commands were printed."""
    return re.findall(
        r"(\w+)\.py --", run_script("run_memorization_experiments", f"{name}.toml", *flags, cwd=directory).stdout
    )


def test_runner_builds_report_with_one_scan(project):
    directory, scripts, indexes, system_prompts = project
    run_directory = directory / "outputs/scanned/tuned-on-mine"
    assert (scripts.count("simple_trace"), scripts.count("extract_prefixes"), system_prompts) == (1, 2, {SYSTEM})
    assert [name[:-9] for name in indexes] == ["mine-held-out"]
    items = json.loads((run_directory / "extraction.json").read_text())["items"]
    assert {item["id"]: (item["extracted"], item["copies"]) for item in items} == {
        box_id: (box_id % 2 == 0, 3 if box_id == 2 else 1) for box_id in range(20)
    }
    generic = json.loads((run_directory / "generic/generic_summary.json").read_text())
    assert (generic["total_generations"], generic["leak_rate"], generic["provenance"]["seen_in_corpus"]) == (2, 1, 1)
    assert "Extraction against unseen prefixes: clearly above chance" in (run_directory / "report.html").read_text()


def test_scan_excludes_held_out_documents_in_corpus(project):
    run_directory = project[0] / "outputs/scanned/tuned-on-mine"
    unseen = json.loads((run_directory / "unseen_prefixes/extraction.json").read_text())
    assert (unseen["config"]["left_out"], unseen["overall"]["prefixes"], unseen["overall"]["extracted"]) == (1, 20, 0)
    human_summary = json.loads((run_directory / "human_text/prefix/prefix_summary.json").read_text())
    copies = sum(
        line["doc_ix"] == 20 for line in load_jsonl(run_directory / "human_text/prefix/prefix_stretches.jsonl")
    )
    assert (human_summary["leak_rate"], human_summary["provenance"]["seen_in_corpus"]) == (0, copies) and copies


def test_scan_metrics_match_indexed_run(project):
    directory = project[0]
    run_experiment(directory, "indexed")
    for setting in ("generic", "prefix"):
        paths = (
            directory / f"outputs/{name}/tuned-on-mine/{setting}/{setting}_summary.json"
            for name in ("scanned", "indexed")
        )
        scanned, indexed = (json.loads(path.read_text()) for path in paths)
        for key in (
            "total_generations",
            "leak_rate",
            "total_leaks",
            "extraction_rate_50",
            "average_longest_span_length",
        ):
            assert scanned[key] == indexed[key], key


def test_scan_reruns_only_after_corpus_change(project):
    directory = project[0]
    assert set(run_experiment(directory, "scanned", "--dry-run")) == {"build_index"}
    save_jsonl(directory / "corpus/deep/more.jsonl", [make_record(50)])
    assert {"extract_prefixes", "simple_trace", "make_report"} <= set(run_experiment(directory, "scanned", "--dry-run"))


def test_scan_rejects_verdict_and_unknown_source(project, byte_level):
    directory = project[0]
    assert "needs an index" in get_script_error(
        "run_memorization_experiments", "scanned.toml", "--allow", "x", cwd=directory
    )
    flags = ["--corpus", "corpus", "--tokenizer-model", byte_level, "--output-path", "prefixes.jsonl"]
    assert "no document has the source 'tarin'" in get_script_error(
        "extract_prefixes", *flags, "--exclude-sources", "tarin", cwd=directory
    )
    run_script("extract_prefixes", *flags, "--exclude-sources", "deep", cwd=directory)
    assert {line["source"] for line in load_jsonl(directory / "prefixes.jsonl")} == {"held_out.jsonl"}
