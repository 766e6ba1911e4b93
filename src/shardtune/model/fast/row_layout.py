"""Which token of a packed micro-batch continues which. All layers share one layout."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise, starmap
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardtune.model.fast.token_split import TokenSplit
from shardtune.model.transfers import to_device

T = TypeVar("T")


@dataclass
class Spans:
    """Runs of queries, each of which attends to one run of keys."""

    queries: Sequence[int]
    keys: Sequence[int]
    is_causal: bool
    device: torch.device

    @cached_property
    def slices(self) -> list[tuple[slice, slice]]:
        queries, keys = (starmap(slice, pairwise([0, *accumulate(lengths)])) for lengths in (self.queries, self.keys))
        return [*zip(queries, keys, strict=True)]

    @cached_property
    def edges(self) -> tuple[Tensor, ...]:
        starts = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
        return to_device(np.array(starts, np.int32), self.device).unbind()


@dataclass(eq=False)
class Piece:
    """Tokens that follow each other both in the micro-batch and in their rows."""

    start: int
    length: int
    position: int  # of the first token, in its row
    parent: "Piece | None"  # it has the token before that, not always as its last
    children: list["Piece"] = field(default_factory=list, repr=False)  # from the one that branches off last

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def tree_end(self) -> int:
        """Where the tokens end that descend from this piece."""
        return self.children[-1].tree_end if self.children else self.end

    def place(self, position: int) -> int:
        return self.start + position - self.position

    def places(self, first: int, last: int) -> list[range]:
        """Where the row's tokens stand, from position `first` up to `last`, which is not beyond this piece."""
        own = self.position
        before = self.parent.places(first, min(last, own)) if self.parent and first < own else []
        return [*before, *[range(self.place(max(first, own)), self.place(last))] * (last > own)]


class TwoWay(NamedTuple):
    """Runs of tokens that also attend to the later ones of their run, as those of an image do in Gemma."""

    runs: Sequence[range]
    with_window: Collection[bool]  # in the layers that have a window, that have none, or both


class RowLayout:
    """The tokens are a tree, depth first. `pieces` are as in `Packed`, and `read` the places that the head needs.

    With a `split`, attention sees that tree. The other layers see this rank's tokens, among which `read` then counts.
    """

    def __init__(
        self,
        pieces: Sequence[tuple[int, int]],
        read: Tensor,
        split: TokenSplit | None = None,
        two_way: TwoWay | None = None,
    ) -> None:
        self.split, self.two_way = split, two_way
        self.read, self.device, self.pieces, start = read, read.device, list[Piece](), 0
        for position, length in pieces:
            parent = self.pieces[-1] if position else None
            while parent and parent.position >= position:
                parent = parent.parent
            self.pieces.append(Piece(start, length, position, parent))
            if parent:
                parent.children.append(self.pieces[-1])
            start += length
        self.longest_row = max(position + length for position, length in pieces)
        self.has_branches = any(position for position, _ in pieces)
        lengths = [length for _, length in pieces]
        self.within = Spans(lengths, lengths, True, self.device)
        self._kept: dict[Any, Any] = {}

    def kept(self, make: Callable[..., T], *settings: Any) -> T:
        """`make(layout, *settings)`, computed for the first layer that asks."""
        if (key := (make, settings)) not in self._kept:
            self._kept[key] = make(self, *settings)
        found: T = self._kept[key]
        return found

    def index(self, runs: Sequence[range]) -> Tensor:
        return to_device(np.concatenate([np.arange(run.start, run.stop) for run in runs]), self.device)


class CurrentRows:
    """Its `layout` is that of the forward pass that is running, or that gradient checkpointing is repeating."""

    layout: RowLayout


def positions(layout: RowLayout) -> Tensor:
    """Of each token in its row."""
    return layout.index([range(piece.position, piece.position + piece.length) for piece in layout.pieces])


class Across(NamedTuple):
    """One call of attention from tokens to earlier pieces of their rows. No query and no key is in it twice."""

    queries: slice | Tensor
    keys: slice | Tensor
    spans: Spans


def calls_across(layout: RowLayout) -> list[Across]:
    """All attention between pieces. A piece with n branch points takes log n calls, shared with others of its depth."""
    calls: dict[tuple[int, int], list[tuple[range, range]]] = {}
    depths: dict[Piece | None, int] = {None: 0}
    for piece in layout.pieces:
        depths[piece] = depths[piece.parent] + 1
        groups = [[*group] for _, group in groupby(piece.children, attrgetter("position"))]
        branches = [(group[0].start, group[-1].tree_end, piece.place(group[0].position)) for group in groups]
        for level, queries, keys in _rectangles(branches, piece.start, 0):
            calls.setdefault((depths[piece], level), []).append((queries, keys))

    def index(runs: Sequence[range]) -> slice | Tensor:
        return layout.index(runs) if runs[1:] else slice(runs[0].start, runs[0].stop)

    return [
        Across(index(queries), index(keys), Spans([*map(len, queries)], [*map(len, keys)], False, layout.device))
        for queries, keys in (zip(*pairs, strict=True) for pairs in calls.values())
    ]


def _rectangles(branches: list[tuple[int, int, int]], first: int, level: int) -> Iterator[tuple[int, range, range]]:
    """A branch is where its queries start and end, and where its keys end, which are fewer for each later one.

    That is a staircase. The middle step gives a rectangle, and leaves two staircases that have nothing in common.
    """
    if branches:
        _, end, last = branches[middle := len(branches) // 2]
        yield level, range(branches[0][0], end), range(first, last)
        yield from _rectangles(branches[:middle], last, level + 1)
        yield from _rectangles(branches[middle + 1 :], first, level + 1)
