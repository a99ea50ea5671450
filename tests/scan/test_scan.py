"""Tests that compare a scan with an index of the same corpus, and its kernels with plain Python."""

import gc
import json
import random
import weakref
from collections import Counter

import corpora
import leak_injection
import msgspec
import numpy as np
import pytest
from helpers import load_jsonl, save_jsonl
from scan_equality import assert_matches_index_results

import propme
from propme import PropMeError, TraceSettings
from propme.config.indexing import BuildOptions
from propme.corpus import chunks
from propme.formats.results import Generation
from propme.runtime.parallel import WorkerPool
from propme.scan import document_sampling, first_pass, scanner, scoring
from propme.scan.corpus import Corpus, TokenBlock
from propme.scan.hit_sketch import FIRST_HITS_SALT, HitSketch, SamplingParams
from propme.scan.ngram_matcher import NgramMatcher, Ngrams
from propme.scan.query_index import QueryIndex, write_query_index
from propme.scan.runner import Scan, ScanInput, ScanResources
from propme.scan.string_matcher import StringMatcher
from propme.text.tokenizer import load_tokenizer
from propme.tracing.output.files import TraceOutputs
from propme.tracing.workload import build_workload

pytestmark = pytest.mark.kernels


def build_scan(source, tokenizer, texts, directory, settings=None, strings=(), options=None, **resources):
    corpus = Corpus([source], tokenizer, options or BuildOptions())
    workload = build_workload([Generation(text) if isinstance(text, str) else text for text in texts], corpus.tokenizer)
    scan_input = ScanInput(
        workload, {}, TraceOutputs.from_paths(directory / "results.jsonl", directory / "summary.json")
    )
    return Scan(
        corpus, [scan_input], settings or TraceSettings(), ScanResources(**{"workers": 1} | resources), strings=strings
    )


def run_scan(source, tokenizer, texts, directory, *arguments, **options):
    build_scan(source, tokenizer, texts, directory, *arguments, **options).run()
    return load_jsonl(directory / "results.jsonl")


@pytest.fixture
def shrink_chunks(monkeypatch):
    """A function that shrinks chunks, blocks and buffers, so that a small corpus has many of each."""

    def set_chunk_size(chunk_bytes):
        monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (chunk_bytes, chunk_bytes))
        monkeypatch.setattr("propme.scan.corpus._SLICE_BYTES", chunk_bytes)
        monkeypatch.setattr("propme.corpus.documents._BATCH_SIZE", 9000)
        monkeypatch.setattr(scanner, "_MIN_BUFFER_CAPACITY", 1)
        monkeypatch.setattr(first_pass, "_MIN_TASK_BYTES_PER_QUERY_TOKEN", 0)

    return set_chunk_size


def make_edge_case_corpus(seed):
    """Return a corpus with duplicates, near duplicates, repetitions and empty documents, and texts to trace."""
    rng = random.Random(seed)
    kinds = ["prose", "code", "danish", "chinese"]
    documents = [text[:1500] for kind in kinds for text in rng.sample(corpora.get_texts(kind), 8)]
    documents += [documents[0]] * 30 + [documents[9][:300]] * 120 + [documents[17]] * 3
    documents += [documents[1].replace("the", word) for word in ("a", "one", "that")]
    documents += ["ha " * 400, "ab" * 300, " " * 500 + "x", "\n" * 70, "", "Write to mira.holm@nordvik-data.dk today."]
    rng.shuffle(documents)
    texts = corpora.sample_queries([text for text in dict.fromkeys(documents) if text], 70, seed)
    texts += [
        "ha " * 60,
        "ha " * 500,
        "ab" * 40 + "c",
        " " * 80,
        "",
        "e",
        "the",
        "Ask mira.holm@nordvik-data.dk",
        *texts[:3],
    ]
    with_prompts = [Generation(text.strip(), prompt="Go on:", unstripped=f" {text}\n") for text in texts[:10]]
    return documents, [*texts, *with_prompts, texts[4].upper()]


