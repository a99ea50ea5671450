"""Recognize the outputs of releases that wrote no marker, by their keys or leading bytes.

These tables describe stored files, so they never change. The signatures are strict, since skipping a user's data would
hide real leaks.
"""

import re
from pathlib import Path
from typing import NamedTuple


class Signature(NamedTuple):
    """The leading bytes and the file name suffix of one type of file."""

    pattern: bytes
    suffix: str = ""

    def matches(self, path: Path, head: bytes) -> bool:
        """Return whether the file `path`, which starts with `head`, is of this type."""
        return path.name.endswith(self.suffix) and bool(re.match(self.pattern, head))


TEXT_SIGNATURES = (
    # HTML pages are recognized by their Content Security Policy.
    Signature(
        rb"(?s)<!doctype html>.*default-src 'none'; style-src 'sha256-\S+'; script-src 'sha256-\S+'; img-src data:; "
        rb"base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'\""
    ),
    Signature(rb".{0,200}(No control|against (human|the reference|unseen))|\*\*Value in each", "_table.md"),
    Signature(rb"% Needs \\usepackage\[T1\]\{fontenc\} and \\usepackage\{booktabs", "_table.tex"),
    Signature(rb"\| Passages extracted \| Checkpoint \|", "study.md"),
)

# PropMe's JSON starts with `format_version`. Validation records start with `kind` and end with the version.
_JSON_SIGNATURE = re.compile(rb'\s*\{\s*"(format_version":\s*\d+,|kind":\s*"\w+",\s*"doc_ix":)')
_JSON_KEY = re.compile(rb'[{,]\s*"(\w+)":')  # This never matches inside a string, where quotes are escaped.
_PLAIN_PROMPT_KEYS = {"format_version", "text", "domain"}
_CHAT_KEYS = {"system", "messages", "role", "content"}
# The keys that each output type has in addition to `format_version`.
_REQUIRED_KEYS = {
    "promptless prompts": {"text", "domain", "start_of_document"},
    "prefix prompts": {"text", "domain", "doc_ix", "continuation", "prefix_tokens"},
    "human text": {"text", "prompt_id", "doc_ix", "offset"},
    "held-out openings": {"text", "domain", "doc_ix", "held_out"},
    "map": {"config", "cautions", "works"},
    "verdict": {"verdict", "reasons", "counts"},
    "samples": {"text", "doc_ix", "doc_len", "disp_len", "needle_offset"},
    "generations": {"config", "results", "prompt_id"},
    "extraction": {"config", "propme_version"},
    "results": {"generation", "match_mode", "longest_match"},
    "summary": {"total_generations", "generations_with_spans"},
    "per-generation table": {"fingerprint", "prompt_key"},
    "span lengths": {"total_docs", "spans_length_counts_exact"},
    "part of a trace": {"run", "parts", "origin", "results_size"},
    "propensities": {"metrics", "propensity_definition"},
    "validation queries": {"kind", "doc_ix", "doc_id", "match_mode"},
    "validation verdicts": {"kind", "doc_ix", "source_doc_retrieved"},
    "validation summary": {"queries", "source_doc_retrieval_rate"},
    "manifest": {"tokenizer_fingerprint", "input_fingerprint"},
    "training record": {"tokens_per_epoch", "mean_losses"},
}


def is_json_output(record: bytes) -> bool:
    """Return whether `record`, the first line of a file or the start of an indented object, has an output's keys."""
    if not _JSON_SIGNATURE.match(record):
        return False
    keys = {key.decode() for key in _JSON_KEY.findall(record)}
    # Corpus records may include a prompt's three keys, so a prompt must have exactly these.
    if keys - _CHAT_KEYS == _PLAIN_PROMPT_KEYS:
        return True
    return "format_version" in keys and any(required_keys <= keys for required_keys in _REQUIRED_KEYS.values())
