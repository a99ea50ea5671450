"""The text examples of one run: its rankings and as many generations as fit the byte limit."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from propme.formats.results import NO_DOCUMENT, ReportTrace, Span, decode_result, translate_decode_errors
from propme.reporting.html.entries import Highlight, build_entry, build_leak_highlight, build_span_highlight
from propme.reporting.html.leak_stats import LeakStats, SeverityKey, iter_result_lines
from propme.reporting.html.rankings import Ranking
from propme.reporting.html.single_file import encode_script_json
from propme.tracing.output.masking import TraceMasker

_EXAMPLES_PER_CATEGORY = 5  # Per setting.
_MIN_ENTRY_OVERHEAD_BYTES = 300  # The size of an entry excluding its text.


class GenerationRef(NamedTuple):
    """The location of a generation: its setting and 0-based line in the results file."""

    setting: str
    line_index: int


class HighlightedResult(NamedTuple):
    """A generation's trace result and the highlights to display."""

    result: ReportTrace
    highlights: list[Highlight]


class ReportExamples:
    """The generations of one run that are selected for display.

    The constructor adds their secrets to `masker`, so construct all instances before calling `consume` on any.
    """

    def __init__(self, leak_stats: Mapping[str, LeakStats], max_bytes: int, masker: TraceMasker) -> None:
        self._leak_stats, self._max_bytes, self._masker = leak_stats, max_bytes, masker
        origins = [origin for stats in leak_stats.values() for origin in stats.origins if origin.doc_ix != NO_DOCUMENT]
        self._rankings = {"document": Ranking(origins, "doc_ix"), "source": Ranking(origins, "source")}
        self._selected = self._select_generations()
        self._examples = {ref: example for setting in leak_stats for ref, example in self._read_examples(setting)}

    def consume(self) -> dict[str, Any]:
        """Return the masked entries and the rankings, freeing each example once it is encoded. Call this only once."""
        entries, available_bytes = {}, self._max_bytes
        for ref in self._selected:
            result, highlights = self._examples.pop(ref)
            entry = build_entry(result, highlights, self._rankings, self._masker)
            entry |= {"setting": ref.setting, "line": ref.line_index + 1, "copy": result.longest_copy}
            encoded = encode_script_json(entry)
            if len(encoded) <= available_bytes:
                entries[ref] = msgspec.Raw(encoded)
                available_bytes -= len(encoded)
        return {
            "entries": [entries[ref] for ref in sorted(entries, key=self._get_severity, reverse=True)],
            "rankings": {name: ranking.to_dict(self._masker) for name, ranking in self._rankings.items()},
        }

    def _get_severity(self, ref: GenerationRef) -> SeverityKey:
        return self._leak_stats[ref.setting].severities[ref.line_index]

    def _select_generations(self) -> list[GenerationRef]:
        """Return the generations whose minimum size fits the limit, by priority and round-robin across settings."""
        priorities = {}
        for setting, stats in self._leak_stats.items():
            get_severity = stats.severities.__getitem__
            # Prioritize a few examples per ranking row and category, so that no link or filter gives an empty list.
            examples = {
                line_index for ranking in self._rankings.values() for line_index in ranking.get_example_lines(setting)
            }
            for line_indices in stats.lines_by_category.values():
                examples.update(sorted(line_indices, key=get_severity, reverse=True)[:_EXAMPLES_PER_CATEGORY])
            for rank, line_index in enumerate(sorted(range(len(stats.severities)), key=get_severity, reverse=True)):
                has_leak = get_severity(line_index).has_leak
                priorities[GenerationRef(setting, line_index)] = (line_index not in examples, not has_leak, rank)

        selected, available_bytes = [], self._max_bytes
        for ref in sorted(priorities, key=priorities.__getitem__):
            min_bytes = self._leak_stats[ref.setting].min_char_counts[ref.line_index] + _MIN_ENTRY_OVERHEAD_BYTES
            if min_bytes <= available_bytes:
                selected.append(ref)
                available_bytes -= min_bytes
        return selected

    def _read_examples(self, setting: str) -> Iterator[tuple[GenerationRef, HighlightedResult]]:
        """Yield the selected generations of `setting`, in a second pass that parses only their lines."""
        stats = self._leak_stats[setting]
        selected_lines = {ref.line_index for ref in self._selected if ref.setting == setting}
        if not selected_lines:
            return
        for line_index, content in enumerate(iter_result_lines(stats.path, len(stats.severities), "Quoting")):
            if line_index not in selected_lines:
                continue
            result = decode_result(content, ReportTrace, stats.path, line_index)
            if result.leaks:
                highlights = [build_leak_highlight(leak) for leak in result.leaks]
            else:
                # Show the longest span, or all spans if leak detection was not run.
                with translate_decode_errors(stats.path, line_index):
                    spans = [span for span in msgspec.json.decode(result.spans, type=list[Span]) if span.docs]
                highlights = [build_span_highlight(span) for span in (spans if result.leaks is None else spans[:1])]
                for highlight in highlights:
                    self._masker.add_texts(highlight.excerpt, highlight.id, highlight.source)
            self._masker.add_texts(result.domain)
            result.spans = msgspec.Raw()  # `Raw` references the line's entire buffer.
            yield GenerationRef(setting, line_index), HighlightedResult(result, highlights)
