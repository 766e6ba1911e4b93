"""Writing in a cache that other jobs write in too, with no lock."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL = re.compile(r"(hub-)?[0-9a-f]{32}\..*partial")
# Nothing else tells a dead writer on another machine from a live one, which adds to its file every few seconds.
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """A name that no other writer has. The file is removed at the end, unless it has been renamed."""
    aside = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        yield aside
    finally:
        aside.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """What killed writers have left."""
    for path in folder.glob("*.partial"):
        with suppress(OSError):
            if _PARTIAL.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
