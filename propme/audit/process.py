"""`propme.run_audit`: an audit from Python.

It runs `propme audit` in another process. The caller may be training a model, and so keeps its random state, threads,
gradient mode and signal handlers, and shares no cache with the audit.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from propme.config import to_flag
from propme.errors import PropMeError
from propme.formats.run_paths import RunDirectory
from propme.formats.verdict import EXIT_STATUS, Verdict, read_verdict

_BOOTSTRAP_CODE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from propme.cli.command import main; main()"
_PACKAGE_PARENT = str(Path(__file__).parents[2])
_REPEATABLE_OPTIONS = ("secret", "allow", "values", "private_field", "skip_attack", "set")
_ERROR_PREFIX = "error: "
_MAX_ERROR_CHARS = 2_000

Paths = str | Path | Iterable[str | Path]


def run_audit(
    model: str | Path, data: Paths, held_out: Paths = (), output_dir: str | Path = "outputs/audit", **options: Any
) -> Verdict:
    """Audit the saved `model`, write the files of `propme audit` to `output_dir`, and return the verdict.

    `options` are that command's other flags: `budget=500`, `no_reference=True`, or for a repeatable flag a list.
    Raise PropMeError if there is no verdict.
    """
    if not isinstance(model, str | os.PathLike):
        raise PropMeError(f"run_audit needs a model's directory or name, not a {type(model).__name__}; save it first")
    if options.keys() & {"dry_run", "help"}:
        raise PropMeError("dry_run and help give no verdict; pass them to `propme audit`")
    # The environment keeps the key out of the process list.
    environment = os.environ | ({"OPENAI_API_KEY": key} if (key := options.pop("api_key", None)) else {})
    arguments = [*_format_options({"model": model, "output_dir": output_dir} | options)]
    for flag, paths in (("--data", _list_paths(data)), ("--held-out", _list_paths(held_out or ()))):
        arguments += [flag, *paths] if paths else []
    command = [sys.executable, "-P", "-c", _BOOTSTRAP_CODE, _PACKAGE_PARENT, "audit", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode in EXIT_STATUS.values():
        return read_verdict(RunDirectory(Path(output_dir)).verdict_path)
    errors = [
        line.removeprefix(_ERROR_PREFIX) for line in process.stderr.splitlines() if line.startswith(_ERROR_PREFIX)
    ]
    output = process.stderr[-_MAX_ERROR_CHARS:].strip()
    raise PropMeError(errors[-1] if errors else f"the audit exited with status {process.returncode}: {output}")


def _list_paths(paths: Paths) -> list[str]:
    return [str(Path(path).absolute()) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _format_options(options: dict[str, Any]) -> Iterator[str]:
    """Yield the command-line arguments for `options`. True is a bare flag, and None or False omits the flag."""
    for name, value in options.items():
        is_list = isinstance(value, list | tuple | set)
        if is_list and name not in _REPEATABLE_OPTIONS:
            raise PropMeError(
                f"{name} takes one value; the options that take a list are {', '.join(_REPEATABLE_OPTIONS)}"
            )
        for item in value if is_list else [value]:
            if item is not None and item is not False:
                yield to_flag(name) if item is True else f"{to_flag(name)}={item}"
