"""Records from JSON and JSON Lines files, each with its place. The content decides the form, not the file's name."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from shardtune.errors import UserError
from shardtune.text_files import read_text


@dataclass(frozen=True, slots=True)
class Place:
    """Where a row starts in its file. Both numbers count from 1."""

    file: str
    line: int
    row: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f" (row {self.row})" if self.row != self.line else "")


class BadRow(Exception):
    """One row cannot be used. The message says why; whoever catches it adds the place."""


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


DECODER = json.JSONDecoder(parse_float=TypedNumber, strict=False)
# Files joined with `cat` keep their byte order marks, and lines copied out of an array keep their commas.
_GAP = re.compile(r"[\s,\ufeff]*")


def read_records(path: str) -> Iterator[tuple[Place, Any]]:
    """Each value of the file's array, or each of its lines. A line that is not JSON gives a `BadRow` as its value."""
    text = read_text(path)
    position = counted = row = 0
    line = 1
    in_array = False
    while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue
        line += text.count("\n", counted, position)
        counted, row = position, row + 1
        try:
            value, position = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = f"not valid JSON ({getattr(error, 'msg', 'too deeply nested or too long a number')})"
            if in_array:  # there is no telling where the next row starts
                raise UserError(f"{path}, line {getattr(error, 'lineno', line)}: {reason}.") from None
            value = BadRow(f"{reason}. The data must be JSON or JSON Lines")
            position = text.find("\n", position) + 1 or len(text)
        yield Place(path, line, row), value
    if in_array:
        raise UserError(f"{path} ends inside its array, after line {line}. The file is cut off.")
