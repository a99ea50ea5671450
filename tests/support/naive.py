"""Naive reference implementations of each kernel and of the tracer, written from docs/tracing.md."""

import difflib
import math
import random
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from itertools import accumulate, chain

UNSPACED_LETTERS = "\u0e00-\u109f\u3001-\u312f\u3400-\u9fff"


@lru_cache(maxsize=256)
def encode_document(ids, width):
    return b"\xff" * width + b"".join(token.to_bytes(width, "little") for token in ids)


@lru_cache(maxsize=256)
def to_characters(ids):
    """Return one character per token of the tuple `ids`, so that `in` searches for tokens. NUL is not used."""
    return "".join(chr(token + 1) for token in ids)


def build_token_file(documents, width):
    return b"".join(encode_document(tuple(ids), width) for ids in documents)


def build_suffix_array(data, width):
    return sorted(range(len(data) // width), key=lambda position: data[position * width :])


def build_suffix_array_file(data, width, pointer_width=None):
    pointer_width = pointer_width or max(1, math.ceil(math.log2(len(data)) / 8))
    return b"".join(
        (position * width).to_bytes(pointer_width, "little") for position in build_suffix_array(data, width)
    )


def find_occurrences(documents, query):
    """Return each (document index, position) at which the token list `query` occurs."""
    return [
        (doc_index, position)
        for doc_index, ids in enumerate(documents)
        if query[0] in ids
        for position, token in enumerate(ids)
        if token == query[0] and ids[position : position + len(query)] == query
    ]


def compute_match_ends(documents, ids):
    corpus = "\0".join(to_characters(tuple(document)) for document in documents)
    query, ends = to_characters(tuple(ids)), []
    for start in range(len(ids)):
        end = max([start, *ends[-1:]])  # A suffix of a match is a match.
        while end < len(ids) and query[start : end + 1] in corpus:
            end += 1
        ends.append(end)
    return ends


def find_sorted_hits(shards, query, width):
    """Return each (doc_ix, position) of `query`, sorted by shard and then in suffix array order."""
    hits, first_doc_ix = [], 0
    for documents in shards:
        data = build_token_file(documents, width)
        starts = list(accumulate((len(ids) + 1 for ids in documents), initial=1))
        suffixes = {
            (first_doc_ix + doc_index, position): data[(starts[doc_index] + position) * width :]
            for doc_index, position in find_occurrences(documents, query)
        }
        hits += sorted(suffixes, key=suffixes.get)
        first_doc_ix += len(documents)
    return hits


def split_words(text):
    text = unicodedata.normalize("NFKC", text)
    for characters, replacement in (("‘’‚‛", "'"), ("“”„‟«»", '"'), ("–―−", "—"), ("_", "")):
        text = re.sub(f"[{characters}]", replacement, text)
    text = re.sub(r"\.\s+\.\s+\.", "...", text)
    text = re.sub(r"\.\.\.([A-Za-z0-9])", r"... \1", text).lower()
    unspaced = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3001-\u312f\u31a0-\u31ff\u3400-\u9fff\uf900-\ufaff"
    return re.sub(f"([{unspaced}\U00020000-\U0003ffff])", r" \1 ", text).split()


def find_matching_blocks(query_words, doc_words):
    return [
        tuple(block)
        for block in difflib.SequenceMatcher(None, query_words, doc_words, autojunk=False).get_matching_blocks()[:-1]
    ]


def count_matched_words(query_words, doc_words):
    groups = [[block] for block in find_matching_blocks(query_words, doc_words)]
    for thresholds in (((0.02, 1, 6), (0.01, 1, 3), (0.15, 2, 20)), ((0.08, 2, 12), (0.03, 1, 5), (0.35, 4, 100))):
        gap, align, min_size = (
            min(max(round(fraction * len(query_words)), low), high) for fraction, low, high in thresholds
        )
        merged = []
        for group in groups:
            if merged:
                (i, j, size), (next_i, next_j, _) = merged[-1][-1], group[0]
                gaps = next_i - i - size, next_j - j - size
                if max(gaps) <= gap and abs(gaps[0] - gaps[1]) <= align:
                    merged[-1] += group
                    continue
            merged.append(group)
        groups = [group for group in merged if sum(size for *_, size in group) >= min_size]
    return sum(size for group in groups for *_, size in group)


def normalize_text(text):
    text = unicodedata.normalize("NFKC", text).replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"\n{3,}", "\n\n", re.sub(r" ?\n ?", "\n", re.sub(r"[ \t]+", " ", text))).strip()


def select_spans(documents, ids, token_texts, mode):
    """Return the selected (start, end) spans, sorted. Each of `token_texts` must consist of whole characters."""

    def is_boundary(token_index):
        before, after = "".join(token_texts[:token_index]), "".join(token_texts[token_index:])
        return not before or not after or before[-1].isspace() or after[0].isspace()

    selected_spans = []
    for start, end in enumerate(compute_match_ends(documents, ids)):
        if mode == "text":
            while end > start and (
                not is_boundary(end) or re.search("[!.?\n\r]", "".join(token_texts[start:end]).rstrip()[:-1])
            ):
                end -= 1
            is_valid = is_boundary(start) and "".join(token_texts[start:end]).strip()
        else:
            is_valid = end - start == len(ids) or (end - start >= 4 and "".join(token_texts[start:end]).strip())
        if is_valid and all(end > previous_end for _, previous_end in selected_spans):
            selected_spans.append((start, end))
    counts, total = Counter(chain.from_iterable(documents)), sum(len(ids) + 1 for ids in documents)
    rarest = sorted(
        selected_spans, key=lambda span: math.fsum(math.log(counts[token] / total) for token in ids[slice(*span)])
    )
    return sorted(rarest[: math.ceil(len(ids) / 20)])


def retrieve_documents(shards, text, ids, selected_spans, settings, width):
    """Return, for each span, its hit count and the doc_ix and tokens of each window."""
    documents, rng, results = [ids for shard in shards for ids in shard], random.Random(f"{settings.seed}:{text}"), {}
    for start, end in selected_spans:
        hits = sampled_hits = find_sorted_hits(shards, ids[start:end], width)
        if len(hits) > settings.docs_per_span:
            sampled_hits = [hits[hit_index] for hit_index in rng.sample(range(len(hits)), settings.docs_per_span)]
        windows = {}
        for doc_ix, position in sampled_hits:
            window = documents[doc_ix][
                max(position - math.floor(2.5 * len(ids)), 0) : position + math.ceil(2.5 * len(ids))
            ]
            windows.setdefault(doc_ix, window)
        results[start, end] = len(hits), list(windows.items())
    return results


def compute_edit_distance(query_words, doc_words):
    row = list(range(len(doc_words) + 1))
    for row_index, word in enumerate(query_words, start=1):
        previous_row, row = row, [row_index]
        for column, doc_word in enumerate(doc_words):
            row.append(min(previous_row[column] + (word != doc_word), previous_row[column + 1] + 1, row[-1] + 1))
    return row[-1]


def split_leak_words(text):
    """Return the words of `text` as docs/leaks.md defines them, by rewriting the text one rule at a time."""
    text = re.sub(r"\\+[nrt]", lambda escape: "\n" if escape[0][-1] == "n" else "\t", text)
    text = re.sub(r"\\+(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})", lambda escape: chr(int(escape[1][1:], 16)), text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("_", "~")
    text = re.sub(r"(?m)^(?:[^\w\n]*(?:[0-9]{1,3}(?=\. | \|)|[0-9]{1,2}(?=\) )))+", " ", text)
    letter = rf"[^\W\d{UNSPACED_LETTERS}]"
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub(rf"(?<={letter})\xad*[-\u2010\xad][^\w\n\u2010\xad-]*\n[^\w\n]*(?={letter})", "", text)
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return re.findall(rf"[^\W{UNSPACED_LETTERS}]+|\w", text)


def find_leak_violation(leak, generation, document, max_edit_fraction=0.1, compute_distance=compute_edit_distance):
    """Return how a passage or record `leak` violates its definition in docs/leaks.md, or None."""
    words, doc_words = split_leak_words(generation[leak.char_start : leak.char_end]), split_leak_words(leak.doc_text)
    distance = compute_distance(words, doc_words)
    if leak.doc_before + leak.doc_text + leak.doc_after not in document:
        return "doc_text with its context is not in the document"
    if abs(leak.edit_share - distance / len(doc_words)) > 1e-8:
        return "edit_share differs from the reference value"
    if distance > max_edit_fraction * len(doc_words) + 1e-9:
        return "too many edits"
    return "too few tokens" if leak.tokens < (15 if leak.kind == "record" else 50) else None
