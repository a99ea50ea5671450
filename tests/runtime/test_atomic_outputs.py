"""Files that belong together are all old or all new, and temporary files do not outlive a rerun."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from process_helpers import run_forked

from propme.reporting.plots import canvas
from propme.runtime.fs import atomic_outputs, atomic_path, write_text

NAMES = ["table.csv", "plot.svg", "summary.json"]


def write_set(directory, text):
    with atomic_outputs() as outputs:
        for name in NAMES:
            write_text(outputs.stage(directory / name), text)


def read_directory(directory):
    return {path.name: path.is_file() and path.read_text() for path in directory.iterdir()}


def test_commit_replaces_and_deletes_files(tmp_path):
    write_set(tmp_path, "old")
    with atomic_outputs() as outputs:
        write_text(outputs.stage(tmp_path / "table.csv"), "new")
        outputs.stage_deletion(tmp_path / "plot.svg")
        outputs.stage_deletion(tmp_path / "absent.txt")
        write_text(outputs.stage(Path("/dev/null")), "new")
        assert (tmp_path / "table.csv").read_text() == (tmp_path / "plot.svg").read_text() == "old"
    assert read_directory(tmp_path) == {"table.csv": "new", "summary.json": "old"}


def test_full_disk_keeps_old_set_and_names_output(tmp_path, monkeypatch):
    def fail_copy(source, target):
        raise OSError(errno.ENOSPC, "No space left on device", str(source), None, str(target))

    write_set(tmp_path, "old")
    monkeypatch.setattr(shutil, "copyfile", fail_copy)
    with pytest.raises(OSError, match=r"plot\.svg'$"), atomic_outputs() as outputs:
        write_text(outputs.stage(tmp_path / "table.csv"), "new")
        outputs.stage_deletion(tmp_path / "summary.json")
        shutil.copyfile("source.svg", outputs.stage(tmp_path / "plot.svg"))
    assert read_directory(tmp_path) == dict.fromkeys(NAMES, "old")


def test_failed_rename_restores_old_set(tmp_path):
    write_set(tmp_path, "old")
    (tmp_path / "summary.json").unlink()
    (tmp_path / "summary.json").mkdir()
    with pytest.raises(IsADirectoryError, match=r"summary\.json'$"):
        write_set(tmp_path, "new")
    assert read_directory(tmp_path) == {"table.csv": "old", "plot.svg": "old", "summary.json": False}


@pytest.mark.parametrize("rename_limit", range(2 * len(NAMES)))
def test_sigkill_leaves_no_mixture_and_rerun_deletes_temporary_files(tmp_path, rename_limit):
    write_set(tmp_path, "old")
    rename_indices = itertools.count()

    def replace_or_die(source, target):
        if next(rename_indices) == rename_limit:
            os.kill(os.getpid(), signal.SIGKILL)
        source.rename(target)

    def write_until_killed():
        with atomic_outputs() as outputs:
            for name in NAMES:
                outputs.stage(tmp_path / name).write_text("new")
            Path.replace = replace_or_die

    assert run_forked(write_until_killed, []).returncode == -signal.SIGKILL
    contents = {name: text for name, text in read_directory(tmp_path).items() if name in NAMES}
    assert len(set(contents.values())) <= 1
    assert ("summary.json" in contents) == (len(contents) == len(NAMES))
    write_set(tmp_path, "rerun")
    assert read_directory(tmp_path) == dict.fromkeys(NAMES, "rerun")


def test_temporary_file_of_live_writer_is_not_deleted(tmp_path):
    with atomic_path(tmp_path / "manifest.json") as temp_path:
        temp_path.write_text("slow writer")
        write_text(tmp_path / "manifest.json", "fast writer")
    assert read_directory(tmp_path) == {"manifest.json": "slow writer"}


def test_failed_figure_keeps_all_previous_figures(tmp_path):
    def fail_drawing(axes):
        raise KeyboardInterrupt

    write_text(tmp_path / "first.png", "old")
    drawings = {"first": lambda axes: axes.plot([0, 1]), "second": fail_drawing}
    figures = {name: canvas.FigureSpec([canvas.Panel(name, draw)], {}) for name, draw in drawings.items()}
    with pytest.raises(KeyboardInterrupt):
        canvas.save_figures(figures, tmp_path)
    assert read_directory(tmp_path) == {"first.png": "old"}
