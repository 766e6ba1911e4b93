"""The file lock and the atomic write, without a run."""

import errno
import fcntl
import os
from unittest import mock

import pytest

from shardtune.output.atomic import write_atomically
from shardtune.output.lock import file_lock, is_locked, locked


def test_a_second_holder_is_refused_until_the_first_has_left(tmp_path):
    with file_lock(tmp_path / "lock") as first, file_lock(tmp_path / "lock", timeout=0) as second:
        assert (first, second) == ("taken", "refused")
    with file_lock(tmp_path / "lock", timeout=0) as third:
        assert third == "taken"
    assert not os.listdir(tmp_path)


def test_a_forked_worker_does_not_keep_its_dead_parents_lock(tmp_path):
    (started, starts), (ended, ends) = os.pipe(), os.pipe()
    if not (holder := os.fork()):
        with locked(tmp_path):
            if not os.fork():
                os.close(ends)
                os.write(starts, b"x")
                os.read(ended, 1)
            os._exit(0)
    try:
        os.read(started, 1)
        os.waitpid(holder, 0)
        assert os.listdir(tmp_path) and not is_locked(tmp_path)
    finally:
        for descriptor in (started, starts, ended, ends):
            os.close(descriptor)


def test_a_file_system_without_locks_gets_a_warning(tmp_path, capsys):
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "")), locked(tmp_path):
        assert "has no locks" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "")), pytest.raises(OSError):
        write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
