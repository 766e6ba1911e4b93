"""Where the rows of a micro-batch stand, in the forms that attention needs. All layers share one."""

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
    """Whole segments, then bundles: the number of the segment that is a prefix, and the lengths of what follows it.

    The prefixes come first, and the bundles are in their order. `read` are the positions that the head needs.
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
        """To add to the scores [own tokens, the prefix's and own] of rows that follow a prefix of this length, or 0."""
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
