"""A fake Hugging Face Hub on a loopback port, with one repository whose main branch a test can change."""

from urllib.parse import urlparse

from fake_http_server import FakeServer

INITIAL_COMMIT, NEW_CARD_COMMIT, NEW_WEIGHTS_COMMIT = "a" * 40, "b" * 40, "c" * 40
FILES = {
    INITIAL_COMMIT: {"README.md": "1", "config.json": "2", "model.safetensors": "3"},
    NEW_CARD_COMMIT: {"README.md": "4", "config.json": "2", "model.safetensors": "3"},
    NEW_WEIGHTS_COMMIT: {"README.md": "4", "config.json": "2", "model.safetensors": "5"},
}


class _FakeHub(FakeServer):
    main = INITIAL_COMMIT

    def handle_get(self, path):
        repository, _, revision = urlparse(path).path.removeprefix("/api/models/").partition("/revision/")
        commit = self.main if revision in ("", "main") else revision
        files = [{"rfilename": name, "blobId": blob} for name, blob in FILES.get(commit, {}).items()]
        return 200 if files else 404, {"id": repository, "sha": commit, "siblings": files}


def run_fake_hub():
    """Return a context manager that yields the server. `address` is its URL, and `main` the commit of that branch."""
    return _FakeHub()
