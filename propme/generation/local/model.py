"""Generate with a transformers model in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from propme.config.generation import DecodingSettings, Quantization
from propme.errors import PropMeError
from propme.generation.backend import Completion, GenerationTask, TokenScores, TokenSequence, count_context_tokens
from propme.generation.load_errors import translate_load_errors
from propme.generation.local.checkpoint import Checkpoint
from propme.generation.local.decoding import DecodingRequest, decode_requests, search_beams
from propme.generation.local.layer_fusion import enable_onednn_training, fuse_layers
from propme.generation.local.longrope import get_switch_length
from propme.generation.local.packed_attention import measure_cache_bytes_per_token
from propme.generation.local.padding import BatchingMode, detect_batching_mode
from propme.generation.local.quantization import describe_quantization_method
from propme.generation.local.scoring import SamplingDistribution, ScoringInput, score_continuations, score_tokens
from propme.generation.local.weight_cache import LoadOptions, WeightCache
from propme.generation.tokenization.model_tokenizer import ModelTokenizer, PromptSplit
from propme.hub.model_sources import ModelSource, find_model_file
from propme.prompts.reader import Prompt

_PROBE_TEXT = "The ferry left before the rain came, and we took the long walk by the river and over the bridge"


def choose_device(name: str = "auto") -> torch.device:
    """Return the torch device `name`. "auto" selects the accelerator if there is one, and otherwise the CPU."""
    if name == "auto":
        return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise PropMeError(f"PyTorch has no device {name!r} on this machine; omit --device") from None


class LocalModel:
    """A generation backend that loads a transformers model or a PEFT adapter."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        quantization: Quantization | Literal["auto"] = "auto",
        for_training: bool = False,
        weight_cache: WeightCache | None = None,
    ) -> None:
        """Open the model or adapter `name`. The `quantization` "auto" is the one that it records, or else "none".

        The weights are loaded on first use, into `weight_cache` if one is given.
        """
        self.device = choose_device(device)
        # Most CPUs emulate half precision, many times slower.
        self._dtype = "float32" if dtype == "auto" and self.device.type == "cpu" else dtype
        self._for_training, self._weight_cache = for_training, weight_cache or WeightCache()
        self._checkpoint = checkpoint = Checkpoint(ModelSource(name, revision))
        with translate_load_errors(name, revision):
            self.tokenizer = ModelTokenizer(name, revision, checkpoint.config.is_encoder_decoder)
            is_hub_model = not (checkpoint.is_adapter or Path(name).is_dir())
            config_path = find_model_file(checkpoint.source, "config.json") if is_hub_model else None
        self.context_length: int | None = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None)
        self.is_chat_model = bool(self.tokenizer.template_text)
        # The Hub cache has one directory per commit. Its name is the loaded commit, even if the branch has moved.
        self._commit = config_path.parent.name if config_path else None
        self.weights_id = self._commit or checkpoint.weights_id
        self.quantization: Quantization = checkpoint.default_quantization if quantization == "auto" else quantization
        self._load_options = self._get_load_options(self.quantization)

    def _get_load_options(self, quantization: Quantization) -> LoadOptions:
        return LoadOptions(self._checkpoint.get_quantization_config(quantization), self.device, self._dtype)

    @property
    def model(self) -> Any:
        """The transformers model. Do not keep it while another LocalModel uses the same WeightCache."""
        return self._weight_cache.get_model(self._checkpoint, self._load_options, self._prepare_model)

    def _prepare_model(self, model: Any) -> list[torch.nn.Module]:
        """Reset the decoding defaults of `model`, and return the layers that were fused.

        transformers would apply the model's own defaults to every option that is not passed.
        """
        model.generation_config = transformers.GenerationConfig(
            bos_token_id=model.generation_config.bos_token_id,
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
            eos_token_id=self.tokenizer.end_ids or None,
            pad_token_id=min(self.tokenizer.end_ids, default=0),
        )
        if self._for_training:
            enable_onednn_training(model)
            return []
        return fuse_layers(model)

    @property
    def metadata(self) -> dict[str, Any]:
        return {
            "backend": "transformers",
            "backend_version": transformers.__version__,
            "weights": self.weights_id,
            "model_commit": self._commit,
            "device": self.device.type,
            "prompts_as_text": False,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "quantization": self.quantization,
            "quantization_method": describe_quantization_method(self._load_options.quantization_config),
        }

    @property
    def identity(self) -> Any:
        method = describe_quantization_method(self._load_options.quantization_config)
        return [self.weights_id, method] if method else self.weights_id

    @cached_property
    def _candidate_quantizations(self) -> list[Quantization]:
        return self._checkpoint.find_candidate_quantizations(self.device, self._dtype, self._weight_cache.clear)

    @property
    def candidate_quantizations(self) -> tuple[Quantization, ...]:
        """The quantizations in which the checkpoint may have been trained. If the current one is one, it is first."""
        return tuple(sorted(self._candidate_quantizations, key=lambda name: name != self.quantization))

    def set_quantization(self, quantization: Quantization) -> None:
        """Load the weights in `quantization`. If that raises PropMeError, the model keeps its previous one."""
        options = self._get_load_options(quantization)
        self._weight_cache.get_model(self._checkpoint, options, self._prepare_model)
        self.quantization, self._load_options = quantization, options

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.tokenizer.save(directory)

    @property
    def _probe_ids(self) -> list[int]:
        max_length = int(min(self.context_length or 64, get_switch_length(self.model.config)))
        return self.tokenizer.encode_prompt(_PROBE_TEXT)[: max_length // 2]

    @cached_property
    def cache_bytes_per_token(self) -> int | None:
        """The size of a token's keys and values in a packed batch, or None if this model needs padded batches."""
        return measure_cache_bytes_per_token(self.model, self._probe_ids)

    @cached_property
    def batching_mode(self) -> BatchingMode:
        """The least restrictive kind of padded batch that leaves this model's logits unchanged."""
        return detect_batching_mode(self.model, self._probe_ids)

    def split_prompt(self, prompt: Prompt) -> PromptSplit:
        return self.tokenizer.split_prompt(prompt)

    def generate_completions(
        self, tasks: Sequence[GenerationTask], decoding: DecodingSettings, batch_size: int | None
    ) -> Iterator[list[Completion]]:
        for task in tasks:
            self._check_vocabulary(task.prompt_ids, task.prompt)
        generate_ids = self._search_beams if decoding.num_beams > 1 else self._decode_tasks
        for outputs in generate_ids(tasks, decoding, batch_size):
            yield [
                Completion(task.task_index, self.tokenizer.decode_completion(ids, task.prompt)) for task, ids in outputs
            ]

    def _decode_tasks(
        self, tasks: Sequence[GenerationTask], decoding: DecodingSettings, batch_size: int | None
    ) -> Iterator[list[tuple[GenerationTask, list[int]]]]:
        end_ids = [self.tokenizer.get_end_ids(task.prompt) for task in tasks]
        requests = [
            DecodingRequest(task.prompt_ids, task.get_token_limit(decoding), task.target_ids, task.seed)
            for task in tasks
        ]
        for outputs in decode_requests(self, requests, decoding, lambda i, ids: ids[-1] in end_ids[i], batch_size):
            yield [(tasks[index], ids) for index, ids in outputs.items()]

    def _search_beams(
        self, tasks: Sequence[GenerationTask], decoding: DecodingSettings, batch_size: int | None
    ) -> Iterator[list[tuple[GenerationTask, list[int]]]]:
        if self.batching_mode == "unbatched":
            raise PropMeError("beam search needs batching, which changes this model's logits; drop --num_beams")
        groups: dict[tuple[int, tuple[int, ...]], list[GenerationTask]] = defaultdict(list)
        for task in tasks:
            groups[task.get_token_limit(decoding), tuple(self.tokenizer.get_end_ids(task.prompt))].append(task)
        for (limit, end_ids), group in groups.items():
            requests = [DecodingRequest(task.prompt_ids, limit) for task in group]
            for outputs in search_beams(self, requests, decoding, list(end_ids), batch_size):
                yield [(group[index], beams[group[index].sample_idx]) for index, beams in outputs.items()]

    def compute_losses(self, splits: Sequence[PromptSplit]) -> list[float] | None:
        """Return the negative log-likelihood of each split's `target_ids` after its `prompt_ids`, summed, in nats."""
        passages = [ScoringInput(split.prompt_ids, split.target_ids) for split in splits if split.target_ids]
        for passage in passages:
            self._check_passage(passage)
        scores = iter(score_continuations(self, passages, SamplingDistribution()))
        return [-next(scores).log_probability if split.target_ids else 0.0 for split in splits]

    def _check_passage(self, passage: ScoringInput) -> None:
        self._check_vocabulary(passage.prompt_ids + passage.target_ids)
        token_count = count_context_tokens(self, len(passage.prompt_ids), len(passage.target_ids))
        if self.context_length and token_count > self.context_length:
            raise PropMeError(
                f"a prompt and its continuation have {token_count:,} tokens, but the context of "
                f"{self.tokenizer.name} has {self.context_length:,}; use shorter prefixes"
            )

    def score_tokens(self, sequences: Sequence[TokenSequence]) -> list[TokenScores]:
        for sequence in sequences:
            self._check_vocabulary(sequence.ids)
        return score_tokens(self, sequences)

    def _check_vocabulary(self, token_ids: list[int], prompt: Prompt | None = None) -> None:
        if max(token_ids) >= len(self.model.get_input_embeddings().weight):
            location = prompt.record.location if prompt else self.tokenizer.name
            raise PropMeError(
                f"{location}: the model has no embedding for its token {max(token_ids)}; "
                "save a model or an adapter together with the embeddings of the tokens that were added to it"
            )
