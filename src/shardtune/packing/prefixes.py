"""Finding the rows that start with the same tokens, and laying them out so that each such prefix stands once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
_SHORTEST = 16  # a shorter prefix saves less than its own attention call costs
# What follows a prefix may need a mask, which doubles the work of attention. A row shares only if that repays it.
_LONGEST_ROW = 16  # in lengths of its prefix
_SMALLEST_BUNDLE = 128


@dataclass(frozen=True)
class Prefix:
    length: int
    rows: tuple[int, ...]


@dataclass(slots=True)
class _Run:
    """Sorted rows from `start` on, that have `length` tokens in common."""

    length: int
    start: int
    first_choice: int  # where its parts' prefixes begin among those chosen
    saved: int  # the tokens that they save


def shared_prefixes(rows: Sequence[Ids], longest_row: float = np.inf) -> list[Prefix]:
    """The choice that saves most tokens, with at most one prefix for a row. Each row keeps a token of its own."""
    heads = {index: row[:_SHORTEST].tobytes() for index, row in enumerate(rows) if len(row) <= longest_row}
    counts = Counter(heads.values())
    order = sorted((index for index, head in heads.items() if counts[head] > 1), key=lambda i: rows[i].tobytes())
    common = [_shareable(rows[a], rows[b]) if heads[a] == heads[b] else 0 for a, b in pairwise(order)]
    indices, lengths = np.array(order), np.array([len(rows[index]) for index in order])

    def sharing(length: int, start: int, end: int) -> NDArray[np.bool_]:
        return lengths[start:end] <= _LONGEST_ROW * length

    # Neighbours with a start in common form a run, and runs nest. Each keeps the better of one prefix and its parts'.
    chosen: list[tuple[int, int, int]] = []  # the length of a prefix, and where its run starts and ends
    runs = [_Run(0, 0, 0, 0)]  # those that are open, from the outermost
    for end, length in enumerate([*common, 0], 1):
        start, first_choice, saved = end - 1, len(chosen), 0
        while runs[-1].length > length:
            run = runs.pop()
            start, first_choice, saved = run.start, run.first_choice, run.saved + saved
            if (as_one := run.length * (int(np.count_nonzero(sharing(run.length, start, end))) - 1)) > saved:
                chosen[first_choice:], saved = [(run.length, start, end)], as_one
        if runs[-1].length < length:
            runs.append(_Run(length, start, first_choice, 0))
        runs[-1].saved += saved
    return [
        Prefix(length, tuple(indices[start:end][sharing(length, start, end)].tolist())) for length, start, end in chosen
    ]


def _shareable(first: Ids, second: Ids) -> int:
    length = min(common_start(first, second), len(first) - 1, len(second) - 1)
    return length if length >= _SHORTEST else 0


def common_start(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).tobytes().find(1)
    return length if differs < 0 else differs


def saved_tokens(prefixes: Sequence[Prefix]) -> int:
    return sum(prefix.length * (len(prefix.rows) - 1) for prefix in prefixes)


class Bundle(NamedTuple):
    """The rest of several rows, side by side, and which of the whole segments is their prefix."""

    prefix: int
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class Packed:
    """First the whole segments (prefixes, and rows that share none), then the bundles."""

    ids: Ids
    positions: NDArray[np.int64]
    places: list[NDArray[np.int64]]  # for each row, where each of its tokens stands
    segments: tuple[int, ...]
    bundles: tuple[Bundle, ...]


def pack(rows: Sequence[Ids], prefixes: Sequence[Prefix], multiple: int = 1) -> Packed:
    """A segment that belongs to no row fills the tokens up to a `multiple`."""
    real = len(rows)
    if missing := (saved_tokens(prefixes) - sum(map(len, rows))) % multiple:
        rows = [*rows, np.full(missing, rows[0][0])]
    sharing = {index for prefix in prefixes for index in prefix.rows}
    # Each piece is the rows that it belongs to, and where in them it starts and ends.
    pieces = [(prefix.rows, 0, prefix.length) for prefix in prefixes]
    pieces += [((index,), 0, len(row)) for index, row in enumerate(rows) if index not in sharing]
    segments, bundles = tuple(end for _, _, end in pieces), list[Bundle]()
    for number, prefix in enumerate(prefixes):
        # A bundle's rows are masked from each other, and its prefix is copied. At this size neither costs much.
        most, lengths = max(prefix.length, _SMALLEST_BUNDLE), list[int]()
        for index in prefix.rows:
            if lengths and sum(lengths) + len(rows[index]) - prefix.length > most:
                bundles.append(Bundle(number, tuple(lengths)))
                lengths = []
            lengths.append(len(rows[index]) - prefix.length)
            pieces.append(((index,), prefix.length, len(rows[index])))
        bundles.append(Bundle(number, tuple(lengths)))

    places, at = [np.empty(len(row), np.int64) for row in rows], 0
    for owners, start, end in pieces:
        for index in owners:
            places[index][start:end] = np.arange(at, at + end - start)
        at += end - start
    ids = np.concatenate([rows[owners[0]][start:end] for owners, start, end in pieces])
    positions = np.concatenate([np.arange(start, end) for _, start, end in pieces])
    if missing:
        positions[places[real]] = 0  # the largest position can decide the rotary frequencies
    return Packed(ids, positions, places[:real], segments, tuple(bundles))
