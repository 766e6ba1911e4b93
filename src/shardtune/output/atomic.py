"""Writing so that a kill or a full disk leaves either the old files or the new ones."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardtune.errors import UserError

SCRATCH = ".shardtune-"  # begins the name of whatever is not part of a run's output
STAGING = f"{SCRATCH}partial"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failed write as the user's error. Safetensors and tokenizers raise no OSError, but quote one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (isinstance(error, OSError) or "(os error " in str(error)):
            raise
        raise UserError(f"Cannot write to {folder}: {error}.") from None


@contextmanager
def written_aside(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A unique temporary name beside `path`, or in `scratch`. The file is removed on exit unless it was renamed."""
    aside = (scratch or path.parent) / f"{SCRATCH}{os.urandom(8).hex()}.partial"
    try:
        yield aside
    finally:
        with suppress(OSError):
            aside.unlink()


def write_atomically(path: Path, text: str, scratch: Path | None = None) -> None:
    """Readers see the old file or the whole new one, even after a crash. `scratch` must be on the same file system."""
    with written_aside(path, scratch) as aside:
        aside.write_text(text, "utf-8", "backslashreplace")
        flush(aside)
        aside.replace(path)


def write_json(path: Path, content: object, scratch: Path | None = None) -> None:
    write_atomically(path, json.dumps(content, indent=2, default=str) + "\n", scratch)


def remove_abandoned(folder: Path, older_than: float = 24 * 3600) -> None:
    """Delete the temporary files and folders of killed writers. Only age tells them from live ones of another node."""
    for path in folder.glob(f"{SCRATCH}*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > older_than:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def empty_staging(folder: Path) -> Path:
    aside = folder / STAGING
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir()
    return aside


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def flush(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def remove_files(folder: Path, names: list[str]) -> None:
    """Also removes the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            if (folder / parent).is_dir() and not os.listdir(folder / parent):
                (folder / parent).rmdir()
