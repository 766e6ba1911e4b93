"""An image as a row names it, and whether the files that a table of tokens was made from have changed since."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from xxhash import xxh3_128

_EMBEDDED, _ON_THE_WEB = re.compile("data:", re.IGNORECASE), re.compile("https?://", re.IGNORECASE)
IMAGE_TAG = "<image>"  # where a file's text has an image
_LONGEST_NAME = 200


class ImageSource(NamedTuple):
    given: str | bytes  # a path, a data URL, a web address, or a file's content
    folders: tuple[str, ...] = ()  # in which a relative path is looked for, in this order

    @property
    def is_embedded(self) -> bool:
        return isinstance(self.given, bytes) or bool(_EMBEDDED.match(self.given))

    @property
    def is_on_the_web(self) -> bool:
        return isinstance(self.given, str) and bool(_ON_THE_WEB.match(self.given))

    @property
    def is_a_file(self) -> bool:
        return not (self.is_embedded or self.is_on_the_web)

    @property
    def name(self) -> str:
        return "embedded" if self.is_embedded else str(self.given)[:_LONGEST_NAME]

    def path(self) -> str:
        """The first of its places that exists, or else the first. A file from Windows has backslashes."""
        given = str(self.given)
        given = unquote(given.removeprefix("file://")) if given.startswith("file://") else os.path.expanduser(given)
        spellings = dict.fromkeys((given, given.replace("\\", "/")))
        places = [os.path.abspath(os.path.join(folder, one)) for folder in self.folders or [""] for one in spellings]
        return next(filter(os.path.exists, places), places[0]) if places[1:] else places[0]

    def stamp(self) -> str:
        """It changes whenever the file does: no program can set the time of the last change of status."""
        with suppress(OSError, ValueError):
            facts = os.stat(path := self.path())
            return xxh3_128(repr((path, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode()).hexdigest()[:16]
        return ""


def stamped(sources: Iterable[ImageSource]) -> list[tuple[str | bytes, str]]:
    return [(source.given, source.stamp()) for source in sources if source.is_a_file]


def changes(rows: Iterable[tuple[str, Sequence[str]]]) -> str | None:
    """From each row's `stamped` files as JSON, and its folders. If any has changed, a digest of how all are now."""
    digest, has_changed = xxh3_128(), False
    for stored, folders in rows:
        for given, before in json.loads(stored):
            digest.update(f"{(now := ImageSource(given, (*folders,)).stamp())} ".encode())
            has_changed |= now != before
    return digest.hexdigest() if has_changed else None
