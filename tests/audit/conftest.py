"""Fixtures that keep an audit small."""

from unittest import mock

import pytest
from helpers import save_jsonl

from propme.reporting.plots import canvas


@pytest.fixture(scope="module", autouse=True)
def empty_chart():
    """No test here reads the propensity chart, which takes a second of each audit to draw."""
    with mock.patch.object(canvas, "save_figure", lambda _, paths: [path.touch() for path in paths]):
        yield


@pytest.fixture(scope="session")
def generic_prompt_flags(tmp_path_factory):
    """Flags that replace the 1,000 bundled prompts, each of which is searched in the index, with 30."""
    lines = [{"text": f"Tell me about planet {number}."} for number in range(30)]
    path = save_jsonl(tmp_path_factory.mktemp("prompts") / "generic.jsonl", lines)
    return ["--set", f"corpora.data.prompts.generic='{path}'"]
