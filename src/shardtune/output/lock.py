"""One job to an output folder.

The kernel drops an flock with its process, so a killed job blocks nobody. filelock is not used because, where flock is
missing, it falls back to a marker file that a job killed on another machine leaves behind.
"""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardtune.console import warn
from shardtune.errors import UserError
from shardtune.output.atomic import SCRATCH, writing

_PATIENCE = 10  # seconds, for a predecessor that is on its way out


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path, deadline = folder / f"{SCRATCH}lock", time.monotonic() + _PATIENCE
    with writing(folder):
        while (descriptor := _try_lock(path)) is None:
            if time.monotonic() > deadline:
                holder = path.read_text("utf-8", "replace").strip() if path.exists() else ""
                raise UserError(f"output_dir {folder} is in use by {holder or 'another job'}. Wait for it, or stop it.")
            time.sleep(0.2)
    try:
        job = f" (SLURM job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{job}\n".encode())
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def is_locked(folder: Path) -> bool:
    try:
        with open(folder / f"{SCRATCH}lock", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # or its holder has removed this file meanwhile
            return descriptor
    except (BlockingIOError, PermissionError, FileNotFoundError):
        pass
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        warn(f"The file system of {path.parent} has no locks, so nothing keeps a second job from writing there.")
        return descriptor
    os.close(descriptor)
    return None
