"""Verify that every completion of a job comes from the requested model."""

from collections.abc import Iterator
from contextlib import contextmanager

from propme.errors import PropMeError
from propme.generation.job import GenerationJob
from propme.generation.server.clients import ServerClient
from propme.generation.server.responses import CompletionResponse
from propme.generation.server.served_model import (
    ModelCard,
    ServedModel,
    find_card,
    format_model_names,
    get_model_names,
    identify_local_weights,
    list_models,
)
from propme.runtime.fingerprints import compute_fingerprint
from propme.runtime.journal import Journal


class ServedModelValidator:
    """Checks of a server's model list and responses against the job's model."""

    def __init__(self, job: GenerationJob, client: ServerClient, cards: list[ModelCard], served_as: str | None) -> None:
        """Raise PropMeError if `cards` lacks the job's model. If `cards` is empty, only responses are checked."""
        self._job = job
        self._client = client
        self._address = client.connection.address
        self._pending_journal: Journal | None = None

        requested_names = [client.get_request_name(job.model, job.revision)]
        if served_as:
            requested_names.append(client.get_request_name(served_as, None))
        self.request_name = next((name for name in requested_names if find_card(name, cards)), requested_names[0])
        self.card = find_card(self.request_name, cards)
        if self.card and self.card.parent:
            self.request_name = self.card.request_name
        if cards and not self.card and not client.loads_any_model:
            raise self._build_mismatch_error(f"serves {format_model_names(cards)}")
        self._accepted_names = set(requested_names) | (get_model_names(self.card, cards) if self.card else set())

        self.served_model = (
            client.describe_model(self.card or ModelCard(self.request_name), cards)
            if cards
            else ServedModel(self.request_name)
        )
        self.served_model.weights = identify_local_weights(self.served_model.source, job.model)
        adapter_weights = [identify_local_weights(path, job.model) for path in self.served_model.adapters]
        if any(adapter_weights):
            self.served_model.weights = compute_fingerprint(self.served_model.weights, adapter_weights)

    def check_response(self, response: CompletionResponse) -> None:
        if response.model and response.model not in self._accepted_names:
            raise self._build_mismatch_error(f"responded as {response.model}")

    def _build_mismatch_error(self, observed_behavior: str) -> PropMeError:
        return PropMeError(
            f"{self._address} {observed_behavior}, not {self.request_name}; serve the requested model, "
            "or, if that is the same model, pass the server's name for it as --served_as"
        )

    def check_model_unchanged(self) -> None:
        """Query /models again, since responses do not reveal a restart with other weights under the same name."""
        if self.card:
            cards = list_models(self._client.connection)
            card = find_card(self.request_name, cards)
            current_model = self._client.describe_model(card, cards) if card else None
            if not current_model or not current_model.has_same_source(self.served_model):
                raise PropMeError(
                    f"{self._address} changed from {self.served_model} to "
                    f"{current_model or format_model_names(cards) or 'no model'}; "
                    "serve the original model, and rerun the command to resume"
                )

    def check_and_record_model(self) -> None:
        """Check that the model is unchanged, and record it in the journal before the first completions are stored."""
        self.check_model_unchanged()
        if self._pending_journal:
            self._pending_journal.append(self.served_model)
            self._pending_journal = None

    @contextmanager
    def require_same_model_on_resume(self) -> Iterator[None]:
        """Raise PropMeError if the job would resume an interrupted run of a different served model.

        The model is recorded in a journal next to the output, from the first stored completion until the job finishes.
        """
        job = self._job
        key = compute_fingerprint("served model", job.model, job.revision, job.decoding.normalize().to_dict())
        with Journal(job.output_path, key) as journal:
            recorded_model = next(journal.iter_entries(ServedModel), None)
            if recorded_model and recorded_model.to_record() != self.served_model.to_record():
                raise PropMeError(
                    f"the unfinished output {job.output_path} is from {recorded_model}, "
                    f"but the server now has {self.served_model}; "
                    f"serve the original model, or delete {journal.directory} to restart"
                )
            self._pending_journal = None if recorded_model else journal
            yield
