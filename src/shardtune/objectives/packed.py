"""A decoder on the fast path: rows end to end without padding, and shared prefixes once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardtune.model.fast.attention import use_row_attention
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.fused_blocks import use_fused_blocks
from shardtune.model.fast.row_layout import RowLayout
from shardtune.packing.prefixes import Ids, Prefix, pack

# A GPU's matrix products are slower for an unaligned shape, and for one that it has not seen before.
_TOKEN_MULTIPLE = {"cuda": 128}


class PackedDecoder:
    def __init__(self, model: Any, device: torch.device) -> None:
        use_row_attention(model)
        self._decoder, self._device = model.get_decoder(), device
        self.costs = TokenCosts.of(model, use_fused_blocks(self._decoder, model.dtype))

    def joined(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self._device, torch.long)

    def hidden(self, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Sequence[NDArray[np.int64]]) -> Tensor:
        """The last hidden states [positions, hidden size], at each row's positions in `read`."""
        multiple = _TOKEN_MULTIPLE.get(self._device.type, 1)
        packed = pack(rows, prefixes, multiple)
        # A position inside a prefix is read once for each row that asks for it.
        places = [own[positions] for own, positions in zip(packed.places, read, strict=True)]
        is_needed = np.zeros(len(packed.ids), bool)
        is_needed[np.concatenate(places)] = True
        is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % multiple]] = True
        output = self._decoder(
            input_ids=self.joined([packed.ids])[None],
            position_ids=self.joined([packed.positions])[None],
            use_cache=False,
            row_layout=RowLayout(packed.segments, packed.bundles, self.joined([np.flatnonzero(is_needed)])),
        )
        hidden: Tensor = output.last_hidden_state.squeeze(0).index_select(0, self.joined(places))
        return hidden
