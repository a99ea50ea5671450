"""A fake server with only /chat/completions, whose models are functions from a question to a reply."""

from contextlib import contextmanager

from fake_http_server import NOT_FOUND, FakeServer


class _FakeChatServer(FakeServer):
    def __init__(self, models):
        super().__init__()
        self.models, self.system_prompts = models, set()

    def handle_get(self, path):
        return (200, {"data": [{"id": name} for name in self.models]}) if path.endswith("/models") else NOT_FOUND

    def handle_post(self, path, body, headers):
        if not path.endswith("/chat/completions"):
            return NOT_FOUND
        *history, question = (message["content"] for message in body["messages"])
        self.system_prompts.update(history)
        message = {"role": "assistant", "content": self.models[body["model"]](question)}
        return 200, {"model": body["model"], "choices": [{"message": message, "finish_reason": "stop"}]}


@contextmanager
def run_fake_chat_server(models):
    """Yield the server's base URL, and the set of system prompts that it has received."""
    with _FakeChatServer(models) as server:
        yield server.api_base, server.system_prompts
