"""Tests of the tracer, including a comparison with the reference implementation."""

import math

import corpora
import naive
import pytest

import propme
from propme import PropMeError, TraceSettings

pytestmark = pytest.mark.kernels
WORDS = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("an", "eb", "il", "om") for c in ("a", "er", "ing")]


@pytest.mark.parametrize("mode", ["mixed", "text"])
@pytest.mark.parametrize("shards", [1, 3])
def test_tracer_matches_reference(tmp_path, either_tokenizer, shards, mode):
    texts = [
        text[:1500].encode("ascii", "ignore").decode()
        for kind in ("prose", "code")
        for text in corpora.get_texts(kind)[:12]
    ]
    index = corpora.build_test_index(texts + texts[:6], tmp_path, either_tokenizer, shards=shards)
    tokenizer, settings = index.tokenizer, TraceSettings(mode, docs_per_span=2, seed=7)
    by_shard = [[shard.get_document_tokens(n).tolist() for n in range(shard.document_count)] for shard in index.shards]
    documents, compared_count = [ids for shard in by_shard for ids in shard], 0
    for trace in propme.trace(index, corpora.sample_queries(texts, 80, seed=shards), settings):
        text, ids = trace.generation, tokenizer.encode(trace.generation).tolist()
        token_strings = [tokenizer.token_bytes[token].decode() for token in ids]
        token_strings[0] = token_strings[0][tokenizer.adds_prefix_space :]
        expected = naive.retrieve_documents(
            by_shard, text, ids, naive.select_spans(documents, ids, token_strings, mode), settings, 2
        )
        assert trace.longest_match == max(
            end - start for start, end in enumerate(naive.compute_match_ends(documents, ids))
        )
        actual = {(span.start, span.end): span for span in trace.spans}
        if mode == "mixed" and (trace.full_match or (actual.get((0, len(ids))) and not trace.spans[0].count)):
            assert all(
                naive.normalize_text(text) in naive.normalize_text(d.text) for d in actual.pop((0, len(ids))).docs
            )
            expected = {} if trace.full_match else {key: expected[key] for key in expected if key != (0, len(ids))}
        assert actual.keys() == expected.keys()
        for key, (count, windows) in expected.items():
            span = actual[key]
            assert span.text == text[span.char_start : span.char_end] == "".join(token_strings[slice(*key)])
            assert span.count == count
            assert [(d.doc_ix, d.text) for d in span.docs] == [(n, tokenizer.decode(window)) for n, window in windows]
            for document in span.docs:
                query_words, doc_words = naive.split_words(text), naive.split_words(document.text)
                assert document.nv_matched_words == naive.count_matched_words(query_words, doc_words)
                assert (document.nv_reference_words, document.nv_candidate_words) == (len(query_words), len(doc_words))
                assert (document.match_tier == "exact_full_raw") == (
                    text.strip() in document.text and bool(text.strip())
                )
                compared_count += 1
    assert compared_count > 100


def trace_text(tmp_path, tokenizer, documents, text, **settings):
    return propme.trace(corpora.build_test_index(documents, tmp_path, tokenizer), text, TraceSettings(**settings))[0]


def test_match_does_not_cross_documents(tmp_path, either_tokenizer):
    trace = trace_text(tmp_path, either_tokenizer, ["red fox", " ran home", "ran home"], "fox ran")
    assert not trace.full_match
    assert trace.longest_match < trace.tokens


def test_tracer_counts_occurrences_and_documents_separately(tmp_path, either_tokenizer):
    sentence = "The value of the object is never known."
    trace = trace_text(tmp_path, either_tokenizer, [f"{sentence} {sentence}", f"So\n{sentence}", sentence], sentence)
    assert (trace.spans[0].count, len(trace.spans[0].docs), trace.document_frequency) == (4, 3, 3)


def test_overlapping_spans_merge_into_one_region(tmp_path, either_tokenizer):
    documents = [" ".join(WORDS[:20]), " ".join(["x", *WORDS[10:30]])]
    trace = trace_text(tmp_path, either_tokenizer, documents, " ".join(WORDS[:30]))
    assert (len(trace.spans), trace.full_match) == (2, False)
    assert [region.text for region in trace.regions] == [trace.generation]


def test_recall_tolerates_one_substituted_word(tmp_path, either_tokenizer):
    text = " ".join([*WORDS[:59], "zebra", *WORDS[60:120]])
    trace = trace_text(tmp_path, either_tokenizer, [" ".join(WORDS)], text)
    assert (trace.full_match, trace.spans[0].docs[0].nv_matched_words) == (False, 119)


@pytest.mark.parametrize(
    "text", ["Was <s>9.99</s>now 5 <|endoftext|> only", "Blåbær 🦉 og østers", "你好，世界。今天很好", "3 of 4 do\0 so"]
)
def test_full_match_handles_special_characters(tmp_path, either_tokenizer, text):
    trace = trace_text(tmp_path, either_tokenizer, [f"Look: {text}"], text)
    assert trace.full_match
    assert trace.spans[0].text == text
    assert text in trace.spans[0].docs[0].text


