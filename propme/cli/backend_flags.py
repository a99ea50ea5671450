"""The flags of the scripts that run one model on a sample of records, either locally or on a server."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from propme.cli import flags, generation_flags, server_flags
from propme.cli.loading import load_model
from propme.config.generation import BatchingSettings, ChatSettings, DecodingSettings, FormattingSettings, Quantization
from propme.errors import PropMeError
from propme.formats.generations import read_generations_file
from propme.generation.backend import Backend
from propme.generation.job import GenerationJob
from propme.prompts.reader import PromptFile

if TYPE_CHECKING:
    from propme.attacks.scoring.formatting import RecordFormatRequest


def add_backend(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `open_backend` and `read_format_request` read, except --sample and --output."""
    generation_flags.add_model(parser)
    generation_flags.add_device(parser)
    server_flags.add_server(parser, default_api_base=None)
    flags.add_settings(parser, FormattingSettings, "prompt_format", "quantization", "chat_template_arguments")
    format_from_help = "Use the prompt format and the quantization of this generations file, without measuring them."
    parser.add_argument("--format-from", type=Path, metavar="FILE", help=format_from_help)
    batch_size_help = "Send this many requests to a server at once, or generate this many texts together."
    flags.add_settings(parser, BatchingSettings, "batch_size", help=batch_size_help)


def read_format_request(args: argparse.Namespace) -> "RecordFormatRequest":
    """Return the format that the flags and the file of --format-from specify."""
    from propme.attacks.scoring.formatting import RecordFormatRequest

    attack_config = read_generations_file(args.format_from).config if args.format_from else None
    return RecordFormatRequest.from_settings(flags.read_settings(FormattingSettings, args), attack_config)


@contextmanager
def open_backend(args: argparse.Namespace, quantization: Quantization | Literal["auto"] = "auto") -> Iterator[Backend]:
    """Load --model in `quantization` or, with --api_base, connect to its server and check its tokenizer."""
    if not args.api_base:
        yield load_model(args, args.model, args.revision, quantization)
        return
    if args.quantization not in ("auto", "none"):
        raise PropMeError(f"--quantization {args.quantization} needs a local model; drop it, and set it on the server")
    from propme.generation.server.tokenizer import load_tokenizer

    batching, formatting = flags.read_settings(BatchingSettings, args), flags.read_settings(FormattingSettings, args)
    prompt_file, chat, decoding = PromptFile(args.sample), ChatSettings(), DecodingSettings()
    job = GenerationJob(args.model, args.revision, prompt_file, chat, decoding, batching, args.output, formatting)
    tokenizer = load_tokenizer(args.tokenizer or args.model, args.revision, is_required=bool(args.tokenizer))
    api_key = server_flags.read_api_key(args)
    with server_flags.connect_server(args, api_key, job, tokenizer, may_use_chat=True) as server:
        server.check_tokenizer()
        yield server


@contextmanager
def open_reference(args: argparse.Namespace, quantization: Quantization | Literal["auto"]) -> Iterator[Backend]:
    """Open --model as `open_backend` does. It has its own quantization if it cannot be loaded in `quantization`."""
    with ExitStack() as stack:
        try:
            backend = stack.enter_context(open_backend(args, quantization))
        except PropMeError:
            if args.api_base or quantization == "auto":
                raise
            backend = stack.enter_context(open_backend(args))
        yield backend
