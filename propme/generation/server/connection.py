"""Send HTTP requests to a server, with retries and a one-line error message for each type of failure."""

import ipaddress
import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import openai

from propme.errors import PropMeError

ResponseT = TypeVar("ResponseT")

_HINTS_BY_STATUS = {401: "check --api_key", 404: "check --model and --api_base", 429: "lower --batch_size"}
# The statuses with which a server or its gateway rejects an unsupported endpoint or request.
_UNSUPPORTED_REQUEST_STATUSES = (400, 401, 403, 404, 405, 422, 501)


class ServerHTTPError(PropMeError):
    """The server responded with an HTTP error status."""

    def __init__(self, message: str, status: int, code: str | None, response_text: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code  # The `error.code` of OpenAI's format, such as "content_filter".
        self.response_text = response_text

    @property
    def is_unsupported_request(self) -> bool:
        """Whether the server does not support the request, as opposed to being overloaded or failing."""
        return self.status in _UNSUPPORTED_REQUEST_STATUSES


class InvalidResponseError(PropMeError):
    """The response body does not match the expected schema."""


class Connection:
    """An HTTP client for the server at `api_base`."""

    def __init__(self, api_base: str, api_key: str | None = None, timeout_s: float = 600, max_retries: int = 5) -> None:
        url = urlsplit(api_base)
        # Used in messages, so it excludes credentials and the query string.
        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        # Native endpoints, such as /tokenize, are siblings of /v1.
        self.root_url = f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
        self._api_key = api_key
        self._client = openai.OpenAI(
            base_url=api_base,
            api_key=api_key or "none",
            timeout=timeout_s,
            max_retries=max_retries,
            http_client=_create_client_without_proxy() if is_loopback(url.hostname or "") else None,
        )

    def close(self) -> None:
        """Close the pooled HTTP connections."""
        self._client.close()

    def send_request(
        self, endpoint: str, response_type: type[ResponseT], body: dict[str, Any] | None = None
    ) -> ResponseT:
        """POST `body` to `endpoint`, or GET it if `body` is None, and decode the response as `response_type`.

        `endpoint` is a URL, or a path relative to --api_base.
        """
        with self._translate_errors():
            if body is None:
                response_bytes = self._client.get(endpoint, cast_to=bytes)
            else:
                response_bytes = self._client.post(endpoint, body=body, cast_to=bytes)
            # A server may split a character. Unlike msgspec's parser, `json.loads` accepts a lone surrogate.
            return msgspec.convert(json.loads(response_bytes.decode("utf-8-sig", "replace")), response_type)

    def send_optional_request(
        self, endpoint: str, response_type: type[ResponseT], body: dict[str, Any] | None = None, at_root: bool = True
    ) -> ResponseT | None:
        """Send a request that an old version or a gateway may not support, and return None if it does not.

        `endpoint` is relative to the server's root, or to --api_base if `at_root` is False.
        """
        try:
            return self.send_request(self.root_url + endpoint if at_root else endpoint, response_type, body)
        except InvalidResponseError:
            return None
        except ServerHTTPError as error:
            if error.is_unsupported_request:
                return None
            raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert an error that persists after the client's retries to a one-line PropMeError."""
        try:
            yield
        except openai.APITimeoutError:
            raise PropMeError(f"{self.address} timed out; raise --request_timeout_s or lower --batch_size") from None
        except openai.APIConnectionError:
            raise PropMeError(f"cannot reach {self.address}; start the server, or correct --api_base") from None
        except openai.APIStatusError as error:
            response_text = error.response.text
            if self._api_key:
                response_text = response_text.replace(self._api_key, "[key]")
            hint = _HINTS_BY_STATUS.get(error.status_code, "see the server's log, and check --server")
            message = f"{self.address} returned HTTP {error.status_code} ({response_text[:300]}); {hint}"
            raise ServerHTTPError(message, error.status_code, error.code, response_text) from None
        except (ValueError, msgspec.ValidationError):
            raise InvalidResponseError(
                f"{self.address} does not respond in OpenAI's format; correct --api_base"
            ) from None


def is_loopback(host: str) -> bool:
    """Return whether `host` is this machine. That includes 0.0.0.0, which servers print as their address."""
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _create_client_without_proxy() -> Any:
    """Return an HTTP client that ignores proxy variables, for a server on this machine.

    A proxy would receive the prompts and the API key, and would connect to its own loopback interface.
    `trust_env=False` also ignores SSL_CERT_FILE, so the SSL context is passed explicitly.
    """
    return openai.DefaultHttpxClient(trust_env=False, verify=ssl.create_default_context())
