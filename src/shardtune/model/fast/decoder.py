"""A decoder's forward pass with any set of capabilities. With none, it is the stock pass over padded rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.capabilities import Overrides, add_capability
from shardtune.model.fast.attention import packed_attention
from shardtune.model.fast.chunked_loss import Transform, can_chunk, use_chunked_loss
from shardtune.model.fast.fused_blocks import fused_blocks, fused_parts, trimmed_last_mlp
from shardtune.model.fast.head_tap import HeadTap
from shardtune.model.fast.recurrence import packed_recurrence
from shardtune.model.fast.row_layout import CurrentRows, RowLayout
from shardtune.model.hf_compat import Override, configs_in
from shardtune.packing.prefixes import Ids, Prefix, pack

Positions = Sequence[NDArray[np.int64]]  # some of each row's
# A GPU's matrix products are slower for an unaligned shape, and for one that it has not seen before.
_TOKEN_MULTIPLE = {"cuda": 128}
# What the proof can grant, each with the overrides that it needs during a pass. All after `packing` depend on it.
CAPABILITIES: dict[str, tuple[Callable[[Any, CurrentRows], list[Override]], ...]] = {
    "chunked_loss": (),
    "packing": (packed_attention, packed_recurrence),
    "shared_prefixes": (),
    "fused_blocks": (fused_blocks,),
    "trimmed_last_mlp": (trimmed_last_mlp,),
}


class Decoder:
    """`model` is Transformers', with its adapters in it. `names` are keys of `CAPABILITIES`."""

    def __init__(self, model: Any, device: torch.device, names: Collection[str]) -> None:
        self._model, self._device, self._current, self._tap = model, device, CurrentRows(), None
        self.packs = "packing" in names
        self.chunks_the_loss = "chunked_loss" in names and can_chunk(model.get_output_embeddings())
        # The router's auxiliary loss is off. A model that was asked for it would compute it in vain.
        configs = [config for config in configs_in(model) if vars(config).get("output_router_logits")]
        overrides: list[Override] = [(config, "output_router_logits", False) for config in configs]
        for capability in (one for name, parts in CAPABILITIES.items() if name in names for one in parts):
            if found := capability(model, self._current):
                add_capability(model, capability.__name__)
                overrides += found
        if self.packs:
            add_capability(model, "packing")
        if self.chunks_the_loss:
            self._tap = HeadTap(model.get_output_embeddings())
            use_chunked_loss(self._tap.head)
            overrides += self._tap.in_place_of_the_head(model)
        self._overrides = Overrides(model, overrides)
        self.fused = fused_parts(model, overrides)

    def _joined(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self._device, torch.long)

    def _run(self, module: Any, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Positions) -> tuple[Any, Tensor]:
        """The module's output, and the places of `read` in it, once its rows are laid end to end."""
        if not self.packs:
            longest, config = max(map(len, rows)), self._model.config.get_text_config()
            present = np.arange(longest) < np.array([*map(len, rows)])[:, None]
            ids = np.full(present.shape, max(getattr(config, "pad_token_id", None) or 0, 0) % config.vocab_size)
            ids[present] = np.concatenate(rows)
            places = [number * longest + positions for number, positions in enumerate(read)]
            inputs, extra = {"input_ids": self._joined([ids]), "attention_mask": self._joined([present])}, []
        else:
            multiple = _TOKEN_MULTIPLE.get(self._device.type, 1)
            packed = pack(rows, prefixes, multiple)
            if prefixes:  # DPO shares a pair's prompt even in a model that has dropout
                add_capability(self._model, "shared_prefixes")
            # A position inside a prefix is read once for each row that asks for it.
            places = [own[positions] for own, positions in zip(packed.places, read, strict=True)]
            is_needed = np.zeros(len(packed.ids), bool)
            is_needed[np.concatenate(places)] = True
            is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % multiple]] = True
            layout = RowLayout(packed.segments, packed.bundles, self._joined([np.flatnonzero(is_needed)]))
            inputs = {
                "input_ids": self._joined([packed.ids[None]]),
                "position_ids": self._joined([packed.positions[None]]),
            }
            extra = [(self._current, "layout", layout)]
        with self._overrides.applied(extra):
            return module(**inputs, use_cache=False), self._joined(places)

    def loss(
        self, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Positions, reduce: Transform | None = None
    ) -> Tensor:
        """The cross-entropy of the token after each position in `read`: the sum, or `reduce` of them, row after row."""
        output, places = self._run(self._model, rows, prefixes, read)
        targets = self._joined([row[positions + 1] for row, positions in zip(rows, read, strict=True)])
        if self._tap:
            hidden, finish = self._tap.take(output.logits)
            hidden = hidden.flatten(0, -2).index_select(0, places)
            loss: Tensor = self._tap.head(hidden, targets=targets, transform=finish, reduce=reduce)
            return loss
        logits = output.logits.flatten(0, -2).index_select(0, places).float()
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return reduce(losses) if reduce else losses.sum()

    def class_logits(self, rows: Sequence[Ids], prefixes: Sequence[Prefix]) -> Tensor:
        """As in a classifier's own forward pass: at each row's last token that is not padding, or else its first."""
        padding = self._model.config.get_text_config().pad_token_id
        read = [np.append(0, np.flatnonzero(row != padding))[-1:] for row in rows]
        output, places = self._run(self._model.base_model, rows, prefixes, read)
        logits: Tensor = self._model.score(output.last_hidden_state.flatten(0, -2).index_select(0, places))
        return logits
