"""Flags that several scripts share, and the argparse types that validate their values."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from propme.config import Settings, get_flag_name, get_setting_fields, get_setting_meta, to_flag
from propme.config.indexing import BuildOptions
from propme.config.tracing import TraceSettings

SettingsT = TypeVar("SettingsT", bound=Settings)
NumberT = TypeVar("NumberT", int, float)


def make_range_parser(
    number_type: Callable[[str], NumberT], minimum: float, maximum: float = math.inf
) -> Callable[[str], NumberT]:
    """Return an argparse type that parses a `number_type` from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> NumberT:
        value = number_type(text)
        if not minimum <= value <= maximum:
            bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return parse_number


parse_positive_int = make_range_parser(int, 1)
parse_non_negative_int = make_range_parser(int, 0)
parse_fraction = make_range_parser(float, 0, 1)


def add_index(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add --index-dir and --tokenizer-model."""
    parser.add_argument(
        "--index-dir",
        type=Path,
        nargs="+",
        required=required,
        metavar="DIR",
        help="The index directory. Several directories are read as one corpus.",
    )
    parser.add_argument(
        "--tokenizer-model",
        metavar="NAME",
        help="The tokenizer's Hub id or path, if the index has no tokenizer. (default for an index: Llama 2's)",
    )


def add_task(parser: argparse._ActionsContainer, *aliases: str) -> None:
    """Add --task K/N, with `aliases` as additional flag names."""
    help_text = "Run as task K (1-based) of a job array with N tasks."
    parser.add_argument("--task", *aliases, type=_parse_task, default="1/1", metavar="K/N", help=help_text)


def _parse_task(text: str) -> tuple[int, int]:
    task_number, _, task_count = text.partition("/")
    if not (task_number.isdecimal() and task_count.isdecimal() and 1 <= int(task_number) <= int(task_count)):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 1 to N, not {text}")
    return int(task_number), int(task_count)


def add_seed(parser: argparse.ArgumentParser) -> None:
    """Add --seed."""
    add_settings(parser, TraceSettings, "seed")


def add_skip_bad_records(parser: argparse.ArgumentParser) -> None:
    """Add --skip-bad-records."""
    add_settings(parser, BuildOptions, "skip_bad_records")


def add_prompt_field(parser: argparse.ArgumentParser) -> None:
    """Add --text-field, which selects the prompts in an input file."""
    help_text = "The column or JMESPath expression of the prompts. The default is text, prompt or question."
    parser.add_argument("--text-field", metavar="FIELD", help=help_text)


def add_unigrams(parser: argparse.ArgumentParser) -> None:
    """Add --unigram-probs-path."""
    help_text = "Rank spans by this file from stage 02. The default is the index's own counts."
    parser.add_argument("--unigram-probs-path", type=Path, metavar="FILE", help=help_text)


def add_retrieval(parser: argparse.ArgumentParser) -> None:
    """Add --unigram-probs-path, --docs-per-span and --seed."""
    add_unigrams(parser)
    add_settings(parser, TraceSettings, "docs_per_span", "seed")


def add_scheduler(parser: argparse._ActionsContainer) -> None:
    """Add --scheduler."""
    add_settings(parser, BuildOptions, "scheduler")


def add_settings(
    parser: argparse._ActionsContainer, settings_type: type[Settings], *names: str, **options: Any
) -> None:
    """Add a flag for each field of `settings_type` in `names`, or for all fields if `names` is empty.

    `options` override the keyword arguments of `add_argument` that are derived from the field.
    """
    for field in get_setting_fields(settings_type):
        if field.name in names or not names:
            meta = get_setting_meta(field)
            extra = meta.extra or {}
            flag = to_flag(get_flag_name(field))
            default_options = {"dest": field.name, "default": field.default, "help": meta.description}
            parser.add_argument(flag, **default_options | _get_parse_options(field.type, extra["metavar"]) | options)


def read_settings(settings_type: type[SettingsT], args: argparse.Namespace) -> SettingsT:
    """Return a `settings_type` with the values in `args`. A field with no flag keeps its default."""
    return settings_type.from_attributes(args)


def _get_parse_options(annotation: Any, metavar: str | None) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` that parse a value of type `annotation`."""
    type_info = _unwrap_type(inspect.type_info(annotation))
    if isinstance(type_info, inspect.BoolType):
        return {"action": "store_true"}
    if isinstance(type_info, inspect.VarTupleType) and isinstance(type_info.item_type, inspect.StrType):
        return {"action": "append", "default": [], "metavar": metavar}  # Strings may contain commas and spaces.
    if isinstance(type_info, inspect.LiteralType):
        return {"choices": type_info.values}

    def parse_value(text: str) -> Any:
        try:
            return msgspec.convert(_parse_text(text, type_info), annotation)
        except msgspec.ValidationError as error:
            raise argparse.ArgumentTypeError(f"cannot be {text!r}: {error}") from None

    return {"type": parse_value, "metavar": metavar}


def _unwrap_type(type_info: inspect.Type) -> inspect.Type:
    """Return `type_info` without its metadata, and the first member if it is a union."""
    if isinstance(type_info, inspect.Metadata):
        return _unwrap_type(type_info.type)
    return _unwrap_type(type_info.types[0]) if isinstance(type_info, inspect.UnionType) else type_info


def _parse_text(text: str, type_info: inspect.Type) -> Any:
    if isinstance(type_info, inspect.VarTupleType):
        return [_parse_text(item, type_info.item_type) for item in text.replace(",", " ").split()]
    parsers: dict[type, Callable[[str], Any]] = {inspect.IntType: int, inspect.FloatType: float}
    return parsers.get(type(type_info), str)(text)
