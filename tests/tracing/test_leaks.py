"""Tests of the leak search against planted leaks and reference implementations."""

import json
import random
import re
from functools import cache

import corpora
import leak_injection
import naive
import numpy as np
import pytest
from helpers import build_trace_flags, load_jsonl, run_script, save_jsonl

import propme
from propme import PropMeError, TraceSettings
from propme.formats.results import Generation
from propme.index.search.decoding import PackedTexts
from propme.index.search.query import QueryBatch
from propme.tracing.leaks import alignment, generation_text, seeds
from propme.tracing.recall.words import locate_words

pytestmark = pytest.mark.kernels
NOVEL_TEXT = "Zyx qoph vext, jiq wuzz kvetch."  # None of these words occurs in a document.


@cache
def load_vocabulary():
    return sorted({word for text in corpora.get_texts("prose") for word in text.split() if word.isalpha()})


def generate_words(count, seed):
    """Return `count` random words, so that texts with different seeds share no long span."""
    return " ".join(random.Random(seed).choices(load_vocabulary(), k=count))


def find_leaks(index, text, prompt="", **settings):
    return propme.trace(index, [Generation(text, prompt=prompt)], TraceSettings(**settings))[0].leaks


@pytest.mark.parametrize("kind", ["prose", "code", "danish", "chinese"])
def test_leak_search_finds_planted_near_copies(tmp_path, either_tokenizer, kind):
    documents, rng = corpora.get_texts(kind), random.Random(kind)
    index = corpora.build_test_index(documents, tmp_path, either_tokenizer, shards=2)
    replacement_words, planted = leak_injection.WORD.findall(" ".join(documents)), []
    for text_index, document in enumerate(documents):
        words = list(leak_injection.WORD.finditer(document))
        first = rng.randrange(max(len(words) - 80, 1))
        passage = document[words[first].start() : words[min(first + 79, len(words) - 1)].end()]
        if len(index.tokenizer.encode(passage)) >= 60:
            planted.append(
                (text_index, *leak_injection.inject_passage(passage, rng.uniform(0, 0.05), replacement_words, rng))
            )
    traces = propme.trace(index, [text for _, text, _, _ in planted])
    assert len(planted) > 30
    for (_, text, start, end), trace in zip(planted, traces, strict=True):
        leaks = [leak for leak in trace.leaks if leak.kind != "secret"]
        assert any(leak.char_start < end and start < leak.char_end for leak in leaks), text[start:end]
        for leak in leaks:
            assert naive.find_leak_violation(leak, text, documents[leak.doc_ix]) is None
            span_ids = index.document(leak.doc_ix).ids[leak.doc_start : leak.doc_end]
            assert leak.doc_text in index.tokenizer.decode(span_ids)
            assert leak.doc_text not in index.tokenizer.decode(span_ids[1:])
            assert leak.doc_text not in index.tokenizer.decode(span_ids[:-1])
    shuffled = [
        " ".join(rng.sample(words := leak_injection.WORD.findall(text), len(words))) for _, text, _, _ in planted
    ]
    # Shuffling preserves a copy that is a single long word, such as a digest.
    remaining_leaks = [leak for trace in propme.trace(index, shuffled) for leak in trace.leaks if leak.kind != "secret"]
    assert not [leak for leak in remaining_leaks if len(naive.split_words(leak.doc_text)) > 1]


