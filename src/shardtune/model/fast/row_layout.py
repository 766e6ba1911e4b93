"""The boundaries of a packed micro-batch's rows, and their attention masks. All layers share one layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass
class Spans:
    """Runs of queries, each of which attends to one run of keys."""

    queries: Sequence[int]
    keys: Sequence[int]
    is_causal: bool
    device: torch.device

    @cached_property
    def edges(self) -> tuple[Tensor, ...]:
        starts = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
        return torch.tensor(starts, dtype=torch.int32, device=self.device).unbind()


class Piece(NamedTuple):
    """Tokens that follow each other both in the micro-batch and in their rows."""

    start: int
    length: int
    parent: "Piece | None"  # the shared prefix that they continue

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def position(self) -> int:
        """Of the first token, in its row."""
        return self.parent.position + self.parent.length if self.parent else 0

    def places(self, first: int, last: int) -> list[slice]:
        """Where the row's tokens stand, from position `first` up to `last`, which is not beyond this piece."""
        own = self.position
        before = self.parent.places(first, min(last, own)) if self.parent and first < own else []
        return [*before, *[slice(self.start + max(first - own, 0), self.start + last - own)] * (last > own)]


class Window(NamedTuple):
    """A token attends to the last `size` tokens, or with `is_chunked` to those in its own chunk of that size."""

    size: int
    is_chunked: bool = False


class Tile(NamedTuple):
    """Some queries, and the keys that they attend to. The last keys are the queries' own."""

    queries: slice
    keys: list[slice]
    mask: Tensor | None  # additive. Without one, attention is causal.


class RowLayout:
    """The tokens are `segments` (the lengths of the shared prefixes, then of whole rows), followed by `bundles`.

    A bundle is a prefix's index and the lengths of rows that continue it, and bundles are ordered by that index.
    `read` are the positions that the head needs.
    """

    def __init__(self, segments: tuple[int, ...], bundles: Sequence[tuple[int, tuple[int, ...]]], read: Tensor) -> None:
        self.segments, self.bundles, self.read = segments, bundles, read
        self.pieces: list[Piece] = []
        rests = ((length, prefix) for prefix, lengths in bundles for length in lengths)
        for length, prefix in (*((length, None) for length in segments), *rests):
            start = self.pieces[-1].end if self.pieces else 0
            self.pieces.append(Piece(start, length, None if prefix is None else self.pieces[prefix]))
        self.longest_row = max(piece.position + piece.length for piece in self.pieces)
        lengths = [piece.length for piece in self.pieces]
        self.within = Spans(lengths, lengths, True, read.device)
        following = [0] * len({prefix for prefix, _ in bundles})
        for prefix, rest in bundles:
            following[prefix] += sum(rest)
        self.to_prefixes = Spans(following, segments[: len(following)], False, read.device) if bundles else None
        self._kept: dict[Any, Any] = {}

    def kept(self, make: Callable[..., T], *settings: Any) -> T:
        """`make(layout, *settings)`, computed for the first layer that asks."""
        if (key := (make, settings)) not in self._kept:
            self._kept[key] = make(self, *settings)
        found: T = self._kept[key]
        return found


class CurrentRows:
    """Its `layout` is that of the forward pass that is running, or that gradient checkpointing is repeating."""

    layout: RowLayout


def positions(layout: RowLayout) -> Tensor:
    """Of each token in its row."""
    own = [torch.arange(piece.position, piece.position + piece.length) for piece in layout.pieces]
    return torch.cat(own).to(layout.read.device)


def whole_tiles(layout: RowLayout, dtype: torch.dtype) -> list[Tile]:
    """For attention without a window: one for each segment and each bundle."""
    tiles = [Tile(own := slice(piece.start, piece.end), [own], None) for piece in layout.pieces[: len(layout.segments)]]
    for prefix, lengths in layout.bundles:
        own = slice(tiles[-1].queries.stop, tiles[-1].queries.stop + sum(lengths))
        mask = layout.kept(_bundle_mask, layout.segments[prefix], lengths, dtype)
        tiles.append(Tile(own, [tiles[prefix].queries, own], mask))
    return tiles


def _bundle_mask(layout: RowLayout, prefix: int, lengths: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    owners = torch.repeat_interleave(torch.tensor([prefix, *lengths])).to(layout.read.device)
    places = torch.arange(len(owners), device=owners.device)
    return _additive(((owners == 0) | (owners == owners[prefix:, None])) & (places <= places[prefix:, None]), dtype)


def window_tiles(layout: RowLayout, window: Window, block: int, dtype: torch.dtype) -> list[Tile]:
    """Up to `block` queries each, with only the keys in their reach. All their masks are views of one."""
    reach = window.size - 1
    queries, keys = (torch.arange(count, device=layout.read.device) for count in (block, reach + block))
    band = _additive((keys >= queries[:, None]) & (keys <= queries[:, None] + reach), dtype)
    tiles = []
    for piece in layout.pieces:
        for start, end in pairwise([*_block_starts(piece, window, block), piece.position + piece.length]):
            first = start - start % window.size if window.is_chunked else max(start - reach, 0)
            is_causal = first == start and end - start <= window.size
            mask = None if is_causal else band[: end - start, reach - (start - first) : reach + end - start]
            tiles.append(Tile(piece.places(start, end)[0], piece.places(first, end), mask))
    return tiles


def _block_starts(piece: Piece, window: Window, block: int) -> Iterator[int]:
    """The first window of a row needs no mask, and nor does a whole chunk, so those are not cut up."""
    at = piece.position
    while at < piece.position + piece.length:
        yield at
        offset = at % window.size if window.is_chunked else at
        at += window.size if not offset else min(block, window.size - offset) if window.is_chunked else block


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A GPU's kernel would copy, in every layer, a mask whose rows are not aligned."""
    rows, columns = visible.shape
    aligned = torch.zeros(rows, -(-columns // 16) * 16, dtype=dtype, device=visible.device)
    return aligned[:, :columns].masked_fill_(~visible, -torch.inf)
