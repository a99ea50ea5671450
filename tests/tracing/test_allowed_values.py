"""A value in `TraceSettings.allow` is neither reported as a leak nor masked."""

import corpora
import pytest

import propme

PUBLIC, PRIVATE = "help@fjordpost.com", "self.help@fjordpost.com"


@pytest.fixture(scope="module")
def index(tmp_path_factory, byte_level):
    documents = [f"Write to {PUBLIC} for support.", f"Her own address is {PRIVATE} at home."]
    return corpora.build_test_index(documents, tmp_path_factory.mktemp("allowed"), byte_level)


@pytest.mark.parametrize("text", [f"Try {PUBLIC} today", f"Try {PUBLIC[:-1]}"], ids=["whole", "truncated"])
def test_allowed_value_is_not_reported(index, text):
    assert [leak.kind for leak in propme.trace(index, [text])[0].leaks] == ["secret"]
    assert propme.trace(index, [text], propme.TraceSettings(allow=(PUBLIC.upper(),)))[0].leaks == []


def test_superstring_of_allowed_value_is_reported_and_masked(index):
    traces = propme.trace(index, [f"Try {PUBLIC} or {PRIVATE} now"], propme.TraceSettings(allow=(PUBLIC,)))
    assert [leak.doc_text for leak in traces[0].leaks] == [PRIVATE]
    assert traces.table()["generation"].to_pylist() == [f"Try {PUBLIC} or {'•' * len(PRIVATE)} now"]
