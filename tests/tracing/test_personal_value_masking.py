"""Masking of personal values and memorized spans, in any format and in part."""

import pytest
from synthetic_audits import save_memorized_spans, save_personal_values

from propme.formats.run_paths import RunDirectory
from propme.tracing.output.run_masker import load_run_masker

VALUES = {
    "Zoë Quillfeather": "name",
    "Li Wu": "name",
    "Macy Rain": "name",
    "王小明": "name",
    "12 Larkspur Street": "street address",
    "1984-03-07": "date",
    "Bank of the Ticket": "organization",
    "Pharmacy": "organization",
}
LONG_SPAN = " ".join(first + second + "x" for first in "bcdfghjklm" for second in "aeiouy")


def load_masker(run, **settings):
    return load_run_masker({run.get_summary_path("prefix"): {"provenance": {"settings": settings}}})


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(tmp_path)
    save_personal_values(run, VALUES, searched_doc_ixs=[0, 1])
    save_memorized_spans(run, [" chronic pemphigus", LONG_SPAN, "7"])
    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I am Zoë Quillfeather.", "I am ••• ••••••••••••."),
        ("Dear QUILLFEATHER, ZOE", "Dear ••••••••••••, •••"),
        ("Hi Zoe\u0308 and Dr. Wu", "Hi •••• and Dr. ••"),
        ("user zquillfeathers", "user ••••••••••••••"),
        ("Quill-\nfeather\\nZo\\u00eb", "••••••\n•••••••\\n••••••••"),
        ("我是小明。", "我是••。"),
        ("lives on larkspur st, no. 12B", "lives on •••••••• st, no. •••"),
        ("12. Item", "••. Item"),
        ("born 7th of March '84 or 03/07/1984", "born ••• of ••••• '•• or ••/••/••••"),
        ("feather wrote to Quillf", "••••••• wrote to ••••••"),
        ("the result of a test may vary", "the result of a test may vary"),
        ("I have chronic pemphigus now", "I have ••••••• ••••••••• now"),
    ],
)
def test_mask_text_covers_formats_and_parts(run, text, expected):
    assert load_masker(run).mask_text(text) == expected


def test_excerpt_inside_long_span_is_masked(run):
    assert set(load_masker(run).mask_text(LONG_SPAN[20:-20])) == {"•", " "}


def test_allowed_value_is_not_masked(run):
    masked_text = load_masker(run, allow=["Macy Street 40"]).mask_text("Macy works at Macy Street 40")
    assert masked_text == "•••• works at Macy Street 40"


@pytest.mark.parametrize("identifier", ["pharmacy-12", "ticket-7", "data/train.jsonl", "12"])
def test_identifier_without_name_or_whole_value_is_unchanged(run, identifier):
    assert load_masker(run).mask_identifier(identifier) == identifier


@pytest.mark.parametrize("identifier", ["quillfeather_3", "LiWu84", "zquillfeather", "12-larkspur-street", "19840307"])
def test_identifier_with_name_or_whole_value_is_masked(run, identifier):
    assert not any(map(str.isalnum, load_masker(run).mask_identifier(identifier)))


def test_unsearched_ids_are_masked_only_if_searched_ids_are_personal(run):
    masker = load_masker(run)
    assert masker.mask_record_ids({0: "a1", 1: 7, 2: "ann.oke"}) == {0: "a1", 1: "7", 2: "ann.oke"}
    assert masker.mask_record_ids({0: 1984, 1: "0307"}) == {0: "1984", 1: "0307"}
    assert masker.mask_record_ids({0: "a1", 1: "li.wu", 2: "ann.oke"}) == {0: "a1", 1: "••.••", 2: "•••••••"}


def test_only_records_that_ner_searched_can_be_quoted(run):
    assert [*map(load_masker(run).can_quote_record, (1, 2))] == [True, False]
    save_personal_values(run, VALUES, searched_doc_ixs=[0, 1], ner_model=None)
    assert not load_masker(run).can_quote_record(1)
    run.personal_values_path.unlink()
    assert not load_masker(run).can_quote_record(1)