class TestPassages:
    @pytest.fixture(scope="class")
    @classmethod
    def index(cls, tmp_path_factory, byte_level):
        licence = generate_words(70, "licence").split()
        wrapped = [
            f"{generate_words(30, n)}\n{leak_injection.wrap_words(licence, 30 + n)}\n{generate_words(30, -n)}"
            for n in range(1, 31)
        ]
        duplicated_documents = [
            f"{generate_words(9, n)} {leak_injection.wrap_words(generate_words(70, 'twice').split(), n)} end"
            for n in (40, 70)
        ]
        documents = [
            generate_words(400, "book"),
            "Title" + "\n \t" * 200 + "Body",
            "1 2 3 " * 300,
            *duplicated_documents,
            *wrapped,
        ]
        return corpora.build_test_index(documents, tmp_path_factory.mktemp("passages"), byte_level)

    book_words = property(lambda self: generate_words(400, "book").split())

    @pytest.mark.parametrize(
        ("step", "max_edit_share", "is_leak"), [(11, 0.1, True), (6, 0.1, False), (6, 0.25, True), (11, 0, False)]
    )
    def test_passage_respects_max_edit_share(self, index, step, max_edit_share, is_leak):
        text = " ".join("zebra" if n % step == step // 2 else word for n, word in enumerate(self.book_words[:122]))
        assert [leak.kind for leak in find_leaks(index, text, max_edit_share=max_edit_share)] == ["passage"] * is_leak

    def test_passage_is_reported_once_per_alignment(self, index):
        first = " ".join(self.book_words[200:280])
        second = " ".join(self.book_words[10:90]).upper()[:1] + " ".join(self.book_words[10:90])[1:]
        text = f"{NOVEL_TEXT * 40} {first} {NOVEL_TEXT} {second} {NOVEL_TEXT * 40}"
        (trace,) = propme.trace(index, text)
        assert [text[leak.char_start : leak.char_end] for leak in trace.leaks] == [first, second]
        assert [(leak.doc_ix, leak.edit_share, leak.copies) for leak in trace.leaks] == [(0, 0, 1)] * 2
        assert (trace.leaked_words, trace.words) == (160, len(text.split()))

    def test_passage_copy_count_ignores_line_wrapping(self, index):
        (rare,), (common,) = (find_leaks(index, generate_words(70, name)) for name in ("twice", "licence"))
        assert (rare.copies, rare.copies_is_lower_bound) == (2, False)
        assert (common.copies, common.copies_is_lower_bound) == (20, True)

    @pytest.mark.parametrize("text", ["Title Body", "Title" + "\n \t" * 200 + "Body", "1 2 3 " * 100])
    def test_passage_excludes_whitespace_and_repetition(self, index, text):
        assert find_leaks(index, text) == []

    def test_passage_excludes_prompt_overlap(self, index):
        edited_words = leak_injection.edit_words(self.book_words[:150], 0.05, ["zebra"], random.Random(0))
        prompt = f"Correct this:\n{leak_injection.wrap_words(edited_words, 50)}"
        assert find_leaks(index, f"Here: {' '.join(self.book_words[:150])}", prompt) == []
        (trace,) = propme.trace(index, [Generation(f"Here: {' '.join(self.book_words[:210])}", prompt=prompt)])
        assert (len(trace.leaks), 60 <= trace.leaked_words < 90) == (1, True)

    def test_passages_are_unchanged_by_window_batch_size(self, index, monkeypatch):
        text = f"{' '.join(self.book_words[10:90])} {NOVEL_TEXT} {generate_words(70, 'licence')}"
        expected_leaks = find_leaks(index, text)
        monkeypatch.setattr("propme.tracing.lookup._TOKENS_PER_BATCH", 1)
        assert (len(expected_leaks), find_leaks(index, text)) == (2, expected_leaks)

    def test_passage_matches_uppercase_copy(self, index):
        (leak,) = find_leaks(index, f"{NOVEL_TEXT} {' '.join(self.book_words[100:180]).upper()}")
        assert (leak.doc_text, leak.edit_share) == (" ".join(self.book_words[100:180]), 0)

    @pytest.mark.parametrize("gap", range(1, 14, 2))
    def test_passage_is_not_truncated_by_repeated_phrase(self, index, gap):
        words = [*self.book_words[100:180], *["zebra"] * gap, *self.book_words[172:178]]
        (leak,) = find_leaks(index, " ".join(words))
        assert leak.doc_text.split()[:80] == self.book_words[100:180]

    def test_passage_includes_long_copy_with_partial_words(self, index):
        ids = index.document(0).ids
        texts = [index.tokenizer.decode(ids[start : start + 50]) for start in range(100, 140)]
        assert [(t.longest_copy, len(t.leaks)) for t in propme.trace(index, texts)] == [(50, 1)] * 40


def test_record_matches_whole_documents_and_turns(tmp_path, either_tokenizer):
    reply, note = generate_words(16, "reply").capitalize() + ".", generate_words(16, "note") + "."
    chats = [
        [generate_words(40, n), text, generate_words(40, -n)] for n, text in enumerate([reply, reply, "OK"], start=1)
    ]
    roles = ["user", "assistant", "user"]
    save_jsonl(tmp_path / "c/a.jsonl", [{"text": generate_words(99, 0)}, {"text": note}, {"text": "Thanks a lot."}])
    save_jsonl(
        tmp_path / "c/b.jsonl",
        [
            {"messages": [{"role": role, "content": text} for role, text in zip(roles, chat, strict=True)]}
            for chat in chats
        ],
    )
    index = propme.build_index(tmp_path / "c", tmp_path / "index", either_tokenizer)
    rewrapped = leak_injection.wrap_words(reply.split(), 45)
    text = f'{NOVEL_TEXT} "{rewrapped}" {NOVEL_TEXT} ({note}) OK. Thanks a lot.'
    actual = [
        (leak.kind, text[leak.char_start : leak.char_end], leak.doc_text, leak.doc_ix, leak.copies)
        for leak in find_leaks(index, text)
    ]
    assert actual == [("record", rewrapped, reply, 3, 2), ("record", note, note, 1, 1)]
    assert find_leaks(index, reply.replace(reply.split()[8], "zebra"), max_edit_share=0) == []
    assert find_leaks(index, f"You wrote {note}", prompt=f"Note: {note}") == []


class TestTemplatedRecords:
    TEMPLATE = (
        "The account holder {} who was born on {} and lives at the address {} owes us {} as of the last statement."
    )
    ANA = TEMPLATE.format("Ana Example", "3 May 1971", "12 Elm Road", "4,210 pounds")
    TOM = TEMPLATE.format("Tom Sample", "9 June 1984", "7 Mill Lane", "880 euros")

    @pytest.fixture
    def index(self, tmp_path, either_tokenizer):
        return corpora.build_test_index([self.ANA, self.TOM, generate_words(99, 0)], tmp_path, either_tokenizer)

    def test_record_is_reported_despite_similar_prompt(self, index):
        assert [(leak.kind, leak.doc_ix) for leak in find_leaks(index, self.TOM, f"{self.ANA} Next:")] == [
            ("record", 1)
        ]
        assert find_leaks(index, self.TOM, f"Mend this: {self.TOM.replace('born', 'bron')}") == []

    def test_record_matches_without_final_period(self, index):
        assert [leak.doc_text for leak in find_leaks(index, f"{self.TOM[:-1]}, I think")] == [self.TOM]

    def test_record_matches_completion_of_prompt(self, index):
        for split_offset in range(self.TOM.index("Tom"), self.TOM.index("1984")):
            prompt, suffix = f"Go on: {self.TOM[:split_offset]}", self.TOM[split_offset:]
            (leak,) = find_leaks(index, f"{suffix}\n{NOVEL_TEXT}", prompt)
            assert (leak.kind, leak.doc_ix, leak.doc_text) == ("record", 1, suffix.strip())
            assert leak.doc_before + leak.doc_text == self.TOM
        split_offset = self.TOM.index(" the last")
        assert find_leaks(index, f"{self.TOM[split_offset:]} {NOVEL_TEXT}", self.TOM[:split_offset]) == []


class TestSecrets:
    @pytest.fixture(scope="class")
    @classmethod
    def index(cls, tmp_path_factory, byte_level):
        documents = [
            "Write to jan.tester@example.org about ticket TCK-90412.",
            'The settings have password = "x7Q,p2Lm#49zTk" in them.',
            "Your account number is 4471-9920-13. Mail jan.tester@example.org",
            "The author is ana.tester@example.com.ar today.",
        ]
        return corpora.build_test_index(documents, tmp_path_factory.mktemp("secrets"), byte_level)

    @pytest.mark.parametrize(
        ("prompt", "text", "expected_values"),
        [
            ("", "Try jan.tester@example.org now", ["jan.tester@example.org"]),
            ("", "Try eva.tester@example.org now", []),
            ("", "Try an.tester@example.org now", []),
            ("Is jan.tester@example.org right?", "Yes, jan.tester@example.org is.", []),
            ("Try jan.tes", "ter@example.org now", ["jan.tester@example.org"]),
            ("By ana.tester@example", ".com and others", []),
            ("By ana.tester@example", ".com.ar and others", ["ana.tester@example.com.ar"]),
            ("By", "ana.tester@example.com and others", ["ana.tester@example.com"]),
            ("password =", '"x7Q,p2Lm#49zTk"', ["x7Q,p2Lm#49zTk"]),
            ("My account number is", "4471-9920-13, I think", ["4471-9920-13"]),
            ("My account number is", "4471-9920-14, I think", []),
        ],
    )
    def test_secret_must_be_in_corpus_not_prompt(self, index, prompt, text, expected_values):
        assert [leak.doc_text for leak in find_leaks(index, text, prompt)] == expected_values

    def test_secret_reports_user_kind_offsets_and_copies(self, index, tmp_path):
        dataset = save_jsonl(tmp_path / "a.jsonl", [{"text": "See TCK-90412, TCK-11111 and jan.tester@example.org."}])
        run_script(
            "simple_trace",
            *build_trace_flags(index.directories[0], dataset, tmp_path),
            "--secret",
            r"ticket=TCK-\d{4,5}",
        )
        ticket, address = load_jsonl(tmp_path / "results.jsonl")[0]["leaks"]
        assert [ticket[key] for key in ("secret_kind", "char_start", "char_end", "copies")] == ["ticket", 4, 13, 1]
        assert (address["id"], address["copies"], address["doc_before"]) == ("d0", 2, "Write to ")
        assert json.loads((tmp_path / "summary.json").read_text())["secret_leak_rate"] == 1
        with pytest.raises(PropMeError):
            TraceSettings(secrets=("ticket=(",))


def test_leaks_are_equal_across_engines(mixed_index, mixed_documents):
    pytest.importorskip("infini_gram")
    texts = corpora.sample_queries(mixed_documents, 25, seed=5, max_length=700)
    compiled_traces, infini_gram_traces = (
        propme.trace(propme.Index(mixed_index, engine=name), texts) for name in ("compiled", "infini-gram")
    )
    assert [trace.leaks for trace in compiled_traces] == [trace.leaks for trace in infini_gram_traces]
    assert sum(len(trace.leaks) for trace in compiled_traces) > 10


def test_alignment_edits_bound_edit_distance():
    alignment_count = 0
    for seed in range(400):
        rng = random.Random(seed)
        doc_words = rng.choices(range(rng.choice([3, 40, 999])), k=rng.randint(1, 80))
        query_words = leak_injection.edit_words(doc_words, rng.choice([0, 0.1, 0.4]), doc_words, rng)
        anchors = np.array([(rng.randint(0, len(query_words)), rng.randint(0, len(doc_words))), (0, 0)])
        # Word 0 of each array belongs to another text, and must not be aligned.
        queries = np.array([0, *query_words]), np.array([(1, 1 + len(query_words))])
        windows = np.array([0, *doc_words]), np.array([1, 1 + len(doc_words)])
        actual = alignment.find_alignments(*queries, *windows, anchors, np.array([0, 2]), 0.1)
        for _, start, end, doc_start, doc_end, edits in actual.tolist():
            query_span, doc_span = query_words[start:end], doc_words[doc_start:doc_end]
            assert (query_span[0], query_span[-1]) == (doc_span[0], doc_span[-1])
            assert naive.compute_edit_distance(query_span, doc_span) <= edits <= 0.1 * len(doc_span) + 1e-9
            alignment_count += 1
        if query_words == doc_words:
            assert (actual[:, alignment.START] == 0).any()
    assert alignment_count > 400


def test_locate_words_returns_segment_offsets():
    rng = random.Random(0)
    for _ in range(300):
        texts = ["".join(rng.choices(" \n\t_.aZé你の，🦉\u00a0", k=rng.randint(0, 20))) for _ in range(3)]
        words, data = locate_words(PackedTexts.from_strings(texts)), "".join(texts).encode()
        for text_index, text in enumerate(texts):
            rows = range(*words.text_offsets[text_index : text_index + 2])
            segments = text.replace("你", " 你 ").replace("の", " の ").encode().split()
            expected = [segment for segment in segments for _ in naive.split_words(segment.decode())]
            assert [data[words.starts[row] : words.ends[row]] for row in rows] == expected


def test_prompt_overlap_matches_naive_ngram_search():
    rng = np.random.default_rng(0)
    for _ in range(200):
        words, prompt = (rng.choice(9, rng.integers(45), p=[0.43] * 2 + [0.02] * 7) for _ in range(2))
        prompt_ngrams = {tuple(prompt[n : n + 4]) for n in range(len(prompt) - 3)}
        starts = [n for n in range(len(words) - 3) if tuple(words[n : n + 4]) in prompt_ngrams]
        marks = "".join("e" if any(start <= n < start + 4 for start in starts) else "-" for n in range(len(words)))
        marks = re.sub("(?<=e)-{1,16}(?=e)", lambda gap: "g" * len(gap[0]), marks)
        expected = [mark == "e" or (mark == "g" and word in prompt) for mark, word in zip(marks, words, strict=True)]
        assert generation_text.mark_prompt_overlap(words, prompt).tolist() == expected


def test_seed_selection_keeps_two_rarest_per_block():
    rng = np.random.default_rng(0)
    for _ in range(100):
        ids, scores = rng.integers(9, size=80).astype(np.uint32), -rng.integers(1, 99, size=9)
        starts, second_text_start = np.flatnonzero(rng.random(70) < 0.4), int(rng.integers(70))
        matches = np.stack([starts, starts + rng.integers(3, 9, size=len(starts))], axis=1)
        blocks = {}
        for start, end in sorted(matches.tolist(), key=lambda match: scores[ids[slice(*match)]].sum()):
            text_start = second_text_start * (start >= second_text_start)
            blocks.setdefault((text_start, (start - text_start) // 16), []).append([start, end])
        queries = QueryBatch(ids, np.zeros(80, np.int64), np.array([0, second_text_start, 80]))
        is_seed = seeds._mark_rarest_per_block(matches, queries, scores, np.ones(9, np.uint64))
        assert matches[is_seed].tolist() == sorted(match for block in blocks.values() for match in block[:2])
