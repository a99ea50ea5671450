"""Summaries and per-generation tables with known rates, written as stage 03 writes them."""

import json

import numpy as np

from propme.analysis.loading import find_summaries, load_run
from propme.analysis.propensity import compute_scores
from propme.config.intervals import IntervalSettings
from propme.config.tracing import TraceSettings
from propme.formats.per_generation import GenerationRow, write_table
from propme.formats.run_paths import RunDirectory, get_exact_lengths_path, get_per_generation_path
from propme.runtime.format_version import FORMAT_VERSION
from propme.runtime.fs import write_json
from propme.tracing.summary import Measurements, Summarizer


def make_row(key, leaks, tokens=64, **fields):
    """Return the row of a generation that is a copy if `leaks`, and otherwise matches 6 tokens. It has four pairs."""
    span, leaks = tokens if leaks else min(6, tokens), bool(leaks)
    columns = {
        "prompt_key": key,
        "domain": "default",
        "tokens": tokens,
        "spans": 2,
        **dict.fromkeys(("longest_match", "longest_copy", "longest_span", "longest_region"), span),
        "full_match": leaks,
        "normalized_match": False,
        "document_frequency": int(leaks),
        "degenerate": False,
        "k_eidetic_eligible": tokens > 0,
        "pairs": 4 if tokens else 0,
        "nv_hits": int(leaks),
        "nv_sum": float(leaks),
        "nv_best": float(leaks),
        "empty": tokens == 0,
        "passages": int(leaks and tokens >= 50),
        "records": int(leaks and 15 <= tokens < 50),
        "rare_leaks": int(leaks and tokens >= 15),
        "words": tokens,
        "leaked_words": tokens if leaks and tokens >= 15 else 0,
    }
    return GenerationRow(**columns | fields)


def build_summarizer(rows, **settings):
    """Return a `Summarizer` that contains `rows`, each with a distinct text."""
    summarizer = Summarizer(TraceSettings(k_eidetic_values=(1, 5), **settings))
    for index, generation_row in enumerate(rows):
        leak_documents = [index] * (generation_row.passages + generation_row.records + generation_row.secrets)
        summarizer.add(
            Measurements(generation_row, str(index), [generation_row.tokens], [], 0, [], [], [], [], leak_documents)
        )
    return summarizer


def save_setting(run_dir, name, rows, tokenizer="a1", tokens=1000, provenance=None, **settings):
    """Write one setting's summary. `settings` are `TraceSettings` fields, and `provenance` adds entries."""
    path, summarizer = RunDirectory(run_dir).get_summary_path(name), build_summarizer(rows, **settings)
    table = summarizer.build_table()
    summary = summarizer.build_summary(table)
    lengths, counts = np.unique(table["longest_span"], return_counts=True)
    fractions = dict(zip(map(str, lengths), (counts / len(rows)).tolist(), strict=True))
    exact_path = get_exact_lengths_path(path)
    write_json(exact_path, {"spans_length_distribution_exact": fractions})
    summary |= {
        "format_version": FORMAT_VERSION,
        "per_generation_fingerprint": write_table(get_per_generation_path(path), table),
        "spans_length_distribution": {"(1, 10)": fractions.get("6", 0), "(11, inf)": fractions.get("64", 0)},
        "spans_length_exact_output_path": exact_path.name,
        "provenance": {
            "settings": summarizer.settings.to_dict(),
            "tokenizer": {"name": "toy", "fingerprint": tokenizer},
            "index": {"tokens": tokens},
            **(provenance or {}),
        },
    }
    write_json(path, summary)
    return path


def save_run(run_dir, leaks, prompts=100, samples=1, **options):
    """Write a run in which the first `leaks[setting]` prompts of each setting leak in all of their samples."""
    for name, count in leaks.items():
        rows = [make_row(f"{name}{prompt}", prompt < count) for prompt in range(prompts) for _ in range(samples)]
        save_setting(run_dir, name, rows, **options)
    return run_dir


def save_extraction_items(run_dir, items, **config):
    """Write an extraction file of the outcomes `items`. It records a measure for each field of the first one."""
    overall = {name: {"rate": None} for name in ("approximately", "in_samples") if name in items[0]}
    overall["np_extraction"] = [{"n": 10, "p": 0.9}] if "q" in items[0] else []
    content = {"config": config, "overall": overall, "by_copies": {}, "by_prefix_tokens": {}, "items": items}
    run_dir.mkdir(parents=True, exist_ok=True)
    (run_dir / "extraction.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))
    return run_dir / "extraction.json"


def score_run(run_dir, metrics, replicates=10_000, seed=42):
    return compute_scores(load_run(find_summaries(run_dir)), metrics, IntervalSettings(replicates, seed))