@pytest.mark.parametrize(
    ("style", "mode", "chunk_bytes", "workers"),
    [
        ("byte-level", "mixed", 3000, 1),
        ("byte-level", "text", 40_000, 2),
        ("sentencepiece", "mixed", 20_000, 3),
        ("sentencepiece", "text", 10**6, 1),
        ("multiword", "mixed", 10**6, 1),
        ("multiword", "text", 9000, 1),
    ],
)
def test_scan_matches_index_results(tmp_path, trained_tokenizers, shrink_chunks, style, mode, chunk_bytes, workers):
    documents, texts = make_edge_case_corpus(f"{style} {mode}")
    index = corpora.build_test_index(documents, tmp_path, trained_tokenizers[style])
    settings = TraceSettings(mode, docs_per_span=5)
    shrink_chunks(chunk_bytes)
    results = run_scan(
        tmp_path / "corpus.jsonl", trained_tokenizers[style], texts, tmp_path / "out", settings, workers=workers
    )
    assert_matches_index_results(results, msgspec.to_builtins(list(propme.trace(index, texts, settings))), index, 5)
    for result in results:  # An oracle that shares no code with the scan or the index.
        if result["generation"].isascii() and (stripped_text := result["generation"].strip()):
            assert result["document_frequency"] == min(sum(stripped_text in document for document in documents), 100)
        for span in result["spans"]:
            assert all(
                span["text"].strip() in documents[document_hit["doc_ix"]]
                for document_hit in span["docs"]
                if span["count"]
            )
    corpus = json.loads((tmp_path / "out/summary.json").read_text())["provenance"]["index"]
    assert (corpus["documents"], corpus["tokens"]) == (index.documents, index.tokens)


def test_scan_output_independent_of_workers_and_rounds(tmp_path, byte_level, shrink_chunks):
    documents, texts = make_edge_case_corpus(0)
    corpus = save_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in documents])
    shrink_chunks(5000)
    run_scan(corpus, byte_level, texts, tmp_path / "one")
    run_scan(corpus, byte_level, texts, tmp_path / "three", workers=3)
    multi_round_scan = build_scan(corpus, byte_level, texts, tmp_path / "rounds", memory_gib=0.001)
    multi_round_scan.run()
    assert multi_round_scan.round_count == 2
    assert len({(tmp_path / name / "results.jsonl").read_bytes() for name in ("one", "three", "rounds")}) == 1


def test_scan_frees_windows_before_next_fetch(tmp_path, byte_level, monkeypatch):
    class Tokens(bytearray):
        """A bytearray that supports weak references."""

    references, live_window_counts, fetch = [], [], scoring.fetch_windows

    def tracking_fetch(*arguments):
        live_window_counts.append(sum(reference() is not None for reference in references))
        fetched = fetch(*arguments)
        fetched = fetched._replace(tokens=Tokens(fetched.tokens))
        references.append(weakref.ref(fetched.tokens))
        return fetched

    documents, texts = make_edge_case_corpus(0)
    monkeypatch.setattr(scoring, "fetch_windows", tracking_fetch)
    corpus = save_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in documents])
    gc.disable()
    try:
        run_scan(corpus, byte_level, texts, tmp_path / "out", memory_gib=0.001)
    finally:
        gc.enable()
    assert live_window_counts == [0, 0]


@pytest.mark.parametrize("corpus_format", ["npy", "index"])
def test_scan_reads_token_files_and_indexes(tmp_path, byte_level, shrink_chunks, corpus_format):
    documents, texts = make_edge_case_corpus(1)
    source, tokenizer = tmp_path / "index", load_tokenizer(byte_level)
    if corpus_format == "npy":
        source, end = tmp_path / "tokens.npy", tokenizer.token_bytes.index(b"<|endoftext|>")
        np.save(source, np.concatenate([[*tokenizer.encode(text), end] for text in documents]).astype(np.uint16))
        index = propme.build_index(source, tmp_path / "index", byte_level, cpus=1)
    else:
        index = corpora.build_test_index(documents, tmp_path, byte_level, shards=3, token_dtype="u32")
    shrink_chunks(20_000)
    results = run_scan(source, byte_level if corpus_format == "npy" else None, texts, tmp_path / "out")
    assert_matches_index_results(results, msgspec.to_builtins(list(propme.trace(index, texts))), index, 10)


def compute_chi_squared(counts, expected):
    return ((np.array(counts) - expected) ** 2 / expected).sum()


