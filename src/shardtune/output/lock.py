"""File locks: one job to an output folder, and one builder to a token cache file.

The kernel drops an flock with its process, so a killed job blocks nobody. filelock is not used because, where flock is
missing, it falls back to a marker file that a job killed on another machine leaves behind.
"""

import errno
import fcntl
import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from shardtune.console import warn
from shardtune.errors import UserError
from shardtune.output.atomic import SCRATCH, writing

Attempt = Literal["taken", "refused", "unsupported"]
_PATIENCE = 10  # seconds, for an earlier job that is still exiting
_held: set[int] = set()  # file descriptors


def _close_inherited() -> None:
    """A forked worker shares its parent's flock, and would keep it after the parent is killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_inherited)


def try_lock(descriptor: int, shared: bool = False) -> Attempt:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return "refused" if error.errno in (errno.EAGAIN, errno.EACCES) else "unsupported"
    return "taken"


@contextmanager
def file_lock(path: Path, timeout: float = math.inf) -> Iterator[Attempt]:
    """Wait for the lock, and hold it if the result is "taken". Its file names the holder, and is removed on exit.

    Some cluster file systems keep locks local to a node, so correctness must not depend on this.
    """
    deadline = time.monotonic() + timeout
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        attempt = try_lock(descriptor)
        with suppress(OSError):  # the last holder may have removed the file since we opened it
            if attempt != "refused" and os.path.samestat(os.fstat(descriptor), path.stat()):
                break
        os.close(descriptor)
        if time.monotonic() > deadline:
            yield "refused"
            return
        time.sleep(0.2)
    _held.add(descriptor)
    try:
        job = f" (SLURM job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{job}\n".encode())
        yield attempt
    finally:
        if descriptor in _held:  # not in a forked child
            _held.remove(descriptor)
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of an output folder."""
    path = folder / f"{SCRATCH}lock"
    with ExitStack() as stack:
        with writing(folder):
            attempt = stack.enter_context(file_lock(path, _PATIENCE))
            if attempt == "refused":
                holder = path.read_text("utf-8", "replace").strip() if path.exists() else ""
                raise UserError(f"output_dir {folder} is in use by {holder or 'another job'}. Wait for it, or stop it.")
        if attempt == "unsupported":
            warn(f"The file system of {folder} has no locks, so nothing keeps a second job from writing there.")
        yield


def is_locked(folder: Path) -> bool:
    with suppress(OSError), open(folder / f"{SCRATCH}lock", "rb") as file:
        return try_lock(file.fileno(), shared=True) == "refused"
    return False
