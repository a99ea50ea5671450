"""The flags of the experiment runner, which audit.py also accepts."""

import argparse
import sys
import tomllib
from collections.abc import Iterator
from typing import Any

from propme.cli import flags, target_flags
from propme.config import get_flag_name
from propme.errors import PropMeError
from propme.experiments.config import TABLES, get_documented_keys
from propme.experiments.overrides import Override, split_key
from propme.experiments.specs import Experiment

_PAPER_CORPORA = ("dynaword", "commonpile", "dolma3")
_KEY_PREFIX = "key:"  # Prefixes the argparse `dest` of each flag that overrides an experiment key.


def add_runner(parser: argparse.ArgumentParser) -> None:
    """Add the targets, the execution flags, and a flag for each documented key of an experiment file."""
    target_flags.add_targets(parser)
    add = parser.add_argument
    repeatable: dict[str, Any] = {"dest": "overrides", "action": "append", "default": []}
    add("--set", type=_parse_override, metavar="KEY=VALUE", help="Override any key. Repeatable.", **repeatable)
    add("--prompts", type=_parse_prompts_override, metavar="SETTING=FILE", help="A setting's prompts.", **repeatable)
    held_out_dest = f"{_KEY_PREFIX}corpora.*.held_out"
    add("--held-out", dest=held_out_dest, nargs="+", metavar="PATH", help="Held-out data for controls.")
    add("--continue-on-error", action="store_true", help="After a step fails, run all steps independent of it.")
    add("--api-key", metavar="KEY", help="The server's API key. It is never printed. The default is $OPENAI_API_KEY.")
    add("--python", default=sys.executable, metavar="FILE", help="Run the stages with this interpreter.")
    add("--only-index", action="store_true", help="Only build the indexes.")
    add("--next-model", action="store_true", help="Write the prompts, and print the model and revision to serve next.")

    added_flags = set()  # If two tables have a key with the same name, the first table gets the flag.
    for table_keys, table in TABLES.items():
        group = parser.add_argument_group(f"[{'.'.join(table_keys)}]") if table_keys else parser
        for key in get_documented_keys(table):
            if get_flag_name(key) not in added_flags:
                added_flags.add(get_flag_name(key))
                dest = _KEY_PREFIX + ".".join([*table_keys, key.encode_name])
                flags.add_settings(group, table, key.name, dest=dest, default=None)

    add = parser.add_argument_group("the presets' corpora").add_argument
    for corpus in _PAPER_CORPORA:
        dest = f"{_KEY_PREFIX}corpora.{corpus}"
        add(f"--{corpus}-index-dir", dest=f"{dest}.index", nargs="+", metavar="DIR", help="The index.")
        add(f"--{corpus}-unigram-probs-path", dest=f"{dest}.unigram_probs", metavar="FILE", help="Stage 02's output.")


def _parse_override(text: str) -> Override:
    """Parse KEY=VALUE. VALUE is parsed as TOML, or used as a string if it is not valid TOML."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as prompts.count=10, not {text!r}")
    keys = split_key(key)
    try:
        return Override(keys, tomllib.loads(f"value = {value}")["value"])
    except tomllib.TOMLDecodeError:
        return Override(keys, value)


def _parse_prompts_override(text: str) -> Override:
    setting, equals, file = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected SETTING=FILE, such as --prompts generic={text}")
    return Override(("corpora", "*", "prompts", setting), file)


def load_experiments(targets: list[str], args: argparse.Namespace) -> list[Experiment]:
    """Return the experiments of `targets`, with the overrides in `args` applied."""
    loader = target_flags.create_loader(args, [*args.overrides, *_iter_flag_overrides(args)])
    experiments = list(loader.load_all(targets).values())
    if not experiments:
        raise PropMeError("expected a TARGET: a .toml file or a preset; --list shows the presets")
    for override in args.overrides:
        if override not in loader.applied_overrides:
            key = ".".join(override.keys)
            raise PropMeError(f"--set {key}: these targets have no such model or corpus; check its name")
    return experiments


def _iter_flag_overrides(args: argparse.Namespace) -> Iterator[Override]:
    for name, value in vars(args).items():
        if name.startswith(_KEY_PREFIX) and value is not None:
            yield Override(tuple(name.removeprefix(_KEY_PREFIX).split(".")), value)
