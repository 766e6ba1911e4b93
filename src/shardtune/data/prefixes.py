"""Finding the rows that start with the same tokens, and laying them out so that each such prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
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


def shared_prefixes(rows: Sequence[Ids], longest_row: float = np.inf) -> list[Prefix]:
    """The choice that saves most tokens, with at most one prefix for a row. Each row keeps a token of its own."""
    usable = [index for index, row in enumerate(rows) if len(row) <= longest_row]
    order = sorted(usable, key=lambda index: rows[index].tobytes())
    common = [common_start(rows[first][:-1], rows[second][:-1]) for first, second in pairwise(order)]
    # Neighbours are joined, those with most in common first. A run keeps the better of one prefix and its parts' own.
    runs: dict[int, tuple[int, list[Prefix]]] = {start: (start, []) for start in range(len(order))}
    starts = {end: end for end in runs}
    gaps = sorted((gap for gap, length in enumerate(common) if length >= _SHORTEST), key=lambda gap: -common[gap])
    for length, equal in groupby(gaps, common.__getitem__):
        joined = set()
        for gap in equal:
            start, (end, later) = starts.pop(gap), runs.pop(gap + 1)
            runs[start], starts[end] = (end, runs[start][1] + later), start
            joined.add(start)
        for start in joined:
            end, of_parts = runs[start]
            members = tuple(index for index in order[start : end + 1] if len(rows[index]) <= _LONGEST_ROW * length)
            runs[start] = end, max(of_parts, [Prefix(length, members)], key=_saved)
    return [prefix for _, prefixes in runs.values() for prefix in prefixes]


def common_start(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _saved(prefixes: Sequence[Prefix]) -> int:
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
    if missing := (_saved(prefixes) - sum(map(len, rows))) % multiple:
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
