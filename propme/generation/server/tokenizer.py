"""The client-side tokenizer of a served model, and checks that it matches the server's."""

import re
from collections.abc import Callable

from propme.errors import PropMeError
from propme.generation.load_errors import translate_load_errors
from propme.generation.tokenization.model_tokenizer import ModelTokenizer

# Common and rare words, code and digits cover a wide range of ids. Related tokenizers differ on repeated spaces.
TOKENIZER_PROBE_TEXT = (
    "The committee photographed 1987 luminous jellyfish near Reykjavik, notwithstanding the thunderstorm.\n\n"
    "def getElementById(self, kwargs):\n        return JSONObject.toString(0x7f3a)\n"
    "Die Wissenschaft erforscht, le gouvernement annonce, og regeringen svarer."
)
_COUNT_PROBE_TEXTS = (
    "The committee photographed luminous jellyfish near Reykjavik",
    "Die Wissenschaft erforscht und le gouvernement annonce",
    "regeringen svarer getElementById JSONObject kwargs",
)


class ServerTokenizer(ModelTokenizer):
    """A model tokenizer that can be verified against a server's token ids or counts."""

    def check_token_ids(self, server_ids: list[int]) -> None:
        """Raise PropMeError unless `server_ids`, the server's encoding of TOKENIZER_PROBE_TEXT, decode to that text.

        The ids need not equal the client's. A server may segment text differently or drop whitespace, which is harmless
        while the client encodes and decodes. Each id must only denote the same token on both sides.
        """
        self.check_ids_in_vocabulary(server_ids)
        expected_text = self._decode_alphanumerics(self.encode_prompt(TOKENIZER_PROBE_TEXT))
        if expected_text not in self._decode_alphanumerics(server_ids):
            raise self.build_mismatch_error("its token ids decode to different text")

    def check_token_counts(self, count_on_server: Callable[[str], int]) -> None:
        """Raise PropMeError unless `count_on_server` matches the client's counts. Used if the server returns no ids."""
        for text in _COUNT_PROBE_TEXTS:
            server_count, client_count = count_on_server(text), len(self.encode_prompt(text))
            if server_count != client_count:
                raise self.build_mismatch_error(f"it counted {server_count} prompt tokens, expected {client_count}")

    def check_ids_in_vocabulary(self, server_ids: list[int]) -> None:
        for token_id in server_ids:
            if token_id < 0 or self._document_tokenizer.id_to_token(token_id) is None:
                raise self.build_mismatch_error(f"it has a token with the id {token_id}")

    def get_token_texts(self, token_ids: list[int]) -> list[str]:
        """Return the text of each token that has any, including special tokens."""
        texts = (self._document_tokenizer.decode([token_id], skip_special_tokens=False) for token_id in token_ids)
        return [text for text in texts if text]

    def build_mismatch_error(self, reason: str) -> PropMeError:
        return PropMeError(
            f"the server's tokenizer is not {self.name}: {reason}; "
            "name the served model's tokenizer with --tokenizer, or use generate.py"
        )

    def _decode_alphanumerics(self, ids: list[int]) -> str:
        return re.sub("[^A-Za-z0-9]", "", self._document_tokenizer.decode(ids))


def load_tokenizer(name: str, revision: str | None, is_required: bool) -> ServerTokenizer | None:
    """Load the tokenizer `name`. On failure, return None unless it `is_required`, since hosted models have none."""
    alternative_hint = "pass the Hub id or directory of the model's tokenizer as --tokenizer, or pass --chat on"
    try:
        with translate_load_errors(name, revision, alternative_hint):
            return ServerTokenizer(name, revision)
    except PropMeError:
        if is_required:
            raise
        return None
