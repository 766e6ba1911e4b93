"""Attention in blocks of queries, each with only the keys in its reach, for where a kernel needs a mask."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtune.model.fast.row_layout import Piece, RowLayout, positions
from shardtune.model.transfers import to_device


class Window(NamedTuple):
    """A token attends to the last `size` tokens, or with `is_chunked` to those in its own chunk of that size."""

    size: int
    is_chunked: bool = False


class Tile(NamedTuple):
    queries: slice
    keys: Tensor | None  # their places. Without any, the queries attend causally to each other, and need no mask.
    is_two_way: bool = False  # the queries are of one row, and attend to each other in both directions

    def keys_of(self, tensor: Tensor) -> Tensor:
        return tensor[self.queries] if self.keys is None else tensor.index_select(0, self.keys)


def tiles(layout: RowLayout, window: Window | None, block: int) -> list[Tile]:
    """In the order of their queries. One with a mask has up to `block` of them, from any number of rows."""
    window = window or Window(layout.longest_row)
    found, at, end = list[Tile](), 0, layout.pieces[-1].end
    for run in (*(run for piece in layout.pieces for run in _unmasked(piece, window)), range(end, end)):
        for start in range(at, run.start, block):
            found.append(_masked(layout, window, start, min(start + block, run.start)))
        found += [Tile(slice(run.start, run.stop), None)] * bool(run)
        at = run.stop
    return found


def two_way_tiles(layout: RowLayout, window: Window | None) -> list[Tile]:
    runs, window = layout.two_way.runs if layout.two_way else (), window or Window(layout.longest_row)
    return [_masked(layout, window, run.start, run.stop)._replace(is_two_way=True) for run in runs]


def _unmasked(piece: Piece, window: Window) -> Iterator[range]:
    """The first window of a row needs no mask, and nor does a chunk from its start on."""
    end = piece.position + piece.length
    for first in range(piece.position + -piece.position % window.size, end if window.is_chunked else 1, window.size):
        yield range(piece.place(first), piece.place(min(first + window.size, end)))


def _first_in_reach(position: Any, window: Window) -> Any:
    return position - position % window.size if window.is_chunked else position - (window.size - 1)


def _masked(layout: RowLayout, window: Window, start: int, end: int) -> Tile:
    first, last = (bisect_right(layout.pieces, place, key=attrgetter("start")) for place in (start, end - 1))
    runs = []
    for piece in layout.pieces[first - 1 : last]:
        position = piece.position + max(start - piece.start, 0)
        runs += piece.places(_first_in_reach(position, window), position)
    keys, at = [], 0
    for run in sorted([*runs, range(start, end)], key=attrgetter("start")):
        keys.append(np.arange(max(at, run.start), at := max(at, run.stop)))
    return Tile(slice(start, end), to_device(np.concatenate(keys), layout.device))


def _tree_ends(layout: RowLayout) -> Tensor:
    """For each token, where its descendants end. They begin right after it."""
    ends = np.empty(layout.pieces[-1].end, np.int64)
    for piece in layout.pieces:
        ends[piece.start : piece.end] = piece.end
        for child in piece.children:
            ends[piece.start : piece.place(child.position)] = child.tree_end
    return to_device(ends, layout.device)


def mask_of(tile: Tile, layout: RowLayout, window: Window | None, dtype: torch.dtype) -> Tensor | None:
    """Additive. It is made for each call, since those of all tiles together would grow with the square of a row."""
    if tile.keys is None:
        return None
    queries = torch.arange(tile.queries.start, tile.queries.stop, device=layout.device)[:, None]
    hidden = (tile.keys > queries).logical_or_(layout.kept(_tree_ends)[tile.keys] <= queries)
    if tile.is_two_way:
        hidden.fill_(False)
    if window:
        in_row = layout.kept(positions)
        hidden |= in_row[tile.keys] < _first_in_reach(in_row[tile.queries, None], window)
    # A GPU's kernel would copy a mask whose rows are not aligned.
    rows, columns = hidden.shape
    aligned = torch.zeros(rows, columns + -columns % 16, dtype=dtype, device=layout.device)
    return aligned[:, :columns].masked_fill_(hidden, -torch.inf)
