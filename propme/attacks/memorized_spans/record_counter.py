"""Count the records of the whole training data that contain a span, if only a sample was scored."""

from pathlib import Path

from propme.attacks.memorized_spans.spans import RecordCounter
from propme.errors import PropMeError
from propme.formats.record_scores import ScoresHeader
from propme.index import Index
from propme.index.distinct_records import DistinctRecords


def open_record_counter(directories: list[Path], tokenizer_name: str | None, header: ScoresHeader) -> RecordCounter:
    """Return the counter for the index in `directories`, which must be the one that `header` was sampled from."""
    index = Index(directories, tokenizer_name)
    if index.fingerprint != header.config.get("sample", {}).get("index"):
        raise PropMeError("the scored records were not sampled from --index-dir; pass the index of sample_records.py")
    records = DistinctRecords(index)
    return lambda text: len(records.find_containing(text))
