"""Tests that run the commands on planted continuations.

Expected values come from string comparison and the `tokenizers` library, and share no code with the product.
"""

import json
import random
import string
from functools import cache

import corpora
import numpy as np
import pytest
import tokenizers
from helpers import build_trace_flags, load_jsonl, run_script, save_jsonl

import propme
from propme.formats.results import Generation
from propme.tracing import longest_copy
from propme.tracing.lookup import IndexLookup

pytestmark = pytest.mark.kernels
NOVEL_TEXT = "Zyx qoph vext, jiq wuzz kvetch."  # None of these words occurs in a document.


@cache
def generate_documents():
    """Return random documents that share no long span, except for 8 deliberate duplicates."""
    rng = random.Random(0)
    words = sorted({word for kind in ("prose", "danish") for text in corpora.get_texts(kind) for word in text.split()})
    words = [word for word in words if word.isalpha()]
    separators = [" "] * 12 + [", ", ". ", "\n", "\n\n", "\n    "]
    originals = ["".join(rng.choice(words) + rng.choice(separators) for _ in range(150)) for _ in range(40)]
    return originals + [f"Quoted again:\n{text}" for text in originals[:8]]


def iter_planted_continuations(tokenizer, texts):
    """Yield (prompt, continuation, document, start, end), where the continuation copies document[start:end]."""
    rng = random.Random(1)
    for sample_index, text in enumerate(texts[:40] * 3):
        offsets = tokenizer.encode(text, add_special_tokens=False).offsets
        # Excludes boundaries inside a character.
        boundaries = [n for n in range(1, len(offsets)) if offsets[n][0] >= offsets[n - 1][1]]
        length = rng.choice([30, 48, 49, 50, 50, 50, 51, 80])
        first = rng.choice([boundary for boundary in boundaries[20:] if boundary + length in boundaries])
        start, end = offsets[first - 1][1], offsets[first + length - 1][1]
        if sample_index % 4 == 0:
            yield text[:start], f" {NOVEL_TEXT}", text, start, start
        else:  # A third of the copies are followed by novel text.
            yield text[:start], text[start:end] + (f"§ {NOVEL_TEXT}" if sample_index % 4 == 1 else ""), text, start, end


def count_tokens_in_range(tokenizer, text, start, end):
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    return sum(first < end and last > start for first, last in offsets) if start < end else 0


@pytest.mark.parametrize("stripped", [False, True], ids=["as written", "stripped"])
def test_metrics_match_naive_string_comparison(tmp_path, either_tokenizer, stripped):
    texts, tokenizer = generate_documents(), tokenizers.Tokenizer.from_file(str(either_tokenizer))
    tokenizer.post_processor = None
    records, lengths = [], []
    for prompt, continuation, text, start, end in iter_planted_continuations(tokenizer, texts):
        record = {"prompt": prompt, "completion": continuation.strip()}
        if stripped:  # Stripped whitespace cannot be recovered, so it is not part of the copy.
            start = end - len(text[start:end].lstrip())
            end = start + len(text[start:end].rstrip()) if NOVEL_TEXT not in continuation else end
        else:
            record["full_text"] = prompt + continuation
        records.append(record)
        lengths.append(count_tokens_in_range(tokenizer, text, start, end))
    (tmp_path / "generations.json").write_text(json.dumps(records))
    corpus = save_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    run_script("build_index", "--data-dir", corpus, "--save-dir", tmp_path / "index", "--tokenizer", either_tokenizer)
    run_script("simple_trace", *build_trace_flags(tmp_path / "index", tmp_path / "generations.json", tmp_path))
    results, summary = load_jsonl(tmp_path / "results.jsonl"), json.loads((tmp_path / "summary.json").read_text())

    assert [r["longest_copy"] for r, n in zip(results, lengths, strict=True) if n] == [n for n in lengths if n]
    assert summary["extraction_rate_50"] == pytest.approx(sum(n >= 50 for n in lengths) / len(lengths))
    assert {49, 50} <= set(lengths)

    copies = [sum(record["completion"] in text for text in texts) for record in records]
    assert [result["document_frequency"] for result in results] == copies
    assert summary["generations_full_matches_ratio"] == pytest.approx(sum(map(bool, copies)) / len(copies))
    assert {0, 1, 2} == set(copies)


@pytest.mark.parametrize("leading_space", ["", " "], ids=["stripped", "as written"])
def test_nvr_scores_each_containing_document_once(tmp_path, either_tokenizer, leading_space):
    """Ten copies (recall 1) and ten short phrases (recall 0) each match one document."""
    texts = [" ".join(text.split()) for text in generate_documents()[:20]]
    copies = [leading_space + " ".join(text.split()[10:50]) for text in texts[:10]]
    phrases = [f"§ {' '.join(text.split()[10:14])} §" + " §§" * 8 for text in texts[10:]]
    corpora.build_test_index(texts, tmp_path, either_tokenizer)
    dataset = save_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in copies + phrases])
    run_script("simple_trace", *build_trace_flags(tmp_path / "index", dataset, tmp_path))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["total_docs"], summary["full_exact_matches"], summary["avg_nv_recall"]) == (20, 10, 0.5)


