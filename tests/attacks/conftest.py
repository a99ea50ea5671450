"""Fixtures that run generate.py and extraction.py in this process, or write generations without a model."""

import json

import pytest
from generation_helpers import call_main
from helpers import save_jsonl

from propme.formats.extraction import read_extraction_file


@pytest.fixture
def run_extraction(tmp_path):
    """A function that runs extraction.py on prefix `lines`, and returns its output."""

    def run_extraction(lines, *flags):
        prefixes = save_jsonl(tmp_path / "prefixes.jsonl", lines)
        call_main("extraction", "--prefixes", prefixes, "--output", tmp_path / "extraction.json", *flags)
        return read_extraction_file(tmp_path / "extraction.json")

    return run_extraction


@pytest.fixture
def run_generation(tmp_path):
    """A function that runs generate.py on prefix `lines`, and returns the path of the generations."""

    def run_generation(lines, model, new_tokens, *flags):
        files = ["--input_jsonl", save_jsonl(tmp_path / "prompts.jsonl", lines), "--output_file", tmp_path / "g.json"]
        call_main("generate", "--model", model, *files, "--max_new_tokens", new_tokens, *flags)
        return tmp_path / "g.json"

    return run_generation


@pytest.fixture
def save_generations(tmp_path):
    """A function that writes a list of texts per prefix, and returns the flags that select them. None is filtered."""

    def save_generations(lines, texts, **config):
        items = [
            {"prompt_id": prompt_id, "prompt": line["text"], "sample_idx": sample_idx, "filtered": text is None}
            | {"completion": (text or "").strip(), "full_text": line["text"] + (text or "")}
            for prompt_id, (line, samples) in enumerate(zip(lines, texts, strict=True))
            for sample_idx, text in enumerate(samples)
        ]
        content = {"config": {"max_new_tokens": 256} | config, "results": {"set": {"domain": items}}}
        (tmp_path / "g.json").write_text(json.dumps(content))
        return ["--generations", tmp_path / "g.json"]

    return save_generations
