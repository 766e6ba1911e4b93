"""What the file readers share: a record's position in its file, the limits on a row, and the JSON decoder."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

# Far above real use: a million tokens of text are about 4 million characters.
MOST_CHARACTERS = 32_000_000
MOST_DEPTH = 64
MOST_MESSAGES = 4096
TOO_LARGE = f"the row has more than {MOST_CHARACTERS:,} characters"
TOO_DEEP = f"nested more than {MOST_DEPTH} levels deep"

Records = Iterator[tuple[int, Any]]  # the line on which each starts (0 in a binary file), and its value or a `BadRow`


@dataclass(frozen=True, slots=True)
class Place:
    """Where a row starts in its file. Both numbers count from 1."""

    file: str
    line: int
    row: int

    def __str__(self) -> str:
        if not self.line:
            return f"{self.file}, row {self.row}"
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


class ClassNumber(int):
    """A value of one of `datasets`' ClassLabel columns, with the names of that column's classes."""

    classes: tuple[str, ...]


def _constant(text: str) -> TypedNumber | None:
    return None if text == "NaN" else TypedNumber(text)  # pandas writes NaN for an empty cell


DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_constant=_constant, strict=False)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [item for items in inside for item in items if isinstance(item, dict | list)]):
            return False
    return True


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character (a lone surrogate such as \\ud83d)") from None
    return text
