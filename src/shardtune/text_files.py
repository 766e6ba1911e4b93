"""Reading users' text files, however their editor saved them."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardtune.console import warn
from shardtune.errors import UserError

CHUNK_BYTES = 1 << 20
# UTF-32's marks come first: the little-endian one starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text has few accents and quotes in a row. Longer runs are another code page (GBK, Shift JIS), and their
# UTF-8 forms mean damaged UTF-8: Windows-1252 would turn either into nonsense without complaint.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{5}|[\xa1-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]")


def read_text(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return "".join(text_chunks(file, str(path)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def text_chunks(file: IO[bytes], name: str) -> Iterator[str]:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252, in one pass."""
    line_ends, lines = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        for text in _decoded(file, name):
            if text := line_ends.decode(text):
                lines += text.count("\n")
                yield text
    except UnicodeDecodeError as error:
        line = lines + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{name}, line {line}: not text in a known encoding. Save the file as UTF-8.") from None
    if rest := line_ends.decode("", final=True):
        yield rest


def _decoded(file: IO[bytes], name: str) -> Iterator[str]:
    raw = file.read(max(CHUNK_BYTES, 4))
    encoding = next((encoding for mark, encoding in _MARKS if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    if encoding is None:  # ASCII says nothing, so the first other bytes decide
        while raw and raw.isascii():
            yield raw.decode()
            raw = file.read(CHUNK_BYTES)
        raw += file.read(3)
        try:
            encoding = "cp1252" if codecs.utf_8_decode(raw, "strict", False)[0].isascii() else "utf-8"
        except UnicodeDecodeError:
            encoding = "cp1252"
            if _NOT_WINDOWS_1252.search(raw):
                raise
    if raw and encoding == "cp1252":
        warn(f"{name} is not UTF-8, and is read as Windows-1252. If it is in another code page, save it as UTF-8.")
    decoder, tail = codecs.getincrementaldecoder(encoding)(), b""
    while raw:
        if encoding == "cp1252" and (found := _NOT_WINDOWS_1252.search(tail + raw)):
            raise UnicodeDecodeError(encoding, raw, max(0, found.start() - len(tail)), len(raw), "another encoding")
        yield decoder.decode(raw)
        raw, tail = file.read(CHUNK_BYTES), (tail + raw)[-4:]
    yield decoder.decode(b"", final=True)
