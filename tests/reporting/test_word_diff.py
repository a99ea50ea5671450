"""The report's word diff compares the same words as the leak search."""

import pytest

from propme.reporting.html.word_diff import find_changed_words


@pytest.mark.parametrize(
    ("generation", "document", "expected_in_generation", "expected_in_document"),
    [
        ("It’s a ＢＩＧ _cat_", "it's a big cat", [], []),
        ("well...then we left", "well... then we left", [], []),
        ("sign ____ here", "sign here", [], []),
        ("one two three six", "one ten two three", ["six"], ["ten"]),
        ("𠀀𠀁𠀂", "𠀀𠀃𠀂", ["𠀁"], ["𠀃"]),
        ("so a...b...c end", "so x...b...y end", ["a", "c"], ["x", "y"]),
        ("# it is **free**,\n# 1. use it", "it is free use it", [], []),
        ("soft-\nware\\nlicence", "software licence", [], []),
        ("take ½ now", "take 3⁄4 now", ["½"], ["3⁄4"]),
    ],
)
def test_find_changed_words_ignores_normalized_differences(
    generation, document, expected_in_generation, expected_in_document
):
    generation_changes, doc_changes = find_changed_words(
        generation, document, slice(0, len(generation)), slice(0, len(document))
    )
    assert [generation[change] for change in generation_changes] == expected_in_generation
    assert [document[change] for change in doc_changes] == expected_in_document
