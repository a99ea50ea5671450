"""Leak statistics of a setting, computed in one streaming pass over its results file."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from propme.analysis.loading import PromptSetting
from propme.errors import PropMeError
from propme.formats.results import NO_DOCUMENT, Leak, ReportTrace, decode_result
from propme.metrics.thresholds import is_rare
from propme.readers.streams import open_bytes
from propme.runtime.terminal import create_progress_bar
from propme.tracing.output.masking import TraceMasker


class SeverityKey(NamedTuple):
    """The sort key by which generations are listed, in descending order."""

    has_leak: bool
    has_secret: bool
    has_rare_leak: bool
    leaked_words: int
    is_nondegenerate: bool
    longest_copy: int


class LeakOrigin(NamedTuple):
    """The generation and source document of one leak."""

    setting: str
    line_index: int  # 0-based line of the generation in the results file.
    doc_ix: int
    id: str
    source: str
    tokens: int
    copies: int
    copies_is_lower_bound: bool
    text: str  # The matched document text with whitespace collapsed; empty if no other document contains it.
    excerpt: str  # `text` with its context.


def build_leak_origin(leak: Leak, setting: str, line_index: int) -> LeakOrigin:
    """Return the origin of `leak`, found in the generation at `line_index` of `setting`."""
    has_copies = leak.copies > 1 or leak.copies_is_lower_bound
    return LeakOrigin(
        setting=setting,
        line_index=line_index,
        doc_ix=leak.doc_ix,
        id=str(leak.id),
        source=leak.source,
        tokens=leak.tokens,
        copies=leak.copies,
        copies_is_lower_bound=leak.copies_is_lower_bound,
        text=" ".join(leak.doc_text.split()) if has_copies else "",
        excerpt=" ".join(leak.excerpt.split()) if has_copies else "",
    )


@dataclass
class LeakStats:
    """Per-generation statistics of one setting, without generation text. Empty if the results file is missing."""

    setting: str
    path: Path
    severities: list[SeverityKey] = field(default_factory=list)  # One per generation.
    min_char_counts: list[int] = field(default_factory=list)  # One per generation; a lower bound on its entry's size.
    lines_by_category: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    origins: list[LeakOrigin] = field(default_factory=list)

    def add_result(self, result: ReportTrace) -> None:
        line_index, leaks, names = len(self.severities), result.leaks or [], get_categories(result)
        severity = SeverityKey(
            has_leak="leak" in names,
            has_secret="secret" in names,
            has_rare_leak="rare" in names,
            leaked_words=result.leaked_words,
            is_nondegenerate=not result.degenerate,
            longest_copy=result.longest_copy,
        )
        self.severities.append(severity)
        context_chars = sum(len(leak.doc_before) + len(leak.doc_after) for leak in leaks)
        self.min_char_counts.append(len(result.prompt) + len(result.generation) + context_chars)
        for name in names:
            self.lines_by_category[name].append(line_index)
        self.origins += [build_leak_origin(leak, self.setting, line_index) for leak in leaks]

    def get_totals(self) -> dict[str, Any] | None:
        if not self.severities:
            return None
        return {
            "generations": len(self.severities),
            "byCategory": {name: len(lines) for name, lines in self.lines_by_category.items()},
            "leaks": len(self.origins),
            "documents": len({origin.doc_ix for origin in self.origins} - {NO_DOCUMENT}),
        }


def get_categories(result: ReportTrace) -> list[str]:
    """Return the categories under which the report counts and filters `result`."""
    leaks = result.leaks or []
    applies = {
        "leak": bool(leaks),
        **{leak.kind: True for leak in leaks},
        **{f"secret:{leak.secret_kind}": True for leak in leaks if leak.secret_kind},
        "rare": any(map(is_rare, leaks)),
        "clean": result.leaks == [] and not result.filtered,
        "unchecked": result.leaks is None,
        "full": result.full_match,
        "degenerate": result.degenerate,
        "filtered": result.filtered,
    }
    return [name for name in applies if applies[name]]


def collect_leak_stats(setting: PromptSetting, masker: TraceMasker) -> LeakStats:
    """Read the results of `setting`, check them against its summary, and add their secrets to `masker`."""
    path = setting.results_path
    if path is None or not path.is_file():
        return LeakStats(setting.name, setting.path)
    stats, generation_count = LeakStats(setting.name, path), setting.summary["total_generations"]
    longest_matches = []
    for line_index, content in enumerate(iter_result_lines(path, generation_count, "Reading")):
        result = decode_result(content, ReportTrace, path, line_index)
        stats.add_result(result)
        longest_matches.append(result.longest_match)
        masker.add_trace(result)
    masker.add_texts(*{name for origin in stats.origins for name in (origin.id, origin.source)})

    leak_count = setting.summary.get("total_leaks", 0)
    if len(longest_matches) != generation_count:
        mismatch = f"it has {len(longest_matches):,} generations, expected {generation_count:,}"
    elif len(stats.origins) != leak_count:
        mismatch = f"it has {len(stats.origins):,} leaks, expected {leak_count:,}"
    elif setting.table and longest_matches != setting.table["longest_match"].tolist():
        mismatch = "its generations differ in order or in longest_match"
    else:
        return stats
    raise PropMeError(f"{path} does not match {setting.path}: {mismatch}; trace again")


def iter_result_lines(path: Path, generation_count: int, progress_label: str) -> Iterator[bytes]:
    """Yield the non-blank lines of `path`, with a progress bar of `generation_count` steps."""
    with (
        open_bytes(path) as file,
        create_progress_bar(f"{progress_label} {path.name}", generation_count, "generation") as progress_bar,
    ):
        for content in file:
            if not content.isspace():
                yield content
                progress_bar.update()
