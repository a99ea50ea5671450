"""Find named entities with transformers' token classification pipeline."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import transformers

from propme.config.personal_values import NO_NER_MODEL
from propme.generation.load_errors import ModelLoadError, translate_load_errors
from propme.generation.local.layer_fusion import fuse_layers
from propme.generation.local.model import choose_device
from propme.runtime.terminal import create_progress_bar
from propme.sensitive import Secret
from propme.sensitive.personal import LOCATION, NAME, ORGANIZATION, OTHER_ENTITY
from propme.text.normalization import WORD_PATTERN

# Any other label is its own kind.
_KINDS_BY_LABEL = {"per": NAME, "person": NAME, "loc": LOCATION, "org": ORGANIZATION, "misc": OTHER_ENTITY}
_OUTSIDE_LABEL = "O"
_MAX_WINDOW_TOKENS = 512
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 8, 64
_GAP_IN_ENTITY = re.compile(r"[ '’-]?|(?<=\b[A-Z])\. ?")  # As in "Mary O'Neil-Smith" and "J. Smith".


class EntityRecognizer:
    """The token classification model `name`. A text longer than its context is read in overlapping windows."""

    def __init__(self, name: str, device: str = "auto") -> None:
        torch_device = choose_device(device)
        self._batch_size = _CPU_BATCH_SIZE if torch_device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
        alternative_hint = f"pass another --ner-model, or --ner-model {NO_NER_MODEL} to search for no names"
        with translate_load_errors(name, None, alternative_hint):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if _OUTSIDE_LABEL not in (config.label2id or {}):  # The pipeline would add a random classification head.
                raise ModelLoadError(f"it has no label {_OUTSIDE_LABEL!r}", "it must be a named-entity model")
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # RoBERTa reserves two positions, and a tokenizer may not record its limit.
            max_positions = getattr(config, "max_position_embeddings", _MAX_WINDOW_TOKENS) - 2
            tokenizer.model_max_length = min(tokenizer.model_max_length, max_positions, _MAX_WINDOW_TOKENS)
            self._pipeline: Any = transformers.pipeline(
                "token-classification",
                model=name,
                tokenizer=tokenizer,
                device=torch_device,
                trust_remote_code=False,
                aggregation_strategy="simple",  # The other strategies need a WordPiece tokenizer.
                stride=tokenizer.model_max_length // 8,
            )
        fuse_layers(self._pipeline.model)

    def find_entities(self, texts: Sequence[str]) -> dict[str, list[Secret]]:
        """Return the entities of each of `texts`."""
        sorted_texts = sorted(dict.fromkeys(texts), key=len, reverse=True)  # Minimizes padding.
        entities = {}
        with create_progress_bar("Finding names", len(sorted_texts), "text") as progress_bar:
            for start in range(0, len(sorted_texts), self._batch_size):
                batch = sorted_texts[start : start + self._batch_size]
                for text, groups in zip(batch, self._pipeline(batch, batch_size=self._batch_size), strict=True):
                    entities[text] = join_word_pieces(text, map(_convert_group, groups))
                progress_bar.update(len(batch))
        return entities


def _convert_group(group: dict[str, Any]) -> Secret:
    label = group["entity_group"].lower()
    return Secret(int(group["start"]), int(group["end"]), _KINDS_BY_LABEL.get(label, label))


def join_word_pieces(text: str, pieces: Iterable[Secret]) -> list[Secret]:
    """Extend the labelled `pieces` of `text` to whole words, and merge the adjacent words of an entity.

    A model often gives a rare surname another label than the first name, so a name absorbs its neighbours.
    """
    kinds_by_offset = {offset: piece.kind for piece in pieces for offset in range(piece.start, piece.end)}
    entities: list[Secret] = []
    for word in WORD_PATTERN.finditer(text) if kinds_by_offset else ():
        kinds = [kinds_by_offset[offset] for offset in range(*word.span()) if offset in kinds_by_offset]
        if not kinds:
            continue
        entity = Secret(*word.span(), NAME if NAME in kinds else kinds[0])
        if entities and _GAP_IN_ENTITY.fullmatch(text, entities[-1].end, entity.start):
            pair_kinds = {entities[-1].kind, entity.kind}
            if len(pair_kinds) == 1 or NAME in pair_kinds:
                entity = Secret(entities.pop().start, entity.end, NAME if NAME in pair_kinds else entity.kind)
        entities.append(entity)
    return entities
