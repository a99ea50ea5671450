"""The flags that select summaries, extraction files and controls, for stage 05, the plot scripts and the report."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from propme.cli import flags
from propme.config.intervals import IntervalSettings
from propme.errors import PropMeError

if TYPE_CHECKING:
    from propme.analysis.study import RunPaths

_OPTIONAL_PARTS = ("human_text", "unseen_prefixes", "extraction")
_SETTINGS_WITH_FLAG = ("prefix", "generic", "specific")


def parse_labelled_path(text: str) -> tuple[str, Path]:
    """Parse LABEL=PATH. Both may contain `=`, so split at the first `=` that gives an existing path, if any."""
    candidates = [
        (text[:index], Path(text[index + 1 :]).expanduser()) for index in range(1, len(text) - 1) if text[index] == "="
    ]
    if not candidates:
        raise argparse.ArgumentTypeError(f"expected LABEL=PATH, not {text!r}")
    return next((candidate for candidate in candidates if candidate[1].exists()), candidates[0])


def _parse_run_directory(text: str) -> tuple[str, Path]:
    return Path(text).resolve().name, Path(text)


def _parse_optionally_labelled_path(text: str) -> tuple[str, Path]:
    """Parse [LABEL=]PATH. The default label is ""."""
    return parse_labelled_path(text) if "=" in text and not Path(text).exists() else ("", Path(text))


def add_summaries(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select runs by directory or by file. `read_runs` reads them."""
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    labelled: dict[str, Any] = repeatable | {"type": parse_labelled_path}
    add = parser.add_argument_group("runs, as directories that contain SETTING/SETTING_summary.json").add_argument
    # Both flags append to one list to preserve the command-line order, since the first run is the baseline.
    help_text = "A run directory. Repeatable."
    add("--run-dir", dest="runs", type=_parse_run_directory, metavar="DIR", help=help_text, **repeatable)
    add("--run", dest="runs", metavar="LABEL=DIR", help="A run directory with a label. Repeatable.", **labelled)
    add("--settings", nargs="+", metavar="NAME", help="Read only these settings. (default: all)")
    help_text = f"Exclude these parts of each run: {', '.join(_OPTIONAL_PARTS)}."
    add("--without", nargs="+", choices=_OPTIONAL_PARTS, default=[], metavar="PART", help=help_text)
    add("--reference", type=Path, metavar="DIR", help="Use this run of a reference model as a control.")
    add("--reference-of", metavar="LABEL=DIR", help="The reference of the run with this label. Repeatable.", **labelled)
    help_text = "The runs' settings differ intentionally. Show incomparable runs side by side, without differences."
    add("--swept", action="store_true", help=help_text)

    add = parser.add_argument_group("or one run, as files from stage 03 and extraction.py").add_argument
    add_file = partial(add, type=Path, metavar="FILE")
    for name in _SETTINGS_WITH_FLAG:
        add_file(f"--{name}-summary", help=f"The summary of the {name} setting.")
    add("--setting-summary", metavar="LABEL=FILE", help="The summary of any other setting. Repeatable.", **labelled)
    add("--non-prefix-setting", metavar="LABEL", help="The label of --non-prefix-summary.")
    add_file("--non-prefix-summary", help="Same as --setting-summary, with the label in --non-prefix-setting.")
    help_text = "A control: the summary of held-out human text, for one setting or for all. Repeatable."
    add("--human-summary", type=_parse_optionally_labelled_path, metavar="[SETTING=]FILE", help=help_text, **repeatable)
    add_file("--extraction", help="The results of extraction.py.")
    add_file("--unseen-extraction", help="A control: the results of extraction.py on held-out documents.")
    add_file("--reference-extraction", help="A control: the results of extraction.py with a reference model.")


class _SplitListAction(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *" ".join(values).replace(",", " ").split()])


def add_metrics(parser: argparse.ArgumentParser, default: str) -> None:
    """Add --metrics. `default` describes the default metrics in the help text."""
    help_text = f"The summary fields to show, separated by spaces or commas. (default: {default})"
    parser.add_argument("--metrics", nargs="+", action=_SplitListAction, default=[], metavar="NAME", help=help_text)


