"""The files that stage 05 writes for one study: the scores, their tables and a chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from propme.analysis.differences import iter_differences
from propme.analysis.propensity import Scores
from propme.formats.marker import write_marked_json
from propme.formats.run_paths import RunDirectory, get_chart_path, get_score_table_paths
from propme.reporting import scores_file
from propme.reporting.tables import score_tables
from propme.runtime.fs import atomic_outputs, write_text


class ScoreOutputPaths(NamedTuple):
    """The output paths of one study."""

    scores: Path | None
    tables: list[Path]
    chart: Path | None

    @classmethod
    def from_scores_path(cls, scores: Path | None, chart: Path | None, has_default_chart: bool) -> Self:
        """Derive the table paths from `scores`, and the chart's if `chart` is None and `has_default_chart` is set."""
        is_file = scores and (scores.is_file() or not scores.exists())  # A device such as /dev/stdout gets no tables.
        default_chart = get_chart_path(scores or RunDirectory(Path()).scores_path) if has_default_chart else None
        return cls(scores, get_score_table_paths(scores) if scores and is_file else [], chart or default_chart)

    def get_paths(self) -> list[Path]:
        return [path for path in (self.scores, *self.tables, self.chart) if path]


class FormattedScores(NamedTuple):
    """The scores of one study in the two forms that stage 05 prints."""

    content: dict[str, Any]  # The JSON output.
    table: str


def write_score_outputs(runs: Mapping[str, Scores], outputs: ScoreOutputPaths, chart_title: str) -> FormattedScores:
    """Write the scores of `runs` and their differences to `outputs`, and commit all files together."""
    differences = [*iter_differences(runs)]
    if len(runs) > 1:
        content = scores_file.build_comparison_json(runs, differences)
    else:
        content = scores_file.build_run_json(*runs.values())
    tables = score_tables.build_tables(runs, differences)

    with atomic_outputs() as staged:
        if outputs.chart:
            from propme.reporting.plots import canvas, figures  # Matplotlib is slow to import.

            canvas.check_figure_path(outputs.chart)
            canvas.save_figure(figures.build_propensity_figure(runs, chart_title), [staged.stage(outputs.chart)])
        for path in outputs.tables:
            write_text(staged.stage(path), score_tables.FORMATTERS[path.suffix](tables))
        if outputs.scores:
            write_marked_json(staged.stage(outputs.scores), content)
    return FormattedScores(content, score_tables.format_text(tables))
