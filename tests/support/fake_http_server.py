"""The base class of the fake servers: a JSON API on a free loopback port."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NOT_FOUND = 404, {"error": {"message": "Not found"}}


class JsonHandler(BaseHTTPRequestHandler):
    """A handler that sends the (status, content) pair that its server returns. Bytes are sent unencoded."""

    def do_GET(self):
        self._send_json(*self.server.handle_get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send_json(*self.server.handle_post(self.path, body, self.headers))

    def _send_json(self, status, content):
        payload = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


class FakeServer(ThreadingHTTPServer):
    """A server that runs in a thread for the duration of a `with` block.

    Tests configure it by assigning attributes. Once it runs, assigning an unknown attribute raises AttributeError,
    because a misspelled name would otherwise leave the default behaviour under test.
    """

    request_queue_size = 128
    _is_running = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), JsonHandler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.api_base = f"{self.address}/v1"

    def __setattr__(self, name, value):
        if self._is_running and not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        super().__setattr__(name, value)

    def __enter__(self):
        self._is_running = True
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_get(self, path):
        return NOT_FOUND

    def handle_post(self, path, body, headers):
        return NOT_FOUND

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client that timed out has disconnected.
            super().handle_error(request, client_address)