def add_intervals(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `IntervalSettings`."""
    flags.add_settings(parser, IntervalSettings)


def read_intervals(args: argparse.Namespace) -> IntervalSettings:
    """Return the `IntervalSettings` in `args`."""
    return flags.read_settings(IntervalSettings, args)


def read_runs(args: argparse.Namespace) -> "dict[str, RunPaths]":
    """Return the paths of the runs that `args` selects, by label.

    A run that is given as individual files has the label "". The result is empty if no run is selected.
    """
    from propme.analysis.study import add_reference_paths

    files, directories = _get_run_paths(args), _index_by_label(args.runs, "run")
    if not files.inputs:
        return find_runs(directories, args.settings, args) if directories else {}
    if directories:
        raise PropMeError("pass either run directories or the files of one run, not both")
    reference = _get_reference_directories([""], args)[""]
    return {"": add_reference_paths(files, reference) if reference else files}


def find_runs(
    directories: Mapping[str, Path], settings: Sequence[str] | None, args: argparse.Namespace
) -> "dict[str, RunPaths]":
    """Return the paths of the runs in `directories` by label, applying --without and the reference flags."""
    from propme.analysis.study import find_run_paths

    references = _get_reference_directories([*directories], args)
    return {
        label: find_run_paths(path, settings, references[label], args.without) for label, path in directories.items()
    }


def _get_reference_directories(labels: Sequence[str], args: argparse.Namespace) -> dict[str, Path | None]:
    references_by_label = _index_by_label(args.reference_of, "reference of")
    if unknown_labels := [label for label in references_by_label if label not in labels]:
        raise PropMeError(
            f"--reference-of names {unknown_labels[0]!r}, and no run has that label; use the label from --run"
        )
    return {label: references_by_label.get(label, args.reference) for label in labels}


def _get_run_paths(args: argparse.Namespace) -> "RunPaths":
    from propme.analysis.study import RunPaths

    if (args.non_prefix_setting is None) != (args.non_prefix_summary is None):
        raise PropMeError("--non-prefix-setting and --non-prefix-summary require each other; pass both")
    if (args.unseen_extraction or args.reference_extraction) and not args.extraction:
        raise PropMeError("--unseen-extraction and --reference-extraction require --extraction; pass it too")
    labelled_paths = [(name, getattr(args, f"{name}_summary")) for name in _SETTINGS_WITH_FLAG]
    labelled_paths += [*args.setting_summary, (args.non_prefix_setting, args.non_prefix_summary)]
    summaries = _index_by_label((pair for pair in labelled_paths if pair[1]), "setting")
    return RunPaths(
        summaries,
        human_text=_get_human_summaries(args, [*summaries]),
        extraction=args.extraction,
        unseen_extraction=args.unseen_extraction,
        reference_extraction=args.reference_extraction,
    )


def _get_human_summaries(args: argparse.Namespace, settings: Sequence[str]) -> dict[str, Path]:
    """Return the --human-summary paths by setting. An unlabelled path is the default for all `settings`."""
    paths_by_setting = _index_by_label(args.human_summary, "human text of")
    if paths_by_setting and not settings:
        raise PropMeError("--human-summary requires a flag such as --prefix-summary; a run directory uses human_text/")
    default_path = paths_by_setting.pop("", None)
    if unknown_labels := [name for name in paths_by_setting if name not in settings]:
        raise PropMeError(f"--human-summary names the setting {unknown_labels[0]!r}; use one of: {', '.join(settings)}")
    return dict.fromkeys(settings, default_path) | paths_by_setting if default_path else paths_by_setting


def _index_by_label(pairs: Iterable[tuple[str, Path]], description: str) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for label, path in pairs:
        if label in paths:
            raise PropMeError(f"{paths[label]} and {path} are both the {description} {label!r}; use distinct labels")
        paths[label] = path
    return paths
