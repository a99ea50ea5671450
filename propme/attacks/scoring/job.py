"""The scoring pass, from a sample file to a scores file.

Records are read, scored and journaled in chunks, so memory does not grow with the sample. The model scores all chunks
before the reference is loaded, so only one of them is in memory.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from propme import __version__
from propme.attacks.scoring.formatting import RecordFormatRequest, select_record_formats
from propme.attacks.scoring.records import ModelScores, RecordScorer
from propme.attacks.scoring.reference import add_text_scores, add_token_scores
from propme.config.generation import Quantization
from propme.config.scoring import ScoringSettings
from propme.formats.marker import write_marked_jsonl
from propme.formats.record_sample import SampledRecord, read_sample_header, read_sampled_records
from propme.formats.record_scores import ScoredRecord, ScoresHeader, Unavailable
from propme.generation.backend import Backend, ScoringUnavailableError
from propme.generation.token_scoring import check_can_score
from propme.hub.model_sources import ModelSource
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.journal import Journal
from propme.runtime.terminal import create_progress_bar

if TYPE_CHECKING:
    from propme.generation.tokenization.model_tokenizer import ModelTokenizer

InputT = TypeVar("InputT")

# A chunk ends at this many records or characters. A larger one pads less, and a smaller one loses less to a kill.
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 256, 1 << 17
_NO_REFERENCE = Unavailable(
    "There is no reference model.", "Pass a model that was not trained on the data as --reference."
)


class ModelOpener(NamedTuple):
    """A model's name, and a function that opens its backend in a quantization."""

    source: ModelSource
    open_backend: Callable[[Quantization | Literal["auto"]], AbstractContextManager[Backend]]


class _ModelPass(NamedTuple):
    """What remains of the model once it is unloaded."""

    journal: Journal  # Each entry is a chunk of `ModelScores`.
    tokenizer: "ModelTokenizer"

    def iter_chunks(self) -> Iterator[list[ModelScores]]:
        return self.journal.iter_entries(list[ModelScores])


