"""Assembly of the report's two pages: the full page with text examples, and the metrics-only page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from propme import __version__
from propme.analysis.differences import iter_differences
from propme.analysis.propensity import Scores
from propme.analysis.run_warnings import get_comparison_warnings
from propme.analysis.style import PROPENSITY_EXPLANATION
from propme.formats.run_paths import RunDirectory, get_figures_page_path
from propme.formats.verdict import Verdict
from propme.metrics.registry import get_metric
from propme.metrics.thresholds import MAX_RARE_COPIES
from propme.reporting.colors import assign_colors
from propme.reporting.html.audit import read_audit, serialize_audit
from propme.reporting.html.audit_records import serialize_records
from propme.reporting.html.examples import ReportExamples
from propme.reporting.html.leak_stats import LeakStats, collect_leak_stats
from propme.reporting.html.overview import serialize_run
from propme.reporting.html.single_file import render_page
from propme.sensitive.masker import describe_masking
from propme.tracing.output.masking import TraceMasker
from propme.tracing.output.run_masker import load_run_masker

# The scripts run in this order.
_SCRIPTS = (
    "dom.js",
    "report_data.js",
    "url_state.js",
    "overview.js",
    "extraction.js",
    "cards.js",
    "generations.js",
    "roc.js",
    "audit_findings.js",
    "audit.js",
    "main.js",
)
_MASKED_NOTICE = "This page contains training text. It masks {} (•••), but detection is incomplete."
_UNMASKED_NOTICE = "This page contains training text, and nothing in it is masked."
_NO_TEXT_NOTICE = "This page contains no training text."
_AUDIT_FIGURES_NOTICE = "This page contains no training text, record id or personal value."
_METRICS_ONLY_NOTICE = "This page contains only metrics, and no text from the corpus, the prompts or the generations."


@dataclass(frozen=True)
class ReportOptions:
    """The display options of a report."""

    title: str = "Memorization report"
    notes: Sequence[str] = ()  # Shown below the summary sentences.
    mask: bool = True
    max_text_bytes: int = 15_000_000  # Limit for generations and excerpts, divided equally among the runs.
    audit: Verdict | None = None


class ReportPages(NamedTuple):
    """The HTML of the full page and of the metrics-only page."""

    full: str
    metrics_only: str
    content: str  # What training text the full page contains, as a phrase for messages.


def build_pages(runs: Mapping[str, Scores], report_path: Path, options: ReportOptions) -> ReportPages:
    """Return both pages for `runs`, keyed by label. An audit's page quotes failing records instead of generations."""
    summaries = {setting.path: setting.summary for scores in runs.values() for setting in scores.run.values()}
    masker = load_run_masker(summaries, options.mask, hint=", or pass --no-mask")
    leak_stats = {
        label: {name: collect_leak_stats(setting, masker) for name, setting in scores.run.items()}
        for label, scores in runs.items()
    }
    metrics_data = _build_metrics_data(runs, leak_stats, options.notes)
    text_data: dict[str, Any]
    if options.audit:
        audit = read_audit(options.audit, dict.fromkeys(map(RunDirectory.from_summary_path, summaries)))
        metrics_data["audit"] = serialize_audit(audit)
        text_data = {"records": serialize_records(audit.records or (), masker, options.max_text_bytes)}
        has_text = any(masker.can_quote_record(record.doc_ix) for record in audit.records or ())
    else:
        # Read the text of all runs before masking any, because a secret may be detectable in only one text.
        max_bytes = options.max_text_bytes // len(runs)
        examples = [ReportExamples(stats, max_bytes, masker) for stats in leak_stats.values()]
        text_data = {"evidence": [run_examples.consume() for run_examples in examples]}
        has_text = True

    masking = _describe_masking(masker) if options.mask else "nothing"
    notice = _MASKED_NOTICE.format(masking) if options.mask else _UNMASKED_NOTICE
    notice = notice if has_text else _NO_TEXT_NOTICE
    notice += f" The page to share is {get_figures_page_path(report_path).name}."
    return ReportPages(
        _render_report(options.title, notice, metrics_data | text_data),
        _render_report(options.title, _AUDIT_FIGURES_NOTICE if options.audit else _METRICS_ONLY_NOTICE, metrics_data),
        f"training text with {masking} masked" if has_text else "no training text",
    )


def _describe_masking(masker: TraceMasker) -> str:
    if masker.has_personal_values:
        return "personal values, memorized spans and secrets"
    return describe_masking(masker.known_value_count)


def _build_metrics_data(
    runs: Mapping[str, Scores], leak_stats: Mapping[str, Mapping[str, LeakStats]], notes: Sequence[str]
) -> dict[str, Any]:
    """Return the data common to both pages. It contains no text from the corpus, prompts or generations."""
    baseline = next(iter(runs))
    palette = assign_colors(name for scores in runs.values() for name in scores.run)
    baseline_differences = [difference for difference in iter_differences(runs) if difference.baseline == baseline]
    serialized_runs = []
    for label, scores in runs.items():
        run_differences = {
            difference.setting: difference for difference in baseline_differences if difference.run == label
        }
        serialized_runs.append({"label": label, **serialize_run(scores, leak_stats[label], palette, run_differences)})
    metrics = map(get_metric, runs[baseline].metrics)
    return {
        "version": __version__,
        "notes": notes,
        "propensityDefinition": PROPENSITY_EXPLANATION,
        "metrics": [
            {"short": metric.short_name, "title": metric.title, "explanation": metric.description} for metric in metrics
        ],
        "incomparable": get_comparison_warnings(runs),
        "rareCopies": MAX_RARE_COPIES,
        "runs": serialized_runs,
    }


def _render_report(title: str, notice: str, data: dict[str, Any]) -> str:
    return render_page("page.html", ["page.css", "audit.css"], _SCRIPTS, data, title=title, notice=notice)