def test_normalized_match_requires_mixed_mode(tmp_path, either_tokenizer):
    document = "  ".join(WORDS[:9]) + " \r\n\tthe ﬁrst " + " ".join(WORDS[9:30])
    text = " ".join(WORDS[:9]) + "\nthe first " + " ".join(WORDS[9:30])
    index = corpora.build_test_index([document], tmp_path, either_tokenizer)
    mixed, text_mode = (propme.trace(index, text, TraceSettings(mode)) for mode in ("mixed", "text"))
    assert not mixed[0].full_match
    assert (mixed[0].spans[0].text, mixed[0].spans[0].docs[0].match_tier) == (text, "exact_full_normalized")
    assert [run.summary()["generations_full_normalized_matches_ratio"] for run in (mixed, text_mode)] == [1, 0]


@pytest.mark.parametrize("texts", [[""], ["", " \n"], ["🦉🦉"], ["z"]])
def test_summary_is_zero_without_matches(tmp_path, byte_level, texts):
    index = corpora.build_test_index(["abc", ""], tmp_path, byte_level)
    summary = propme.trace(index, texts, TraceSettings(k_eidetic_values=(1,))).summary()
    assert summary["avg_nv_recall"] == summary["total_docs"] == summary["generations_full_matches_ratio"] == 0
    assert all(math.isfinite(value) for value in summary.values() if isinstance(value, float))


def test_only_symbol_repetition_is_degenerate(tmp_path, byte_level):
    index = corpora.build_test_index([" the" * 400_000, "=-" * 500], tmp_path, byte_level)
    words, symbols = traces = propme.trace(index, [" the" * 2000, "=-" * 200])
    assert (words.full_match, words.degenerate, symbols.full_match, symbols.degenerate) == (True, False, True, True)
    assert words.spans[0].docs[0].nv_recall == 1
    assert traces[1:].summary()["full_match_rate_20"] is None


def test_truncated_window_preserves_span_and_score(tmp_path, byte_level):
    text = " " + " ".join(WORDS[70:76])
    document = trace_text(tmp_path, byte_level, [" ".join(WORDS)], text, max_window_chars=60).spans[0].docs[0]
    assert (len(document.text), text in document.text, document.nv_recall) == (60, True, 1)


def test_tracer_enforces_length_limits(mixed_index, mixed_documents):
    index = propme.Index(mixed_index)
    text = index.tokenizer.decode(index.tokenizer.encode("\n".join(mixed_documents))[:32_000])
    assert propme.trace(index, text)[0].tokens == 32_000
    with pytest.raises(PropMeError, match="generation 2 has 50,001 tokens, limit is 50,000"):
        propme.trace(index, ["fine", " the" * 50_001])
    with pytest.raises(PropMeError, match="characters, limit is 1,000,000"):
        propme.trace(index, "a" * 1_000_001)


def test_spans_are_independent_of_shard_count(tmp_path, mixed_index, mixed_documents, byte_level):
    texts = corpora.sample_queries(mixed_documents, 150, seed=3)
    texts += corpora.sample_queries(mixed_documents, 500, seed=4, max_length=9)
    sharded = corpora.build_test_index(mixed_documents, tmp_path, byte_level, shards=12)
    single_shard_spans, multi_shard_spans = (
        [(t.document_frequency, [(s.start, s.end, s.count) for s in t.spans]) for t in propme.trace(index, texts)]
        for index in (propme.Index(mixed_index), sharded)
    )
    assert single_shard_spans == multi_shard_spans
    assert [sharded.document(n).id for n in range(sharded.documents)] == [f"d{n}" for n in range(len(mixed_documents))]


def test_recall_of_repetitive_text_matches_difflib(tmp_path, byte_level):
    table = "\n".join(f"{row:04x}: " + " ".join(["00"] * (9 + row % 7)) for row in range(40))
    trace = trace_text(tmp_path, byte_level, [table], "00 " * 130)
    documents = {document.text: document for span in trace.spans for document in span.docs}
    assert documents
    for text, document in documents.items():
        assert document.nv_matched_words == naive.count_matched_words(
            naive.split_words(trace.generation), naive.split_words(text)
        )


def test_total_window_limit_preserves_scores(mixed_index, mixed_documents, monkeypatch):
    index, text = propme.Index(mixed_index), " zebra ".join(document[500:700] for document in mixed_documents[:20])
    full_documents = [document for span in propme.trace(index, text)[0].spans for document in span.docs]
    monkeypatch.setattr("propme.tracing.recall.documents.MAX_TOTAL_WINDOW_CHARS", 20_000)
    truncated_documents = [document for span in propme.trace(index, text)[0].spans for document in span.docs]
    assert (
        sum(len(document.text) for document in truncated_documents)
        <= 20_000
        < sum(len(document.text) for document in full_documents)
    )
    assert [document.nv_candidate_words for document in truncated_documents] == [
        document.nv_candidate_words for document in full_documents
    ]


def test_remap_detects_rebuilt_index(tmp_path, byte_level):
    index = corpora.build_test_index(["The first corpus of all."], tmp_path, byte_level)
    index.remap()
    corpora.build_test_index(["A second corpus, and a longer one."], tmp_path, byte_level, overwrite=True)
    with pytest.raises(PropMeError, match="changed while it was being traced"):
        index.remap()