@dataclass(frozen=True, kw_only=True)
class ScoringJob:
    """The inputs of score_records.py."""

    sample_path: Path
    output_path: Path
    model: ModelOpener
    reference: ModelOpener | None
    format_request: RecordFormatRequest
    settings: ScoringSettings
    batch_size: int | None
    log: Callable[[str], None]

    def write_scores(self) -> None:
        """Write the scores file. Resume from the journals of an interrupted run if there are any."""
        sample = read_sample_header(self.sample_path)
        config = {
            "sample": sample.config,
            "model": self.model.source._asdict(),
            "reference": self.reference.source._asdict() if self.reference else None,
            "chat_template_arguments": self.format_request.template_arguments,
            **self.settings.to_dict(),
            "propme_version": __version__,
        }
        header = ScoresHeader(config=config, counts=sample.counts)
        with ExitStack() as journals:
            records: Iterable[ScoredRecord] = ()
            if model_pass := self._score_model(header, journals):
                records = self._score_reference(header, journals, model_pass)
            write_marked_jsonl(self.output_path, itertools.chain([header], self._log_gaps(records, header)))
        if header.unavailable:
            self.log(
                " ".join(filter(None, ["Scored no record.", header.unavailable.reason, header.unavailable.action]))
            )

    def _score_model(self, header: ScoresHeader, journals: ExitStack) -> _ModelPass | None:
        """Score the sample under the model, and describe it in `header`. Return None if it cannot score."""
        request = self.format_request
        with self.model.open_backend(request.quantization) as model:
            header.unavailable = _find_unavailable_reason(model)
            if header.unavailable:
                header.config["model"] |= model.metadata
                return None
            formats = select_record_formats(
                model, request, read_sampled_records(self.sample_path), self.batch_size, self.log
            )
            header.config["model"] |= model.metadata
            header.config["prompt_formats"] = formats
            scorer = RecordScorer(model, formats, request.template_arguments, self.settings.max_record_tokens)
            with self.sample_path.open("rb") as file:
                sample_digest = hashlib.file_digest(file, "sha256").hexdigest()
            assert model.tokenizer
            inputs = [sample_digest, header.config, model.identity, model.tokenizer.template_text]
            journal = journals.enter_context(Journal(self.output_path, compute_fingerprint(inputs)))
            chunks = _iter_chunks(read_sampled_records(self.sample_path))
            _fill_journal(journal, chunks, scorer.score_records, "Scoring", header.counts.total_sampled)
            return _ModelPass(journal, model.tokenizer)

    def _score_reference(
        self, header: ScoresHeader, journals: ExitStack, model_pass: _ModelPass
    ) -> Iterator[ScoredRecord]:
        """Return the records of `model_pass` with the scores of the reference, if any, and describe it in `header`."""
        header.reference_unavailable = _NO_REFERENCE
        if self.reference:
            with self.reference.open_backend(header.config["model"].get("quantization", "auto")) as reference:
                header.config["reference"] |= reference.metadata
                header.reference_unavailable = _find_unavailable_reason(reference)
                if not header.reference_unavailable:
                    add_scores: Callable[[list[ModelScores]], list[ScoredRecord]]
                    if _has_same_tokens(reference, model_pass):
                        header.reference_alignment, add_scores = "token", partial(add_token_scores, reference)
                    else:
                        arguments = self.format_request.template_arguments
                        header.reference_alignment, add_scores = "text", partial(add_text_scores, reference, arguments)
                    inputs = [model_pass.journal.directory.name, header.config, reference.identity]
                    journal = journals.enter_context(Journal(self.output_path, compute_fingerprint(inputs)))
                    record_count = header.counts.total_sampled
                    _fill_journal(journal, model_pass.iter_chunks(), add_scores, "Scoring the reference", record_count)
                    return itertools.chain.from_iterable(journal.iter_entries(list[ScoredRecord]))
        return (scores.scored for chunk in model_pass.iter_chunks() for scores in chunk)

    def _log_gaps(self, records: Iterable[ScoredRecord], header: ScoresHeader) -> Iterator[ScoredRecord]:
        """Yield `records`, and then log how many the chat template rejected or `max_record_tokens` truncated."""
        rejected_count = truncated_count = unscored_tokens = 0
        for scored in records:
            is_in_format = scored.prompt_format in header.config["prompt_formats"]
            rejected_count += bool(scored.record.messages) and not is_in_format
            truncated_count += scored.unscored_tokens > 0
            unscored_tokens += scored.unscored_tokens
            yield scored
        if rejected_count:
            self.log(
                f"The chat template rejects {rejected_count:,} conversation(s), so they were scored as documents; "
                "if training changed their turns, pass the data as it was trained on"
            )
        if truncated_count:
            self.log(
                f"{unscored_tokens:,} tokens of {truncated_count:,} record(s) were not scored; "
                f"raise --max-record-tokens from {self.settings.max_record_tokens:,} to score them"
            )


def _find_unavailable_reason(backend: Backend) -> Unavailable | None:
    try:
        check_can_score(backend)
    except ScoringUnavailableError as error:
        return Unavailable(error.reason, error.action)
    return None


def _has_same_tokens(reference: Backend, model_pass: _ModelPass) -> bool:
    """Return whether each token id that the model was given denotes the same token for `reference`."""
    assert reference.tokenizer
    token_ids: set[int] = set()
    for chunk in model_pass.iter_chunks():
        token_ids.update(*(ids for scores in chunk for ids in scores.sequences))
    return reference.tokenizer.get_token_names(token_ids) == model_pass.tokenizer.get_token_names(token_ids)


def _iter_chunks(records: Iterable[SampledRecord]) -> Iterator[list[SampledRecord]]:
    chunk: list[SampledRecord] = []
    character_count = 0
    for record in records:
        chunk.append(record)
        character_count += len(record.text)
        if len(chunk) == _CHUNK_RECORDS or character_count >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, character_count = [], 0
    if chunk:
        yield chunk


def _fill_journal(
    journal: Journal,
    chunks: Iterator[list[InputT]],
    score_chunk: Callable[[list[InputT]], list[Any]],
    description: str,
    record_count: int,
) -> None:
    """Append `score_chunk(chunk)` to `journal` for each of `chunks` that it lacks."""
    resumed_count = sum(len(next(chunks)) for _ in journal.iter_entries())
    with create_progress_bar(description, record_count, "record", resumed_count) as progress_bar:
        for chunk in chunks:
            journal.append(score_chunk(chunk))
            progress_bar.update(len(chunk))
