"""Assertions that a scan's results are equivalent to those from an index."""

EQUAL_KEYS = ["generation", "tokens", "words", "degenerate", "longest_match", "regions", "full_match"]
EQUAL_KEYS += ["document_frequency", "document_frequency_is_lower_bound"]
MAX_DIFFERING_FRACTION = 0.05


def get_hit_count(span, result):
    """Return the number of hits from which the documents of `span` are sampled."""
    return result["document_frequency"] if result["full_match"] and result["match_mode"] == "mixed" else span["count"]


def get_document_scores(span):
    keys = "doc_ix", "id", "source", "match_tier", "nv_matched_words"
    return sorted(tuple(document[key] for key in keys) for document in span["docs"])


def get_leak_ranges(result):
    return [(leak["kind"], leak["char_start"], leak["char_end"]) for leak in result["leaks"]]


def depends_on_sampling(result, index):
    """Return whether a longest match has so many hits that the tracer aligns only a sample of them."""
    ids = index.tokenizer.encode(result["generation"])
    matches = list(enumerate(index.find_match_ends(ids).tolist()))
    longest = [(start, end) for start, end in matches if end - start >= min(result["longest_match"] - 6, 44)]
    maximal = [(start, end) for start, end in longest if not start or matches[start - 1][1] < end]
    return result["document_frequency"] > 8 or any(index.count(ids[start:end]) > 24 for start, end in maximal)


def assert_same_spans(scan_result, index_result, index, docs_per_span):
    """Assert that the exact spans are equal. Documents that are a random sample must contain their span instead."""
    scan_spans, index_spans = (
        [span for span in result["spans"] if span["count"]] for result in (scan_result, index_result)
    )
    assert [span | {"docs": None} for span in scan_spans] == [span | {"docs": None} for span in index_spans]
    for span, index_span in zip(scan_spans, index_spans, strict=True):
        if get_hit_count(span, scan_result) <= docs_per_span:
            assert get_document_scores(span) == get_document_scores(index_span), span["text"]
            continue
        assert 1 <= len(span["docs"]) <= docs_per_span, span["text"]
        for document in span["docs"]:
            stored = index.document(document["doc_ix"])
            assert (document["id"], document["source"]) == (stored.id, stored.source)
            assert span["text"].strip() in index.tokenizer.decode(stored.ids)


def assert_matches_index_results(results, expected, index, docs_per_span):
    """Assert that the scan's `results` are equivalent to the `expected` results from `index`.

    A scan and an index sample different hits of a frequent match, so its copy may end up to 3 tokens earlier or later.
    Such results must be rare.
    """
    differing_count = 0
    for scan_result, index_result in zip(results, expected, strict=True):
        generation = scan_result["generation"]
        assert_same_spans(scan_result, index_result, index, docs_per_span)
        assert get_leak_ranges(scan_result) == get_leak_ranges(index_result), generation
        for key in EQUAL_KEYS:
            assert scan_result[key] == index_result[key], (key, generation)
        if scan_result["longest_copy"] != index_result["longest_copy"]:
            differing_count += 1
            assert depends_on_sampling(scan_result, index), generation
            assert abs(scan_result["longest_copy"] - index_result["longest_copy"]) <= 3, generation
            assert (scan_result["longest_copy"] >= 50) == (index_result["longest_copy"] >= 50), generation
    assert differing_count <= MAX_DIFFERING_FRACTION * len(results)
