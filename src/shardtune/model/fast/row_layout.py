"""The boundaries of a packed micro-batch's rows, and their attention masks. All layers share one layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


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


class RowLayout:
    """The tokens are `segments` (the lengths of the shared prefixes, then of whole rows), followed by `bundles`.

    A bundle is a prefix's index and the lengths of rows that continue it, and bundles are ordered by that index.
    `read` are the positions that the head needs.
    """

    def __init__(self, segments: tuple[int, ...], bundles: Sequence[tuple[int, tuple[int, ...]]], read: Tensor) -> None:
        self.segments, self.bundles, self.read = segments, bundles, read
        self.longest_row = max([*segments, *(segments[prefix] + max(lengths) for prefix, lengths in bundles)])
        pieces = [*segments, *(length for _, lengths in bundles for length in lengths)]
        self.within = Spans(pieces, pieces, True, read.device)
        following = [0] * len({prefix for prefix, _ in bundles})
        for prefix, lengths in bundles:
            following[prefix] += sum(lengths)
        self.to_prefixes = Spans(following, segments[: len(following)], False, read.device) if bundles else None
        self._masks: dict[Any, Tensor] = {}

    def mask(self, prefix: int, lengths: tuple[int, ...], window: int | None, like: Tensor) -> Tensor:
        """The additive mask [tokens, prefix + tokens] of rows that continue a prefix of this length, which may be 0."""
        if (key := (prefix, lengths, window, like.dtype)) not in self._masks:
            spans = [torch.arange(prefix), *(torch.arange(prefix, prefix + own) for own in lengths)]
            positions = torch.cat(spans).to(like.device)
            owners = torch.repeat_interleave(torch.tensor([prefix, *lengths])).to(like.device)
            own = positions[prefix:, None]
            visible = ((owners == 0) | (owners == owners[prefix:, None])) & (positions <= own)
            if window:
                visible &= positions > own - window
            # A GPU's kernel would copy, in every layer, a mask whose rows are not aligned.
            aligned = like.new_zeros(len(own), -(-len(positions) // 16) * 16)
            self._masks[key] = aligned[:, : len(positions)].masked_fill_(~visible, -torch.inf)
        return self._masks[key]
