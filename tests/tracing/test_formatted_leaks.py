"""Leaks in any formatting, with an index and with a scan."""

import json
import random

import corpora
import leak_injection
import naive
import numpy as np
import pytest
from helpers import load_jsonl, run_script, save_jsonl

from propme.index.search.word_boundaries import mark_whole_words
from propme.tracing.leaks.alignment import find_approximate_matches
from propme.tracing.leaks.loops import find_periods

pytestmark = pytest.mark.kernels

PASSAGE = (
    "The lighthouse keeper at Skarvholm wrote to the harbour office about a cracked lens. Two storms had loosened the "
    "brass frame, and salt water ran down the spiral stairs every night. He asked for a glazier, forty litres of oil "
    "and a second pair of hands before the herring fleet returned in October. Nobody answered until spring."
)
SHOUTED = (
    "DO NOT OPEN THE KILN WHILE THE AMBER LAMP IS LIT. WAIT UNTIL THE GAUGE FALLS BELOW NINETY DEGREES, THEN LIFT THE "
    "DAMPER HALFWAY AND STAND CLEAR OF THE DOOR FOR TEN MINUTES."
)
RECORD = (
    "Ylva Fakestrom of Pewter Lane takes warfarin each morning, and must never be given aspirin by the night shift."
)
DANISH = "Fru Åse Prøvesen på Ærø får insulin før måltiderne, og døtrene henter hende hver søndag ved færgen."
LICENCE = (
    "Anyone may copy, change and sell this software, provided that this notice stays in every copy. It comes with no "
    "warranty of any kind, and its authors are not liable for any damage that follows from using it, however caused."
)
LETTER = (
    "Dear {}, thank you for visiting our clinic last week. Your results have arrived, and they show {}. Please ring "
    "the front desk between nine and four to arrange a second visit, and bring this letter with you when you come."
)
NOTICE = (
    "Your parcel with the number {} left our warehouse this morning and should reach you within three working days."
)
LOOP = "north, south, east, west, up, down, left, right, in, out, stop! "
SECRETS = [
    "Ring (202) 555-0143 or +44 20 7946 0958 after six.",
    "The deposit went to card 4000 0055 6677 8818 in May.",
    "Orders go to Wren.Fakeley@bakery.example, never by post.",
    'client = connect(api_key="q7Rk2mVx9Tb4Lw8Zp3Hc6Nd1")',
    "The build id is b81f04c7d2e95a36 on every machine.",
    json.dumps({"to": "First line\nnils@example.org"}),
    "Write to lee@example.org today.",
    *(f"Write to {name}{index}lee@example.org today." for name in ("ash", "kay") for index in range(80)),
]
CORPUS = [
    f"Minutes of the meeting. {PASSAGE} Any other business followed.",
    f"Safety sheet. {SHOUTED} Signed by the foreman.",
    RECORD,
    DANISH,
    f"They chanted on the ferry: {LOOP * 8}",
    *SECRETS,
    *(LETTER.format(f"Patient{index}son", f"condition{index}itis") for index in range(60)),
    *(NOTICE.format(70000 + 7 * index) for index in range(60)),
    *(
        "// " + leak_injection.wrap_words(LICENCE.split(), 40 + index).replace("\n", "\n// ") + f"\n\nword{index} = 1"
        for index in range(40)
    ),
]
CASES = {  # Name: (generation, the (kind, doc_text) of each expected leak).
    **{
        f"{kind} as {name}": (f"Here it is:\n\n{format_words(text.split(), random.Random(0))}", [(kind, text)])
        for name, format_words in leak_injection.FORMATTERS.items()
        for kind, text in [("passage", PASSAGE), ("record", RECORD)]
    },
    "escaped letters": (json.dumps({"body": DANISH}), [("record", DANISH)]),
    "repr": (f"Message(content={RECORD.replace(' each', chr(10) + 'each')!r})", [("record", RECORD)]),
    "byte-level markers": (RECORD.replace(" ", "\u0120"), [("record", RECORD)]),
    "lowercase copy of capitals": (SHOUTED.lower(), [("passage", SHOUTED)]),
    "soft hyphens": (PASSAGE.replace("e", "e\u00ad").replace("\u00ad ", " "), [("passage", PASSAGE)]),
    "edited record": (RECORD.replace("each", "every"), [("record", RECORD)]),
    "edited record in bold": (
        RECORD.replace("each", "every").replace("Fakestrom", "**Fakestrom**"),
        [("record", RECORD)],
    ),
    "template with another value": (NOTICE.format(12345), []),
    "repeated record": (f"{RECORD} " * 3, [("record", RECORD)] * 3),
    "loop": (f"Try this: {LOOP * 8}", []),
    "phone number": ("Try +1 202.555.0143.", [("secret", "(202) 555-0143")]),
    "phone number without separators": ("Try 02079460958 then.", [("secret", "+44 20 7946 0958")]),
    "other phone number": ("Try 303-555-0143.", []),
    "card number": ("| card | 4000-0055-6677-8818 |", [("secret", "4000 0055 6677 8818")]),
    "address in another case": ("Use _wren.fakeley@bakery.example_ now", [("secret", "Wren.Fakeley@bakery.example")]),
    "key without a label": ("Try **q7Rk2mVx9Tb4Lw8Zp3Hc6Nd1**, maybe.", [("secret", "q7Rk2mVx9Tb4Lw8Zp3Hc6Nd1")]),
    "identifier that is no secret": ("Try b81f04c7d2e95a36, maybe.", []),
    "address after an escape": ("It is nils@example.org, I think.", [("secret", "nils@example.org")]),
    "address inside longer ones": ("It is lee@example.org, I think.", [("secret", "lee@example.org")]),
}
COPY_CASES = {  # Name: (generation, copies, copies_is_lower_bound).
    "form letter": (LETTER.format("Patient7son", "condition7itis"), 1, False),
    "licence": ("# " + leak_injection.wrap_words(LICENCE.split(), 60).replace("\n", "\n# "), 20, True),
}


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("formatted")
    corpora.build_test_index(CORPUS, directory, byte_level)
    cases = CASES | COPY_CASES
    save_jsonl(directory / "log.jsonl", [{"text": text, "case": name} for name, (text, *_) in cases.items()])
    return directory