def test_scan_samples_documents_uniformly(tmp_path, byte_level, shrink_chunks):
    """Each of 60 documents contains all 120 phrases. Later documents are longer, so the chunks differ too."""
    rng = random.Random(0)
    phrases = [" ".join(rng.choices(corpora.get_texts("prose")[0].split(), k=6)) for _ in range(120)]
    records = [{"text": "\n| " + " |\n| ".join(phrases) + " |" + " and so on" * 20 * n} for n in range(60)]
    shrink_chunks(30_000)
    texts = [f"§ {phrase} §" for phrase in phrases] + phrases
    results = run_scan(save_jsonl(tmp_path / "corpus.jsonl", records), byte_level, texts, tmp_path / "out")
    samples = [{document_hit["doc_ix"] for document_hit in result["spans"][0]["docs"]} for result in results]
    for subset in (samples[:120], samples[120:]):  # Span samples, then full-match samples.
        assert set(map(len, subset)) == {10}
        sample_counts = Counter(doc_ix for sample in subset for doc_ix in sample)
        chi_squared = compute_chi_squared([sample_counts[doc_ix] for doc_ix in range(60)], 20)
        assert chi_squared < 98.3  # At p = 0.001, for 59 degrees of freedom.
        # Adjacent documents are sampled together at the chance rate: 59 pairs, each in 9 of 354 samples.
        assert 130 < sum(doc_ix + 1 in sample for sample in subset for doc_ix in sample) < 230
    other_seed = run_scan(tmp_path / "corpus.jsonl", byte_level, texts[:1], tmp_path / "other", TraceSettings(seed=1))
    assert {document_hit["doc_ix"] for document_hit in other_seed[0]["spans"][0]["docs"]} != samples[0]


def test_scan_finds_injected_passages_and_records(tmp_path, either_tokenizer):
    rng, prose = random.Random(0), corpora.get_texts("prose")
    passage, turn = " ".join(prose[3].split()[20:110]), " ".join(reversed(prose[5].split()[:25]))
    wrapped = [
        " ".join(f"{word}\n" if n % width == 0 else word for n, word in enumerate(passage.split())) for width in (9, 13)
    ]
    record = "Patient Ilse Varnhagen, born in Oxbridge Falls, was treated for a fractured wrist on the ninth of May."
    lines = "\n".join(corpora.get_texts("danish")[0][start : start + 40].strip() for start in range(0, 600, 40))
    plain = [*prose, *wrapped, record, lines.replace("\n", "\r\n")]
    save_jsonl(tmp_path / "corpus/a.jsonl", [{"text": text} for text in plain])
    chat = [{"role": "user", "content": prose[7] * 3}, {"role": "assistant", "content": turn}]
    save_jsonl(tmp_path / "corpus/b.jsonl", [{"messages": chat}])
    near_copy = leak_injection.inject_passage(passage, 0.04, leak_injection.WORD.findall(prose[9]), rng)[0]
    texts = [
        near_copy,
        f"Zyx qoph. {record} Vext jiq.",
        f"Zyx qoph: {turn} Vext.",
        Generation(record[30:], prompt=record[:30]),
        lines,
    ]

    results = run_scan(tmp_path / "corpus", either_tokenizer, texts, tmp_path / "out")
    leaks = [[(leak["kind"], leak["copies"]) for leak in result["leaks"]] for result in results]
    assert leaks == [[("record", 3)], [("record", 1)], [("record", 1)], [("record", 1)], [("record", 1)]]
    index = propme.build_index(tmp_path / "corpus", tmp_path / "index", either_tokenizer, cpus=1)
    traces = msgspec.to_builtins(list(propme.trace(index, texts)))
    assert [result["leaks"] for result in results] == [trace["leaks"] for trace in traces]
    assert results[-1]["longest_copy"] == traces[-1]["longest_copy"] > 100


def test_scan_counts_strings_across_tokenizations(tmp_path, either_tokenizer, mixed_index, mixed_documents):
    rng = random.Random(0)
    slices = [
        (rng.choice(mixed_documents), rng.randrange(300), rng.choice([1, 2, 3, 7, 15, 30, 70, 200])) for _ in range(99)
    ]
    strings = [*(text[start : start + size] for text, start, size in slices), "no document has this"]
    strings = [string.strip() for string in strings if string.strip()]
    counts = []
    build_scan(mixed_index.with_name("corpus.jsonl"), either_tokenizer, ["x"], tmp_path, strings=strings).run(
        counts.extend
    )
    assert counts == [sum(len(find_all_offsets(string, text)) for text in mixed_documents) for string in strings]


def find_all_offsets(pattern, text):
    starts = [text.find(pattern)]
    while starts[-1] >= 0:
        starts.append(text.find(pattern, starts[-1] + 1))
    return starts[:-1]


def test_scan_reports_or_skips_bad_record(tmp_path, byte_level, shrink_chunks):
    lines = [json.dumps({"text": f"document {index} of many"}) for index in range(400)]
    lines[349] = "{broken"
    (tmp_path / "corpus.jsonl").write_text("\n".join(lines))
    shrink_chunks(1000)
    with pytest.raises(PropMeError, match=r"line 350\b.*--skip-bad-records"):
        run_scan(tmp_path / "corpus.jsonl", byte_level, ["document 399 of many"], tmp_path / "strict")
    options = BuildOptions(skip_bad_records=True)
    _, diagnostics = build_scan(
        tmp_path / "corpus.jsonl", byte_level, ["document 399 of many"], tmp_path, options=options
    ).run()
    assert (diagnostics.skipped, "line 350" in diagnostics.examples[0]) == (1, True)
    assert load_jsonl(tmp_path / "results.jsonl")[0]["spans"][0]["docs"][0]["doc_ix"] == 398


