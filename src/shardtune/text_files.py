"""Decoding users' text files, in the encoding that they name or that chardet detects."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from shardtune.console import warn
from shardtune.errors import UserError

CHUNK_BYTES = 1 << 20
# With more code pages to choose from, chardet takes short French text for Russian.
_DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet misses UTF-16 without a byte order mark if much of it is not Latin. Its first character gives it away.
_UNMARKED_UTF_16 = re.compile(rb"(?P<be>\0[^\0])|(?P<le>[^\0]\0)")
# Almost any bytes are valid cp1252, so a wrong guess would decode to nonsense without an error. Western text has no
# NUL and no long run of non-ASCII bytes. It has a character of UTF-8 only by chance, where a word ends as in `café…”`.
_ENDS_A_WORD = "[€…\u2018\u2019“”\u2013—™\u203a\xa0«»®²³¼½¾·\xb4\xadšžŠŽ]".encode("cp1252")
_MOJIBAKE = re.compile(
    rb"\0|[\x80-\xff]{5}|[\xa1-\xff]{4}|[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe2\xf0][\x80-\xbf]{2}"
    rb"|[\xc6-\xdf](?!%b)[\x80-\xbf]|[\xe0-\xef](?!%b{2})[\x80-\xbf]{2}" % (_ENDS_A_WORD, _ENDS_A_WORD)
)


def read_text(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return "".join(text_chunks(file, str(path)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def text_chunks(file: IO[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """The file's text in non-empty chunks, with `\\n` line ends. A byte that does not decode is an error."""
    line_ends, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
    try:
        for text in codecs.iterdecode(chunks, encoding) if encoding else _detect_and_decode(chunks, file, name):
            if text := line_ends.decode(text):
                line += text.count("\n")
                yield text
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise UserError(
            f"{name}, line {line}: a stray byte, or not text in {encoding or 'a detected encoding'}. Correct the line, "
            "or save the file as UTF-8. For a data file, you can also name its encoding, as in --encoding gb18030."
        ) from None
    yield from line_ends.decode("", final=True)


def _detect_and_decode(chunks: Iterator[bytes], file: IO[bytes], name: str) -> Iterator[str]:
    """The first chunk that is not plain ASCII names the encoding, so the file is read only once."""
    start = file.read(max(CHUNK_BYTES, 2))
    chunks = chain([start], chunks)
    if unmarked := _UNMARKED_UTF_16.match(start):
        yield from codecs.iterdecode(chunks, f"utf-16-{unmarked.lastgroup}")
    for raw in chunks:
        if raw.isascii():
            yield raw.decode()
            continue
        import chardet  # slow to import, and most configuration files are ASCII

        sample = raw + file.read(4096)
        found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_DETECTED, compat_names=False)
        if found["encoding"] == "cp1252":
            sample, chunks = _refuse_mojibake(sample), map(_refuse_mojibake, chunks)
            warn(f"{name} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.")
        yield from codecs.iterdecode(chain([sample], chunks), found["encoding"] or "utf-8")


def _refuse_mojibake(raw: bytes) -> bytes:
    if found := _MOJIBAKE.search(raw):
        codecs.utf_8_decode(raw)  # in damaged UTF-8, this names the stray byte
        raise UnicodeDecodeError("cp1252", raw, *found.span(), "another encoding")
    return raw
