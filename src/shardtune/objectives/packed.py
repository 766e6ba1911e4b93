"""A decoder on the fast path: rows end to end without padding, and shared prefixes once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardtune.model.capabilities import Capability, Overrides, add_capability
from shardtune.model.fast.attention import packed_attention
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.fused_blocks import fused_blocks, fuses_every_layer, trimmed_last_mlp
from shardtune.model.fast.row_layout import RowLayout
from shardtune.objectives.noise import draws_noise
from shardtune.packing.prefixes import Ids, Prefix, pack

# A GPU's matrix products are slower for an unaligned shape, and for one that it has not seen before.
_TOKEN_MULTIPLE = {"cuda": 128}
# In force only inside `PackedDecoder.hidden`. Each is listed under its function's name.
_CAPABILITIES: tuple[Capability, ...] = (packed_attention, fused_blocks, trimmed_last_mlp)


class PackedDecoder:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._decoder, self._device, overrides = model.get_decoder(), device, []
        add_capability(self._decoder, "packing")
        if not draws_noise(model):
            add_capability(self._decoder, "shared_prefixes")
        for capability in _CAPABILITIES:
            if found := capability(model):
                add_capability(self._decoder, capability.__name__)
                overrides += found
        self._overrides = Overrides(self._decoder, overrides)
        self.costs = TokenCosts.of(model, fuses_every_layer(model, overrides))

    def joined(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self._device, torch.long)

    def hidden(self, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Sequence[NDArray[np.int64]]) -> Tensor:
        """The last hidden states [positions, hidden size], at each row's positions in `read`."""
        multiple = _TOKEN_MULTIPLE.get(self._device.type, 1)
        packed = pack(rows, prefixes, multiple)
        if prefixes:  # DPO shares a pair's prompt even in a model that has dropout
            add_capability(self._decoder, "shared_prefixes")
        # A position inside a prefix is read once for each row that asks for it.
        places = [own[positions] for own, positions in zip(packed.places, read, strict=True)]
        is_needed = np.zeros(len(packed.ids), bool)
        is_needed[np.concatenate(places)] = True
        is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % multiple]] = True
        layout = RowLayout(packed.segments, packed.bundles, self.joined([np.flatnonzero(is_needed)]))
        ids, positions = self.joined([packed.ids])[None], self.joined([packed.positions])[None]
        with self._overrides.applied():
            output = self._decoder(input_ids=ids, position_ids=positions, use_cache=False, row_layout=layout)
        hidden: Tensor = output.last_hidden_state.squeeze(0).index_select(0, self.joined(places))
        return hidden
