"""One data file, on the disk or on the Hub. Its content decides its format, and its suffix only breaks ties."""

import bz2
import gzip
import hashlib
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from shardtune.data.records import Place, Records
from shardtune.data.sources.arrow_records import MAGIC, arrow_records
from shardtune.data.sources.json_records import json_records
from shardtune.data.sources.table_records import text_or_table_records
from shardtune.errors import UserError
from shardtune.text_files import text_chunks

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_COMPRESSIONS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}
_UNREADABLE = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, and not the data. Run git lfs pull",
}
_JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class DataFile:
    name: str  # a path, or an hf:// address
    remote_digest: str | None = None
    remote_size: int = 0

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            if self.remote_digest:
                from huggingface_hub import HfFileSystem  # reads by ranges, so nothing is stored
            with HfFileSystem().open(self.name, "rb") if self.remote_digest else open(self.name, "rb") as file:
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"Cannot read {self.name}: {getattr(error, 'strerror', None) or error}.") from None

    @property
    def size(self) -> int:
        return self.remote_size if self.remote_digest else os.path.getsize(self.name)

    @property
    def suffix(self) -> str:
        return os.path.splitext(re.sub(r"\.(gz|bz2|xz)$", "", self.name.lower()))[1]

    def digest(self) -> str:
        if self.remote_digest:
            return self.remote_digest
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def records(
        self, fields: Collection[str], on_bytes: Callable[[int], None], encoding: str | None = None
    ) -> Iterator[tuple[Place, Any]]:
        """`fields` are the names that mark a table's header. `on_bytes` is called with the number of bytes read."""
        with self._open() as stored:
            file, start = stored, _peek(stored)
            for magic, unpack in _COMPRESSIONS.items():
                if start.startswith(magic):
                    start = _peek(file := unpack(stored))
            for row, (line, value) in enumerate(self._parse(file, start, fields, encoding), 1):
                if row % 256 == 0:
                    on_bytes(stored.tell())
                yield Place(self.name, line, row), value

    def _parse(self, file: IO[bytes], start: bytes, fields: Collection[str], encoding: str | None) -> Records:
        for magic, what in _UNREADABLE.items():
            if start.startswith(magic):
                raise UserError(f"{self.name} is {what}.")
        if start.startswith(MAGIC):
            return arrow_records(file, self.name, start)
        chunks = text_chunks(file, self.name, encoding)
        opening = ""
        while len(opening) < 4096 and (chunk := next(chunks, "")):
            opening += chunk
        chunks = chain([opening.removeprefix("\ufeff")], chunks)  # a named encoding leaves the byte order mark
        is_text = self.suffix in (".txt", ".text")
        is_table = is_text or self.suffix in (".csv", ".tsv")
        is_json = self.suffix in (".json", ".jsonl", ".ndjson") or opening.lstrip()[:1] in ("[", "{")
        if _JSON_START.match(opening) or (is_json and not is_table):
            return json_records(chunks, self.name)
        return text_or_table_records(chunks, self.name, fields, is_text)


def _peek(file: IO[bytes]) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start