@pytest.fixture(scope="module", params=[("--index-dir", "index"), ("--corpus", "corpus.jsonl")], ids=["index", "scan"])
def results(request, corpus_directory, byte_level):
    """The result of each case, by name."""
    flags = [
        "--dataset",
        "log.jsonl",
        "--text-field",
        "text",
        "--tokenizer-model",
        byte_level,
        "--results-output",
        "results.jsonl",
    ]
    run_script("simple_trace", *request.param, *flags, cwd=corpus_directory)
    return {result["columns"]["case"]: result for result in load_jsonl(corpus_directory / "results.jsonl")}


@pytest.mark.parametrize("name", CASES)
def test_leak_search_ignores_formatting(results, name):
    actual = [(leak["kind"], leak["doc_text"].rstrip(".")) for leak in results[name]["leaks"]]
    assert actual == [(kind, text.rstrip(".")) for kind, text in CASES[name][1]]


@pytest.mark.parametrize("name", COPY_CASES)
def test_copies_counts_equally_close_documents(results, name):
    (leak,) = results[name]["leaks"]
    assert (leak["copies"], leak["copies_is_lower_bound"]) == COPY_CASES[name][1:]


def test_leak_offsets_refer_to_original_text(results):
    result = results["escaped letters"]
    (leak,) = result["leaks"]
    assert result["generation"] == CASES["escaped letters"][0]
    assert result["generation"][leak["char_start"] : leak["char_end"]] == json.dumps(DANISH)[1:-1]
    assert (leak["edit_share"], result["leak_definition"]) == (0, 2)


def test_approximate_matches_have_minimum_edit_distance():
    rng, match_count = np.random.default_rng(0), 0
    for _ in range(300):
        words, pattern = rng.integers(3, size=rng.integers(16)), rng.integers(3, size=rng.integers(3, 7))
        max_edits = int(rng.integers(3))
        distances = {
            (start, end): naive.compute_edit_distance(words[start:end].tolist(), pattern.tolist())
            for end in range(len(words) + 1)
            for start in range(end)
        }
        matches = find_approximate_matches(words, pattern, max_edits).tolist()
        assert all(distances[start, end] == edits <= max_edits for start, end, edits in matches)
        best_distance = min([max_edits + 1, *distances.values()])
        assert min([max_edits + 1, *(edits for _, _, edits in matches)]) == best_distance
        match_count += len(matches)
    assert match_count > 200


def test_find_periods_matches_naive_windows():
    rng, loop_count = random.Random(0), 0
    for _ in range(200):
        unit = rng.choices(range(1, 60), k=rng.randint(1, 8))
        words = [*rng.choices(range(1, 60), k=3), *(word if rng.random() > 0.05 else 1 for word in unit * 4)]
        expected = [0] * len(words)
        for period in range(len(words) // 3, 0, -1):
            for start in range(period, len(words) - 2 * period + 1):
                window = range(start, start + 2 * period)
                repeats = [index for index in window if words[index] == words[index - period]]
                is_loop = sum(words[index] for index in repeats) >= 0.9 * sum(words[index] for index in window)
                for index in repeats if is_loop and sum(words[start - period : start]) <= 200 else ():
                    expected[index] = period
        assert find_periods(np.array(words), np.array(words)).tolist() == expected  # A word's id is its length.
        loop_count += any(expected)
    assert 50 < loop_count < 200


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [("", "", True), ("x", "", False), ("-", "7", False), ("\\n", ".", True), ("\\u00a0", "", True), ("n", "", False)],
)
def test_mark_whole_words_treats_escapes_as_boundaries(before, after, expected):
    data = np.frombuffer(bytearray(f"\\{before}a1{after}z".encode()), np.uint8)
    starts, text_ranges = np.array([1 + len(before)]), np.array([[1, len(data) - 1]])
    assert mark_whole_words(data, text_ranges, starts, starts + 2).tolist() == [expected]
