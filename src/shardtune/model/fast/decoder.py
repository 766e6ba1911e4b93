"""A decoder's forward pass with any set of capabilities. With none, it is the stock pass over padded rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.capabilities import Overrides, add_capability, overridden
from shardtune.model.fast.attention import packed_attention
from shardtune.model.fast.chunked_loss import Transform, can_chunk, use_chunked_loss
from shardtune.model.fast.fused_blocks import fused_blocks, fused_parts, trimmed_last_mlp
from shardtune.model.fast.head_tap import HeadTap
from shardtune.model.fast.recurrence import packed_recurrence
from shardtune.model.fast.row_layout import CurrentRows, RowLayout
from shardtune.model.hf_compat import Override, configs_in
from shardtune.model.lora import dropout
from shardtune.model.transfers import to_device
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


class _Pass(NamedTuple):
    output: Any
    read: NDArray[np.int64]  # where the positions that were asked for stand among the tokens, row after row
    keys: Tensor | None  # of the tokens, for dropout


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

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return to_device(array.astype(np.int64), self._device)

    def _run(self, module: Any, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Positions) -> _Pass:
        inputs: dict[str, NDArray[Any]]
        if self.packs:
            packed = pack(rows, prefixes, _TOKEN_MULTIPLE.get(self._device.type, 1))
            ids, places, inputs = packed.ids[None], packed.places, {"position_ids": packed.positions[None]}
            if self.fused.everything:  # without a mask, Transformers would read the positions back from the device
                inputs["attention_mask"] = np.ones_like(ids)
        else:
            longest, config = max(map(len, rows)), self._model.config.get_text_config()
            present = np.arange(longest) < np.array([*map(len, rows)])[:, None]
            ids = np.full(present.shape, max(getattr(config, "pad_token_id", None) or 0, 0) % config.vocab_size)
            ids[present], inputs = np.concatenate(rows), {"attention_mask": present}
            places = [number * longest + np.arange(len(row)) for number, row in enumerate(rows)]
        wanted, keys = np.concatenate([own[positions] for own, positions in zip(places, read, strict=True)]), None
        if dropout.is_keyed():
            histories = np.zeros(ids.size, np.uint64)
            for own, row in zip(places, rows, strict=True):
                histories[own] = dropout.history_keys(row)
            keys = dropout.pass_keys(histories, self._device)
        extra = dropout.with_keys(keys)
        if self.packs:
            is_needed = np.zeros(ids.size, bool)
            is_needed[wanted] = True
            is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % _TOKEN_MULTIPLE.get(self._device.type, 1)]] = True
            extra.append((self._current, "layout", RowLayout(packed.pieces, self._tensor(np.flatnonzero(is_needed)))))
        tensors = {name: self._tensor(array) for name, array in {"input_ids": ids, **inputs}.items()}
        with self._overrides.applied(extra):
            return _Pass(module(**tensors, use_cache=False), wanted, keys)

    def loss(
        self, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Positions, reduce: Transform | None = None
    ) -> Tensor:
        """The cross-entropy of the token after each position in `read`: the sum, or `reduce` of them, row after row."""
        output, wanted, keys = self._run(self._model, rows, prefixes, read)
        following = np.concatenate([row[positions + 1] for row, positions in zip(rows, read, strict=True)])
        # A prediction that several rows make is computed once, and counts for each of them.
        pairs, each, counts = np.unique((wanted << 32) + following, return_inverse=True, return_counts=True)
        places, targets = self._tensor(pairs >> 32), self._tensor(pairs % 2**32)
        repeats = None if reduce or len(pairs) == len(wanted) else self._tensor(counts)
        of_pairs = reduce and (lambda losses: reduce(losses.index_select(0, self._tensor(each))))
        if self._tap:
            hidden, finish = self._tap.take(output.logits)
            hidden = hidden.flatten(0, -2).index_select(0, places)
            with overridden(dropout.with_keys(None if keys is None else keys[places])):
                loss: Tensor = self._tap.head(
                    hidden, transform=finish, reduce=of_pairs, targets=targets, repeats=repeats
                )
            return loss
        logits = output.logits.flatten(0, -2).index_select(0, places).float()
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return of_pairs(losses) if of_pairs else (losses if repeats is None else losses * repeats).sum()

    def class_logits(self, rows: Sequence[Ids], prefixes: Sequence[Prefix]) -> Tensor:
        """As in a classifier's own forward pass: at each row's last token that is not padding, or else its first."""
        padding = self._model.config.get_text_config().pad_token_id
        read = [np.append(0, np.flatnonzero(row != padding))[-1:] for row in rows]
        output, places, _ = self._run(self._model.base_model, rows, prefixes, read)
        logits: Tensor = self._model.score(
            output.last_hidden_state.flatten(0, -2).index_select(0, self._tensor(places))
        )
        return logits