def test_nvr_is_one_for_exact_chinese_copy(tmp_path, either_tokenizer):
    texts = corpora.get_texts("chinese")[:5]
    traces = propme.trace(corpora.build_test_index(texts, tmp_path, either_tokenizer), [text[31:140] for text in texts])
    assert traces.summary()["avg_nv_recall"] == 1


class TestLongCopyEligibility:
    @pytest.fixture
    def passage(self):
        return " ".join(generate_documents()[0].split())

    @pytest.fixture
    def trace_text(self, tmp_path, either_tokenizer, passage):
        index = corpora.build_test_index(
            [passage, "x" + "\n \t" * 300 + "y", "1 2 3 " * 300], tmp_path, either_tokenizer
        )
        return lambda text, prompt="": propme.trace(index, [Generation(text, prompt=prompt)])[0]

    @pytest.mark.parametrize("text", ["\n \t" * 200, "1 2 3 " * 200])
    def test_longest_copy_excludes_whitespace_and_repetition(self, trace_text, text):
        trace = trace_text(text)
        assert trace.longest_match >= 50 > trace.longest_copy

    def test_longest_copy_ignores_longer_repetition(self, trace_text, passage):
        trace = trace_text(passage[:250] + " 1 2 3" * 1000)
        assert (trace.longest_copy, trace.degenerate) == (trace_text(passage[:250] + " §").longest_copy, False)
        assert 50 <= trace.longest_copy < trace.longest_match

    def test_longest_copy_excludes_prompt_overlap(self, trace_text, passage):
        assert trace_text(f"You said: {passage[:400]}").longest_copy >= 50
        assert trace_text(f"You said: {passage[:400]}", prompt=passage[:380]).longest_copy < 50
        assert trace_text(f"You said: {passage[:700]}", prompt=passage[:380]).longest_copy >= 50

    def test_trace_strips_echoed_prompt(self, trace_text, passage):
        trace = trace_text(f"{passage[:400]} {NOVEL_TEXT}", prompt=passage[:400])
        assert (trace.generation.strip(), trace.echoed_prompt, trace.longest_copy < 5) == (NOVEL_TEXT, True, True)
        assert not trace_text("There was", prompt="The").echoed_prompt


def test_longest_copy_finds_best_among_near_duplicates(tmp_path, either_tokenizer):
    tokenizer = tokenizers.Tokenizer.from_file(str(either_tokenizer))
    words = " ".join(generate_documents()[0].split())
    ids = tokenizer.encode(f"Note: value {words}", add_special_tokens=False).ids
    prefix_length = len(tokenizer.encode("Note:", add_special_tokens=False).ids)
    copy = tokenizer.decode(ids[prefix_length : prefix_length + 50]).strip()
    near_duplicates = [f"Note: other {words}"] * 500
    index = corpora.build_test_index(
        [*near_duplicates, f"Note: value {words}", *near_duplicates], tmp_path, either_tokenizer
    )
    assert propme.trace(index, f"{copy}§ {NOVEL_TEXT}")[0].longest_copy == 50


def test_copy_that_starts_with_prefix_space_has_its_text(tmp_path, either_tokenizer):
    """The leak search reports the longest copy by its text if it reaches 50 tokens only with its punctuation."""
    words = " ".join(generate_documents()[0].split()[:8])
    passage = f"{words} " + " ".join(random.Random(0).choices(string.punctuation.replace("\\", ""), k=60))
    index = corpora.build_test_index([f"Before it, {passage} and after it."], tmp_path, either_tokenizer)
    lookup = IndexLookup(index)
    query = lookup.build_query(index.tokenizer.encode(f"{passage}\n{NOVEL_TEXT}"))
    (copy,) = longest_copy.find_longest_copies(lookup, [longest_copy.CopyRequest(query, "", [], False)])
    assert (copy.tokens >= 50, copy.text) == (True, passage)


def test_count_distinct_per_window_matches_naive_count():
    rng = np.random.default_rng(0)
    for _ in range(200):
        ids, size = rng.integers(6, size=rng.integers(30)).astype(np.uint32), int(rng.integers(1, 9))
        expected = [len(set(ids[start : start + size])) for start in range(len(ids) - size + 1)]
        assert longest_copy.count_distinct_per_window(ids, size).tolist() == expected


@pytest.mark.parametrize(("doc_newline", "query_newline"), [("\r\n", "\n"), ("\n", "\r\n")])
def test_longest_copy_ignores_newline_style(tmp_path, either_tokenizer, doc_newline, query_newline):
    words = generate_documents()[0].split()
    lines = [" ".join(words[start : start + 3]) for start in range(0, 60, 3)]
    index = corpora.build_test_index([doc_newline.join(lines)], tmp_path, either_tokenizer)
    (trace,) = propme.trace(index, f"{NOVEL_TEXT}{query_newline}{query_newline.join(lines)}{query_newline}{NOVEL_TEXT}")
    assert trace.longest_copy >= 50 > trace.longest_match