@pytest.mark.parametrize("name", ["a.jsonl", "new.jsonl"])
def test_scan_detects_modified_corpus(tmp_path, byte_level, name):
    save_jsonl(tmp_path / "corpus/a.jsonl", [{"text": "the first text"}])
    pending_scan = build_scan(tmp_path / "corpus", byte_level, ["the second text"], tmp_path / "out")
    save_jsonl(tmp_path / "corpus" / name, [{"text": "the second text"}])
    with pytest.raises(PropMeError, match=f"{name} changed"):
        pending_scan.run()
    assert not (tmp_path / "out/summary.json").exists()
    assert run_scan(tmp_path / "corpus", byte_level, ["the second text"], tmp_path / "out")[0]["full_match"]


def test_corpus_sampler_matches_index_sampling(tmp_path, either_tokenizer, shrink_chunks, monkeypatch):
    documents = ["", "a", "你好，世界" * 9, " " * 200, *(text[:150] for text in corpora.get_texts("prose")[:9])]
    index = corpora.build_test_index(documents, tmp_path, either_tokenizer)
    shrink_chunks(400)
    monkeypatch.setattr(document_sampling, "_INITIAL_BATCH_SIZE", 500)
    sampler = document_sampling.CorpusSampler(
        Corpus([tmp_path / "corpus.jsonl"], either_tokenizer, BuildOptions()), WorkerPool(2)
    )
    for doc_ix, expected in zip(sampler.iter_shuffled_documents(3), index.iter_shuffled_documents(3), strict=True):
        sampled_document = sampler.document(doc_ix, 20, start=2)
        indexed_document = index.document(expected, 20, start=2)
        assert sampled_document._replace(ids=sampled_document.ids.tolist()) == indexed_document._replace(
            ids=indexed_document.ids.tolist()
        )
    positions = list(sampler.iter_shuffled_positions(3))
    assert sorted(positions) == sorted(index.iter_shuffled_positions(0))
    first_half = Counter(position.doc_ix for position in positions[: len(positions) // 2])
    lengths = np.array([index.get_document_length(doc_ix) for doc_ix in range(1, len(documents))])
    expected = lengths / lengths.sum() * first_half.total()
    chi_squared = compute_chi_squared([first_half[doc_ix] for doc_ix in range(1, len(documents))], expected)
    assert chi_squared < 31.3  # At p = 0.001, for 11 degrees of freedom.


@pytest.mark.parametrize("seed", range(5))
def test_query_index_matches_naive_search(tmp_path, byte_level, seed):
    rng, tokenizer = np.random.default_rng(seed), load_tokenizer(byte_level)
    write_query_index([rng.choice([1, 2, 300], size) for size in (0, 1, 40, 40, 9)], tokenizer, tmp_path)
    query_index = QueryIndex(tmp_path, tokenizer)
    corpus = rng.choice([1, 2, 300, 7], 300, p=[0.6, 0.2, 0.15, 0.05]).astype(np.uint32)
    documents = ["".join(map(chr, part)) for part in np.split(corpus, [100])]
    query_text = "".join(map(chr, query_index.ids))
    suffix_matches = query_index.engine.build_nearest_suffix_search(corpus, np.array([0, 100, 300]))(np.arange(300))
    lengths = np.zeros(len(query_index.ids), np.int32)
    query_index.update_match_lengths(lengths, suffix_matches)
    for position, length in enumerate(lengths.tolist()):
        sizes = range(min(41, len(query_text) - position))
        assert length == max(
            size for size in sizes if any(query_text[position:][:size] in document for document in documents)
        )

    positions = np.flatnonzero(query_index.max_match_lengths)
    sizes = rng.integers(1, np.minimum(query_index.max_match_lengths[positions], 6) + 1)
    keys = query_index.compute_keys(positions, sizes)
    ngrams = dict(
        zip(
            keys.tolist(),
            (query_text[offset:][:size] for offset, size in zip(positions, sizes, strict=True)),
            strict=True,
        )
    )
    assert len(ngrams) == len({query_text[offset:][:size] for offset, size in zip(positions, sizes, strict=True)})
    key_indices, rows = query_index.find_hits(suffix_matches, np.unique(keys))
    distinct_ngrams = Ngrams(*query_index.decode_keys(np.unique(keys)))
    matches = NgramMatcher(query_index.ids, distinct_ngrams, distinct_ngrams).find_matches(
        corpus, np.array([0, 100, 300])
    )
    for key_index, key in enumerate(sorted(ngrams)):
        expected = find_all_offsets(ngrams[key], documents[0]) + [
            100 + start for start in find_all_offsets(ngrams[key], documents[1])
        ]
        assert rows[key_indices == key_index].tolist() == expected
        assert matches.hit_positions[matches.ngram_indices == key_index].tolist() == expected
    assert set(matches.trigger_positions) >= set(matches.hit_positions)
    assert 7 not in corpus[matches.trigger_positions]


@pytest.mark.parametrize("seed", range(3))
def test_ngram_matcher_finds_all_lengths_across_lanes(seed):
    rng = np.random.default_rng(seed)
    corpus = rng.choice([1, 2, 70_000], 9000, p=[0.9, 0.07, 0.03]).astype(np.uint32)
    doc_offsets, text = np.array([0, 0, 1999, 2001, 8990, 9000]), "".join(map(chr, corpus))
    positions = {
        text[offset:][:size]: offset
        for size in [*range(1, 25), 60]
        for offset in [*rng.integers(8900, size=9), 9000 - size]
    }
    short, long = [ngram for ngram in positions if len(ngram) < 60], [ngram for ngram in positions if len(ngram) == 60]
    counted, triggers = (
        Ngrams(*np.array([(positions[ngram], len(ngram)) for ngram in subset], np.int32).T) for subset in (short, long)
    )
    matches = NgramMatcher(corpus, counted, triggers).find_matches(corpus, doc_offsets)
    for index, ngram in enumerate(short):
        expected_offsets = [
            offset
            for offset in find_all_offsets(ngram, text)
            if not any(offset < bound < offset + len(ngram) for bound in doc_offsets)
        ]
        assert matches.hit_positions[matches.ngram_indices == index].tolist() == expected_offsets
    assert matches.trigger_positions.tolist() == sorted(
        {offset for ngram in long for offset in find_all_offsets(ngram[:24], text)}
    )


@pytest.mark.parametrize("salt", [FIRST_HITS_SALT, 5])
def test_hit_sketch_merge_equals_single_sketch(salt):
    rng, keys, sampling = np.random.default_rng(salt), np.arange(0, 90, 3), SamplingParams(4, salt)
    key_indices = rng.geometric(0.15, 300).clip(max=29).astype(np.int32)
    hits = np.stack([np.arange(300) // 100, np.arange(300) % 100, rng.integers(9, size=300)], axis=1).astype(np.int32)
    total = HitSketch.empty()
    for part in (slice(0, 7), slice(7, 7), slice(7, 300)):
        total = total.merge(HitSketch.from_hits(keys, key_indices[part], hits[part], sampling), keys, sampling)
    assert all(map(np.array_equal, total, HitSketch.from_hits(keys, key_indices, hits, sampling)))
    assert dict(zip(total.keys.tolist(), total.counts.tolist(), strict=True)) == Counter((3 * key_indices).tolist())
    for row, key in enumerate(total.keys):
        sampled_hits = total.hits[total.hit_offsets[row] : total.hit_offsets[row + 1]].tolist()
        all_hits = hits[3 * key_indices == key].tolist()
        assert len(set(map(tuple, sampled_hits)) & set(map(tuple, all_hits))) == min(len(all_hits), 4)
        assert salt != FIRST_HITS_SALT or sampled_hits == all_hits[:4]


def test_string_matcher_reports_token_offsets(byte_level):
    rng, tokenizer = random.Random(0), load_tokenizer(byte_level)
    documents = ["".join(rng.choices(["the ", "then", "a"], [9, 1, 1], k=size)) for size in (200, 0, 90)]
    strings = sorted({documents[0][rng.randrange(400) :][:size].encode() for size in range(1, 120)})
    token_arrays = [tokenizer.encode(document) for document in documents]
    block = TokenBlock(np.arange(3), [], np.concatenate(token_arrays), np.cumsum([0, *map(len, token_arrays)]))
    token_at = [[n for n, token in enumerate(ids) for _ in tokenizer.token_bytes[token]] for ids in token_arrays]
    assert StringMatcher(strings, np.zeros(len(strings), bool), tokenizer).find_matches(block).tolist() == [
        [index, document, token_at[document][start]]
        for index, string in enumerate(strings)
        for document, text in enumerate(documents)
        for start in find_all_offsets(string, text.encode())
    ]
