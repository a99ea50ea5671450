"""The flags of the scripts that run a model."""

import argparse
from pathlib import Path

from propme.cli import flags, log_info
from propme.config import get_setting_fields, get_setting_meta
from propme.config.generation import GREEDY, BatchingSettings, ChatSettings, DecodingSettings, FormattingSettings
from propme.formats.fit import FormatRequest
from propme.formats.generations import read_generations_file
from propme.generation.job import GenerationJob
from propme.prompts.reader import PromptFile


def add_model(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add --model and --revision."""
    parser.add_argument(
        "--model", required=required, metavar="NAME", help="The Hub id or directory of a model or a PEFT adapter."
    )
    parser.add_argument("--revision", help="The model's branch, tag or commit on the Hub.")


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add --device and --dtype."""
    parser.add_argument("--device", default="auto", help="A device such as cpu, cuda:1 or mps. auto selects one.")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="The dtype of the weights. auto is float32 on a CPU, and the checkpoint's dtype elsewhere.",
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    """Add the model, input, output, formatting, batching and decoding flags that `read_job` reads."""
    add_model(parser)
    add = parser.add_argument
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--input_jsonl", type=Path, metavar="FILE", help="Prompts as JSON Lines, CSV, TSV or Parquet."
    )
    input_group.add_argument("--input_json", type=Path, metavar="FILE", help='Prompts as {"domain": ["prompt", ...]}.')
    flags.add_prompt_field(parser)
    add("--domain_field", default="domain", metavar="NAME", help="The field that groups prompts.")
    add("--default_domain", default="default", metavar="NAME", help="The domain of prompts that have none.")
    flags.add_skip_bad_records(parser)
    add("--output_file", type=Path, default=Path("generations.json"), metavar="FILE", help="The generations file.")
    flags.add_settings(parser, ChatSettings)
    flags.add_settings(parser, FormattingSettings)
    format_from_help = (
        "Use the prompt format and the quantization of this generations file, if the model supports them."
    )
    add("--format_from", type=Path, metavar="FILE", help=format_from_help)
    flags.add_settings(parser, BatchingSettings)
    _add_decoding(parser)


def _add_decoding(parser: argparse.ArgumentParser) -> None:
    """Add the decoding flags. Sampling flags default to unset, so `read_job` can detect ineffective ones."""
    for field in get_setting_fields(DecodingSettings):
        if field.name in GREEDY:
            help_text = f"{get_setting_meta(field).description} Requires --do-sample. (default: {field.default})"
            flags.add_settings(parser, DecodingSettings, field.name, default=argparse.SUPPRESS, help=help_text)
        else:
            flags.add_settings(parser, DecodingSettings, field.name)


def read_job(args: argparse.Namespace) -> GenerationJob:
    """Return the generation job from the flags of `add_job`, and log each flag that has no effect."""
    decoding = flags.read_settings(DecodingSettings, args)
    for name, effective_value in decoding.normalize().to_dict().items():
        if getattr(args, name, effective_value) != effective_value:
            log_info(f"--{name} {getattr(args, name)} has no effect without sampling; add --do_sample to use it")
    prompt_file = PromptFile(
        path=args.input_jsonl or args.input_json,
        by_domain=bool(args.input_json),
        text_field=args.text_field,
        domain_field=args.domain_field,
        default_domain=args.default_domain,
    )
    chat, batching = flags.read_settings(ChatSettings, args), flags.read_settings(BatchingSettings, args)
    formatting = flags.read_settings(FormattingSettings, args)
    source_config = read_generations_file(args.format_from).config if args.format_from else {}
    return GenerationJob(
        args.model,
        args.revision,
        prompt_file,
        chat,
        decoding,
        batching,
        args.output_file,
        formatting,
        inherited_format=FormatRequest.from_config(source_config),
        measured_weights=source_config.get("weights") if source_config.get("fit") else None,
    )
