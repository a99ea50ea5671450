"""The `propme` entry point, which dispatches a command to its stage script."""

import ast
import os
import runpy
import sys
from pathlib import Path

from propme import __version__
from propme.cli import Parser, log_error, run_main

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_EXCLUDED_STEMS = ("data_loading", "environment", "reproduce_options")  # Scripts import or source these.
_SHORT_NAMES = {
    "index": "build_index",
    "unigrams": "compute_unigrams",
    "trace": "simple_trace",
    "propensity": "compute_propensity_metrics",
    "report": "make_report",
    "run": "run_memorization_experiments",
    "map": "map_work",
}
# The commands that --help lists, by group.
_MAIN_GROUPS = {
    "start here": "quickstart audit map run",
    "single steps": "index extract-prefixes generate generate-vllm trace extraction propensity report",
}
# The script stems that --help-all lists, by group. A script that is in no group is listed last.
_GROUPS = {
    "start here": "quickstart audit map_work run_memorization_experiments build_index simple_trace",
    "prompts and generation": (
        "make_prompts extract_prefixes cut_human_text sample_docs generate generate_vllm run_on_server extraction"
    ),
    "scores, figures and reports": (
        "compute_propensity_metrics make_report make_verdict plot_memorization_results plot_comparison_overviews "
        "plot_sweep"
    ),
    "what a model knows without reciting it": (
        "sample_records score_records infer_membership find_memorized_spans find_values attack_values check_values"
    ),
    "indexes": "build_keys compute_unigrams verify_index validation validation_full",
    "studies with a known answer": "controlled_study chat_study inference_study",
    "the paper": (
        "reproduce_dynaword reproduce_commonpile cut_prefixes dynaword_extract_prefixes commonpile_extract_prefixes "
        "validation_full_dynaword validation_full_commonpile"
    ),
}
_LAST_GROUP = "steps of the quickstart and the studies"


def find_scripts() -> dict[str, Path]:
    """Return the path of every stage script by stem.

    The stage directories are in `propme/stages` in a wheel, and next to `propme` in a checkout.
    """
    directories = [*_PACKAGE_DIRECTORY.glob("stages/*")] or [
        *_PACKAGE_DIRECTORY.parent.glob("0?_*"),
        _PACKAGE_DIRECTORY.parent / "memorization_experiment",
    ]
    paths = sorted(path for directory in directories for path in [*directory.glob("*"), *directory.glob("steps/*")])
    return {path.stem: path for path in paths if path.suffix in (".py", ".sh") and path.stem not in _EXCLUDED_STEMS}


def get_script_path(name: str) -> Path:
    """Return the script of the command `name`, a short name or a stem. Raise KeyError if it is unknown."""
    return find_scripts()[_SHORT_NAMES.get(name, name.replace("-", "_"))]


def _format_main_help() -> str:
    """Return the text of --help."""
    groups = {title: {name: get_script_path(name) for name in names.split()} for title, names in _MAIN_GROUPS.items()}
    return f"{_format_groups(groups)}\n\n`propme --help-all` lists every command."


def _format_full_help() -> str:
    """Return the text of --help-all."""
    unlisted = find_scripts()
    groups = {title: [unlisted.pop(stem) for stem in stems.split()] for title, stems in _GROUPS.items()}
    groups[_LAST_GROUP] = list(unlisted.values())
    return _format_groups({title: {_format_names(path): path for path in paths} for title, paths in groups.items()})


def _format_groups(groups: dict[str, dict[str, Path]]) -> str:
    """Format the usage line and a section for each group. `groups` is `{title: {command label: script}}`."""
    width = max(len(label) for commands in groups.values() for label in commands)
    lines = ["usage: propme COMMAND [--help] ..."]
    for title, commands in groups.items():
        lines += ["", f"{title}:"]
        lines += [f"  {label:<{width}}  {_read_description(script)}" for label, script in commands.items()]
    return "\n".join(lines)


def _format_names(script: Path) -> str:
    """Return the command names of `script`, comma-separated, with the short name first."""
    short_names = [name for name, stem in _SHORT_NAMES.items() if stem == script.stem]
    return ", ".join([*short_names, script.stem.replace("_", "-")])


def _read_description(script: Path) -> str:
    """Return the first line of the docstring or header comment of `script`."""
    source = script.read_text("utf-8")
    if script.suffix == ".py":
        return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return next(line for line in source.splitlines() if not line.startswith("#!")).lstrip("# ")


def main() -> None:
    """Run the command in `sys.argv`, or print the help or the version."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(f"propme {__version__}")
        return
    if name in ("-h", "--help", "--help-all"):
        run_main(lambda: print(_format_full_help() if name == "--help-all" else _format_main_help()))
    try:
        path = get_script_path(name)
    except KeyError:
        log_error(f"there is no command {name!r}; `propme --help-all` lists them")
        sys.exit(2)
    if path.suffix == ".sh":
        os.execvpe("bash", ["bash", str(path), *arguments], {"PYTHON": sys.executable, **os.environ})
    Parser.program_name = f"propme {name}"
    run_script(path, arguments)


def run_script(path: Path, arguments: list[str]) -> None:
    """Run the script at `path` in this process, like `python path arguments`. The script raises SystemExit."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")
