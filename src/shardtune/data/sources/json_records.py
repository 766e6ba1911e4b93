"""Records from a JSON array or from JSON Lines, parsed by `json` a chunk at a time.

Event parsers such as ijson give no line numbers, respell numbers (1e3) and cannot continue after a bad row.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from shardtune.data.records import DECODER, MOST_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Records, is_too_deep
from shardtune.errors import UserError

# Commas, comments, Markdown fences, and the byte order marks of files that were joined with `cat`.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]+|(//|#|```).*")
_LONGEST_TOKEN = 16  # a literal, a number's tail or an escape that the end of a chunk may have cut


def json_records(chunks: Iterator[str], name: str) -> Records:
    text, at, line, in_array = "", 0, 1, False
    for chunk in chain(chunks, [""]):
        if len(text) - at > MOST_CHARACTERS:
            raise UserError(f"{name}, line {line}: {TOO_LARGE}, or has a quote that is never closed.")
        text, at = text[at:] + chunk, 0
        safe_end = len(text) - _LONGEST_TOKEN if chunk else len(text)  # what reaches further waits for the next chunk
        while at < len(text):
            if gap := _BETWEEN_ROWS.match(text, at):
                if (end := gap.end()) > safe_end:
                    break
            elif text[at] == ("]" if in_array else "["):
                in_array, end = not in_array, at + 1
            else:
                value: Any
                try:
                    value, end = DECODER.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    cause = (
                        TOO_DEEP if isinstance(error, RecursionError) else getattr(error, "msg", "too long a number")
                    )
                    position = getattr(error, "pos", at)
                    if (len(text) if cause.startswith("Unterminated") else position) > safe_end:
                        break
                    if in_array:  # there is no telling where the next row starts
                        line += text.count("\n", at, position)
                        raise UserError(f"{name}, line {line}: not valid JSON ({cause}).") from None
                    value, end = BadRow(f"not valid JSON ({cause})"), text.find("\n", at) + 1 or len(text)
                if end > safe_end:
                    break
                too_deep = isinstance(value, dict | list) and is_too_deep(value)
                yield line, BadRow(f"the row is {TOO_DEEP}") if too_deep else value
            line, at = line + text.count("\n", at, end), end
    if in_array:
        raise UserError(f"{name}, line {line}: the file ends inside its array, so it is cut off.")
