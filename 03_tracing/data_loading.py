"""Named datasets for `simple_trace.py --dataset NAME`.

To add one, write a function that returns strings (or `propme.formats.results.Generation`s) and register it in LOADERS.
"""

from collections.abc import Callable, Iterable

from propme.cli.command import get_script_path
from propme.formats.results import Generation
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines


def load_dummy() -> list[str]:
    """Return four texts for the bundled corpus: an exact copy, an edited copy, a concatenation and a novel text."""
    return [
        "Stir the starter into cracked grain and warm water, cover the bowl with a plate",
        "A colony of honey bees survives the winter by forming a tight ball around its queen.",
        "In forty winters the lamp failed only once, when the sun and the moon pull along one line.",
        "Quarterly revenue exceeded projections.",
    ]


def load_generic() -> list[str]:
    """Return the generic English prompts, to measure their overlap with a corpus."""
    path = get_script_path("generate").with_name("prompts") / "generic_en.jsonl"
    return [record.fields["text"] for record in read_json_lines(path, ReadDiagnostics())]


LOADERS: dict[str, Callable[[], Iterable[str | Generation]]] = {"dummy": load_dummy, "generic": load_generic}
