"""Reading users' text files, however their editor saved them."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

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
# Western text has its accented letters one or two at a time. Longer runs are another code page (GBK, Shift JIS),
# and a valid UTF-8 sequence means damaged UTF-8: Windows-1252 would turn either into nonsense without complaint.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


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
        for text in _decoded(file):
            if text := line_ends.decode(text):
                lines += text.count("\n")
                yield text
    except UnicodeDecodeError as error:
        line = lines + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{name}, line {line}: not text in a known encoding. Save the file as UTF-8.") from None
    if rest := line_ends.decode("", final=True):
        yield rest


def _decoded(file: IO[bytes]) -> Iterator[str]:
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
    decoder, tail = codecs.getincrementaldecoder(encoding)(), b""
    while raw:
        if encoding == "cp1252" and (found := _NOT_WINDOWS_1252.search(tail + raw)):
            raise UnicodeDecodeError(encoding, raw, max(0, found.start() - len(tail)), len(raw), "another encoding")
        yield decoder.decode(raw)
        raw, tail = file.read(CHUNK_BYTES), (tail + raw)[-3:]
    yield decoder.decode(b"", final=True)
