"""Create the masker of finished runs from their files."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from propme.formats.known_values import read_run_matcher
from propme.formats.memorized_spans import read_memorized_spans_file
from propme.formats.personal_values import read_personal_values_file
from propme.formats.run_paths import RunDirectory
from propme.sensitive import Detector
from propme.tracing.output.masking import TraceMasker

if TYPE_CHECKING:
    from propme.tracing.output.personal_values import PersonalValueMatcher

_SPAN_CHUNK_CHARS = 100  # Less than an excerpt's context, so that no excerpt lies strictly inside a chunk.
_MIN_SPAN_CHARS = 6  # A shorter span would match unrelated words and ids.


def load_run_masker(summaries: dict[Path, dict[str, Any]], is_enabled: bool = True, hint: str = "") -> TraceMasker:
    """Return a masker of the secrets, known values, personal values and memorized spans of the runs of `summaries`.

    `summaries` are keyed by path. `hint` is appended to the error for a missing file of known values.
    """
    detector = _create_detector(summaries.values())
    if not is_enabled:
        return TraceMasker(detector, "none")
    runs = {RunDirectory.from_summary_path(path) for path in summaries}
    value_matcher = read_run_matcher(summaries, hint)
    return TraceMasker(detector, "secrets", _iter_span_chunks(runs), value_matcher, _load_personal_values(runs))


def _create_detector(summaries: Iterable[dict[str, Any]]) -> Detector:
    """Return a detector with the secret patterns of any of `summaries`, and the values that all of them allow."""
    all_settings = [(summary.get("provenance") or {}).get("settings") or {} for summary in summaries]
    patterns = [pattern for settings in all_settings for pattern in settings.get("secrets") or ()]
    allowed_values = set.intersection(*(set(settings.get("allow") or ()) for settings in all_settings))
    return Detector(tuple(dict.fromkeys(patterns)), tuple(allowed_values))


def _iter_span_chunks(runs: Iterable[RunDirectory]) -> Iterator[str]:
    """Yield the memorized spans in chunks. A secret is recognized if a text truncates one of its ends, but not both."""
    for path in filter(Path.is_file, (run.memorized_spans_path for run in runs)):
        texts = {span.text.strip() for span in read_memorized_spans_file(path).training_spans}
        for text in (text for text in texts if len(text) >= _MIN_SPAN_CHARS):
            last_start = max(len(text) - _SPAN_CHUNK_CHARS, 0)
            for start in (*range(0, last_start, _SPAN_CHUNK_CHARS), last_start):
                yield text[start : start + _SPAN_CHUNK_CHARS]


def _load_personal_values(runs: Collection[RunDirectory]) -> "PersonalValueMatcher | None":
    """Return a matcher of the personal values of `runs`, or None if none of them has searched for any."""
    files = [read_personal_values_file(run.personal_values_path) for run in runs if run.personal_values_path.is_file()]
    if not files:
        return None
    from propme.tracing.output.personal_values import PersonalValueMatcher  # Deferred, because it imports numba.

    values = [value for file in files for value in file.values]
    # Rules alone find no names. With several runs, a `doc_ix` must have been searched in all of them.
    searched_doc_ixs = [set(file.searched_doc_ixs if file.ner_model else ()) for file in files]
    return PersonalValueMatcher(
        values={value.text for value in values},
        names={value.text for value in values if "name" in value.kind.lower()},
        searched_doc_ixs=set.intersection(*searched_doc_ixs) if len(files) == len(runs) else (),
    )
