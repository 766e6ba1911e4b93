"""Records from CSV and TSV as spreadsheets save them, and from plain text. Every cell stays text."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from shardtune.data.records import DECODER, MOST_CHARACTERS, TOO_LARGE, BadRow, Records, is_too_deep
from shardtune.errors import UserError

_DELIMITERS = ",\t;|"
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]|"")*+"')
_QUOTING_LINES = 5000  # so many decide whether a TSV file quotes
_TITLE_LINES = 50  # the header is looked for in so many


def lines_of(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Only `\\n` ends a line, and each keeps it."""
    rest, number = "", 1
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MOST_CHARACTERS:
            raise UserError(f"{name}, line {number}: {TOO_LARGE}.")
    if rest:
        yield rest


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    known: int  # how many of the cells name a field that is read

    @property
    def names(self) -> list[str]:
        return _names(self.cells)

    @property
    def is_unlike_prose(self) -> bool:
        return self.delimiter == "\t" or (self.line == 1 and all(name.isidentifier() for name in self.names))


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip('\ufeff"').strip() for cell in cells]


def _header(lines: Sequence[str], fields: Collection[str]) -> Header | None:
    """The first line and delimiter that name the most fields. One with a single name wins only if it is a first row."""
    found = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line[:65536]], delimiter=delimiter))
                if any(names := _names(cells)):
                    found.append(Header(number, delimiter, cells, len({name.lower() for name in names} & {*fields})))
    best = max(
        found, key=lambda header: (min(header.known, 2), -header.line, header.known, len(header.cells)), default=None
    )
    if best and not best.known:  # the error that follows should show the real names, not a title
        return max(found, key=lambda header: (sum(map(bool, header.names)) > 1, -header.line, len(header.cells)))
    return best


def text_or_table_records(chunks: Iterator[str], name: str, fields: Collection[str], is_text: bool) -> Records:
    """With `is_text`, each line is a document, unless the file turns out to have a header."""
    lines = lines_of(chunks, name)
    opening = list(islice(lines, _TITLE_LINES))
    header = _header(opening, fields)
    if is_text and not (header and header.known > 1 and header.is_unlike_prose):
        numbered = enumerate(chain(opening, lines), 1)
        yield from ((number, {"text": line.removesuffix("\n")}) for number, line in numbered if line.strip())
    elif header:
        yield from _rows(chain(opening[header.line :], lines), header, name, fields)


def _is_unquoted(lines: Sequence[str], header: Header) -> bool:
    """TSV is often written with no quoting at all: every line is a whole row, and some quote breaks CSV's rules."""
    rows = [line.removesuffix("\n").split("\t") for line in lines if line.strip()]
    is_regular = header.delimiter == "\t" and all(len(cells) == len(header.cells) for cells in rows)
    return is_regular and not all(_WELL_QUOTED.fullmatch(cell) for cells in rows for cell in cells)


def _rows(lines: Iterator[str], header: Header, name: str, fields: Collection[str]) -> Records:
    names, taken = header.names, list[str]()
    while not names[-1]:
        names.pop()
    if len({cell.lower() for cell in names if cell}) < sum(map(bool, names)):
        raise UserError(f"{name}, line {header.line}: two columns have the same name.")

    opening = list(islice(lines, _QUOTING_LINES if header.delimiter == "\t" else 0))
    quotes = None if _is_unquoted(opening, header) else '"'

    def remembered() -> Iterator[str]:
        for line in chain(opening, lines):
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    is_padded = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1 : len(names)])  # "a, b, c"
    reader = csv.reader(
        remembered(), delimiter=header.delimiter, quotechar=quotes, strict=True, skipinitialspace=is_padded
    )
    line = header.line + 1
    while True:
        line += len(taken)
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            reason = f"a quote is misplaced or never closed ({error})"
            if len(taken) > 1:  # it may have swallowed other rows
                raise UserError(f"{name}, line {line}: {reason}.") from None
            yield line, BadRow(reason)
            continue
        is_fence = len(names) > 1 and cells == ["```"]  # of text that was copied out of a chat
        if is_fence or not any(cell.strip() for cell in cells) or _names(cells[: len(names)]) == names:
            continue  # joined files repeat the header
        if any(cell.strip() for cell in cells[len(names) :]):
            yield line, BadRow(f"it has more cells than the header's {len(names)}. Quote text that holds a delimiter")
        elif missing := [column for column in names[len(cells) :] if column.lower() in fields]:
            yield line, BadRow(f"it has no cell for {missing[0]!r}. Quote text that holds a line break")
        else:
            yield line, {column: _cell(cell) for column, cell in zip(names, cells, strict=False) if column}


def _cell(text: str) -> Any:
    """A table has no other way to hold a list of messages than as JSON."""
    if text.startswith(('[{"role":', '[{"content":')):
        with suppress(ValueError, RecursionError):
            messages = DECODER.decode(text)
            if not is_too_deep(messages) and all(isinstance(item, dict) and "role" in item for item in messages):
                return messages
    return text
