"""File locks, and the journal's use of them."""

import threading

import pytest

from propme import PropMeError
from propme.runtime import locks
from propme.runtime.journal import Journal
from propme.runtime.locks import LockHeldError, acquire_lock


def test_lock_is_exclusive_until_released(tmp_path):
    with acquire_lock(tmp_path / "lock"), pytest.raises(LockHeldError), acquire_lock(tmp_path / "lock", 0.01):
        pass
    with acquire_lock(tmp_path / "lock") as is_locked:
        assert is_locked


def test_lock_is_retried_if_its_file_was_deleted(tmp_path, monkeypatch):
    path, lock_file, was_deleted = tmp_path / "lock", locks.lock_file, threading.Event()

    def delete_once_and_lock(file):
        if not was_deleted.is_set():
            path.unlink()
            was_deleted.set()
        return lock_file(file)

    monkeypatch.setattr(locks, "lock_file", delete_once_and_lock)
    with acquire_lock(path), pytest.raises(LockHeldError), acquire_lock(path):
        pass


def test_journal_rejects_second_writer(tmp_path):
    with Journal(tmp_path / "results", "0") as journal:
        journal.append(1)
        with pytest.raises(PropMeError, match="another process is writing"), Journal(tmp_path / "results", "0"):
            pass
        assert list(journal.iter_entries()) == [1]
