"""Column alignment of terminal tables."""

from propme.runtime.text_columns import format_columns


def test_columns_align_by_display_width():
    rows = [["日本", "1"], ["e\u0301", "22"], ["abc", ""]]
    assert format_columns(rows) == ["日本  1 ", "e\u0301     22", "abc     "]


def test_columns_apply_minimum_widths_and_right_alignment():
    rows = [["a", "1", "12345"], ["bb", "22", "6"]]
    lines = format_columns(rows, separator="|", align_right=True, min_label_width=3, min_value_width=4)
    assert lines == ["a  |   1|12345", "bb |  22|    6"]
