"""Reading users' text files, however their editor saved them."""

import codecs
import re
from pathlib import Path

from shardtune.errors import UserError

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
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = _decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not text in a known encoding. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        if _NOT_WINDOWS_1252.search(raw):
            raise
        return raw.decode("cp1252")
