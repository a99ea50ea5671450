"""The flags that select a model server and configure its client."""

import argparse
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from propme.cli import flags
from propme.errors import PropMeError

if TYPE_CHECKING:
    from propme.generation.job import GenerationJob
    from propme.generation.server.backend import ServerBackend
    from propme.generation.server.tokenizer import ServerTokenizer


def add_server(parser: argparse.ArgumentParser, default_api_base: str | None) -> None:
    """Add --api_base and the flags of the client."""
    add = parser.add_argument
    add("--api_base", type=parse_base_url, default=default_api_base, metavar="URL", help="The API's base URL.")
    add("--api_key", metavar="KEY", help="The API key. It is never saved or logged. (default: $OPENAI_API_KEY)")
    add("--tokenizer", metavar="NAME", help="The tokenizer's Hub id or directory, if --model is a server alias.")
    add("--served_as", metavar="NAME", help="The name that the server reports for --model, if it differs.")
    add(
        "--server",
        default="auto",
        choices=["auto", "vllm", "sglang", "llama.cpp", "ollama", "transformers", "openai"],
        help="The server type, which selects the API variant.",
    )
    add(
        "--request_timeout_s",
        type=flags.make_range_parser(float, 0.01),
        default=600.0,
        metavar="S",
        help="The timeout of each attempt, in seconds.",
    )
    add(
        "--max_retries",
        type=flags.parse_non_negative_int,
        default=5,
        metavar="N",
        help="Maximum retries after a timeout, 429 or 5xx.",
    )
    add("--skip_server_check", action="store_true", help="Do not list the models. auto then means vllm or ollama.")


def parse_base_url(text: str) -> str:
    """Return `text` if it is an HTTP URL with a host."""
    with suppress(ValueError):  # Raised by `url.port` for a non-numeric port.
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and text.isprintable():
            return text
    raise argparse.ArgumentTypeError("must start with http:// or https://, as in http://127.0.0.1:8000/v1")


def read_api_key(args: argparse.Namespace) -> str:
    """Return --api_key, or else $OPENAI_API_KEY."""
    api_key = (args.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise PropMeError("the API key is not printable ASCII; check --api_key or OPENAI_API_KEY")
    return api_key


@contextmanager
def connect_server(
    args: argparse.Namespace,
    api_key: str,
    job: "GenerationJob",
    tokenizer: "ServerTokenizer | None",
    may_use_chat: bool,
) -> Iterator["ServerBackend"]:
    """Yield the backend of the server that the flags of `add_server` describe, and close its connection."""
    from propme.generation.server.backend import ServerBackend
    from propme.generation.server.connection import Connection

    with closing(Connection(args.api_base, api_key, args.request_timeout_s, args.max_retries)) as connection:
        yield ServerBackend(
            connection,
            job,
            tokenizer,
            dialect=None if args.server == "auto" else args.server,
            served_as=args.served_as,
            should_list_models=not args.skip_server_check,
            may_use_chat=may_use_chat,
        )
