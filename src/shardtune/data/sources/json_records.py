"""Records from a JSON array or from JSON Lines, a chunk at a time."""

import re
from collections.abc import Iterator
from typing import Any

from shardtune.data.records import DECODER, MOST_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Records, is_too_deep
from shardtune.errors import UserError

# Files joined with `cat` keep their byte order marks, and lines copied out of an array keep their commas.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_REMARKS = ("//", "#", "```")  # between rows: comments, and the fence of text that was copied out of a chat
_LONGEST_TOKEN = 16  # a literal, a number's tail or an escape that the end of a chunk may have cut


class _Window:
    """The part of the text from the current row on."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self.text, self.at, self.line = "", 0, 1

    def move(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def grow(self) -> bool:
        """Doubles, so that a long row is parsed only a few times. False at the end of the file."""
        parts, left = [self.text[self.at :]], len(self.text) - self.at
        if left > MOST_CHARACTERS:
            raise UserError(f"{self._name}, line {self.line}: {TOO_LARGE}, or has a quote that is never closed.")
        for chunk in self._chunks:
            parts.append(chunk)
            if (left := left - len(chunk)) < 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def skip_gap(self) -> bool:
        """False at the end of the file."""
        while True:
            self.move(_GAP.match(self.text, self.at).end())  # type: ignore[union-attr]
            if len(self.text) - self.at < 3 and self.grow():
                continue
            if not self.text.startswith(_REMARKS, self.at):
                return self.at < len(self.text)
            self.skip_line()

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0 and self.grow():
            pass
        self.move(len(self.text) if end < 0 else end)

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except ValueError as error:
                near_end = getattr(error, "pos", 0) > len(self.text) - _LONGEST_TOKEN
                text, at = self.text, self.at
                if not (near_end or str(error).startswith("Unterminated")) or not self.grow():
                    self.text, self.at = text, at
                    raise
            else:
                length = end - self.at
                if isinstance(value, dict) or end < len(self.text) - _LONGEST_TOKEN or not self.grow():
                    self.move(self.at + length)
                    return value


def json_records(chunks: Iterator[str], name: str) -> Records:
    window, in_array, line = _Window(chunks, name), False, 1
    while window.skip_gap():
        if window.text[window.at] == ("]" if in_array else "["):
            in_array = not in_array
            window.at += 1
            continue
        line = window.line
        try:
            value = window.value()
            if isinstance(value, dict | list) and is_too_deep(value):
                value = BadRow(f"the row is {TOO_DEEP}")
        except UserError:
            raise
        except (ValueError, RecursionError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else getattr(error, "msg", "too long a number")
            if in_array:  # there is no telling where the next row starts
                window.move(getattr(error, "pos", window.at))
                raise UserError(f"{name}, line {window.line}: not valid JSON ({cause}).") from None
            value = BadRow(f"not valid JSON ({cause})")
            window.skip_line()
        yield line, value
    if in_array:
        raise UserError(f"{name} ends inside its array, after line {line}. The file is cut off.")
