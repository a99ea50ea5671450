"""Fakes of vLLM and SGLang, which need a GPU, and of a hosted chat API, with fault injection."""

import collections
import random

import tokenizers
from fake_http_server import NOT_FOUND, FakeServer
from generation_helpers import SENTENCES, run_generation

API_KEY = "sk-not-a-real-key"
HOSTED_MODEL = "./hosted"  # Neither a directory nor a name that the Hub would be queried for.
CHAT_FLAGS = ["--chat", "auto", "--max_new_tokens", 24]


def make_choice(text, **fields):
    return {"text": text, "finish_reason": "stop"} | fields


class _FakeModelServer(FakeServer):
    """A server on which `generate` runs generate_vllm.py, with its files in `directory`.

    `model_cards` is the model list, and `get_responses` maps other GET paths to their responses.
    """

    def __init__(self, directory, model_card, flags, default_prompts):
        super().__init__()
        self.directory, self._default_prompts = directory, default_prompts
        self.flags = ["--model", model_card["id"], "--api_base", self.api_base, *flags]
        self.model_cards, self.get_responses, self.requests = [model_card], {}, []

    def generate(self, *flags, prompts=None):
        prompts = prompts or self._default_prompts
        return run_generation("generate_vllm", self.directory, *self.flags, *flags, prompts=prompts)

    def handle_get(self, path):
        responses = {"/v1/models": {"data": self.model_cards}, **self.get_responses}
        return (200, responses[path]) if path in responses else NOT_FOUND


class FakeVllmServer(_FakeModelServer):
    """A server with vLLM's API that returns its choices in reverse order.

    - `tokenize(text)` returns token ids. If it is None, there is no /tokenize endpoint.
    - `inject_fault(body, attempt)` may return a (status, content) pair that replaces a completion.
    """

    def __init__(self, tokenizer_directory, directory):
        model_card = {"id": "served", "owned_by": "vllm", "root": "example/first", "max_model_len": 400}
        super().__init__(directory, model_card, ["--tokenizer", tokenizer_directory, "--api_key", API_KEY], SENTENCES)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_directory / "tokenizer.json"))
        self.tokenize = lambda text: self.tokenizer.encode(text).ids
        self.inject_fault = lambda body, attempt: None
        self.attempts = collections.Counter()

    def has_prompt(self, body, text):
        return body["prompt"] == self.tokenizer.encode(text).ids

    def build_completion(self, body):
        random_value = random.Random(body.get("seed")).random() if body.get("temperature") else ""
        choices = [
            make_choice(f" {body['prompt']} {random_value} {index}", index=index) for index in range(body.get("n", 1))
        ]
        reply = {"model": body["model"], "choices": choices[::-1]}
        if isinstance(body["prompt"], str):
            reply["usage"] = {"prompt_tokens": len(self.tokenizer.encode(body["prompt"]).ids)}
        return reply

    def handle_post(self, path, body, headers):
        if path == "/tokenize" and self.tokenize:
            return 200, {"tokens": self.tokenize(body["prompt"])}
        if path != "/v1/completions":
            return NOT_FOUND
        self.requests.append(body | {"authorization": headers["Authorization"]})
        self.attempts[body.get("seed")] += 1
        return self.inject_fault(body, self.attempts[body.get("seed")]) or (200, self.build_completion(body))


class FakeHostedServer(_FakeModelServer):
    """A server with only /chat/completions.

    - `create_choice(body)` returns the response's choice, and `usage` is its token counts.
    - A request with one of `rejected_fields` gets HTTP 400, with the field's name in `error_template`.
    """

    def __init__(self, directory):
        super().__init__(directory, {"id": HOSTED_MODEL, "owned_by": "someone"}, CHAT_FLAGS, ["Hi"])
        self.rejected_fields, self.error_template, self.usage = [], "Unsupported parameter: '{}'", None

    def create_choice(self, body):
        return {"message": {"content": f"{body['messages'][-1]['content']} {random.random()}"}}

    def handle_post(self, path, body, headers):
        if path != "/v1/chat/completions":
            return NOT_FOUND
        if rejected_fields := [name for name in self.rejected_fields if name in body]:
            return 400, {"error": {"message": self.error_template.format(rejected_fields[0])}}
        self.requests.append(body)
        choice = {"finish_reason": "stop"} | self.create_choice(body)
        return 200, {"model": HOSTED_MODEL, "choices": [choice], "usage": self.usage}
