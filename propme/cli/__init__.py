"""Argument parsing, logging and exit handling for the stage scripts. The library never imports this package."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from propme.cli import address_space
from propme.errors import PropMeError
from propme.runtime.terminal import to_single_line

_LOG_VARIABLE = "PROPME_LOG"


class Parser(argparse.ArgumentParser):
    """An argument parser that accepts both `--a-flag` and `--a_flag`, shows defaults, and prints one-line errors."""

    # The name in usage lines, such as "propme audit". If it is None, argparse uses the script's file name.
    program_name: ClassVar[str | None] = None

    def __init__(self, description: str | None = None, **options: Any) -> None:
        options.setdefault("prog", self.program_name)
        super().__init__(description=description, formatter_class=_Formatter, allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags_by_spelling = {flag.replace("_", "-"): flag for flag in self._option_string_actions}

        def normalize_flag(argument: str) -> str:
            name, equals, value = argument.partition("=")
            flag = flags_by_spelling.get(name.replace("_", "-"), name)
            return flag + equals + value if name.startswith("--") else argument

        return super().parse_known_args([*map(normalize_flag, sys.argv[1:] if args is None else args)], namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {to_single_line(message)} (see --help)\n")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shows_default = action.default not in (None, argparse.SUPPRESS, [], ()) and action.nargs != 0
        separator = " " if action.nargs else ","
        is_list = isinstance(action.default, list | tuple)
        default = separator.join(map(str, action.default)) if is_list else "%(default)s"
        return f"{action.help} (default: {default})" if shows_default else action.help or ""


def log_info(message: str) -> None:
    """Write `message` to stderr, or to the file in $PROPME_LOG if it is set. Stdout is reserved for results."""
    log_path = os.environ.get(_LOG_VARIABLE)
    with Path(log_path).open("a", encoding="utf-8") if log_path else nullcontext(sys.stderr) as stream:
        print(to_single_line(message), file=stream)


def log_error(message: str) -> None:
    """Write `message` to stderr as a single line with the prefix "error: "."""
    print(to_single_line(f"error: {message}"), file=sys.stderr)


@contextmanager
def redirect_to_log(path: Path) -> Iterator[None]:
    """Redirect stdout and `log_info`, in child processes too, to a new file at `path`.

    Errors and progress bars stay on stderr.
    """
    path.write_bytes(b"")
    os.environ[_LOG_VARIABLE] = str(path.absolute())
    try:
        with path.open("a", encoding="utf-8") as log_file, redirect_stdout(log_file):
            yield
    finally:
        del os.environ[_LOG_VARIABLE]


def log_messages(messages: Iterable[str]) -> None:
    """Call `log_info` for each of `messages`."""
    for message in messages:
        log_info(message)


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Run `main` and exit with its status. Errors that the user can fix become one line and a non-zero status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Batch schedulers send SIGTERM before SIGKILL.
    gc.set_threshold(100_000)  # With gc.freeze() below, this avoids collections over numba's many objects.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with address_space.translate_allocation_errors():
            status = main()
        gc.freeze()
        sys.stdout.flush()
        sys.exit(status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        log_info("Interrupted. Rerun the command to resume.")
        sys.exit(130)
    except PropMeError as error:
        log_error(str(error))
    except OSError as error:
        log_error(f"{error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
    except MemoryError:
        log_error("out of memory; use fewer workers, a smaller batch or a lower --mem")
    sys.exit(1)
