"""A decoder's forward pass with any set of capabilities. With none, it is the stock pass over padded rows."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.capabilities import Overrides, add_capability, overridden
from shardtune.model.fast.attention import packed_attention
from shardtune.model.fast.chunked_loss import Criterion, Transform, can_chunk, use_chunked_loss
from shardtune.model.fast.fused_blocks import fused_blocks, fused_parts, trimmed_last_mlp
from shardtune.model.fast.head_tap import HeadTap
from shardtune.model.fast.image_inputs import PackedImages, StockImages
from shardtune.model.fast.recurrence import packed_recurrence
from shardtune.model.fast.row_layout import CurrentRows, RowLayout
from shardtune.model.fast.token_split import Alone, SequenceGroup, TokenSplit
from shardtune.model.hf_compat import Override, configs_in
from shardtune.model.lora import dropout
from shardtune.model.transfers import to_device
from shardtune.model.vision import vision_of
from shardtune.packing.images import Images, token_keys
from shardtune.packing.prefixes import Ids, Prefix, pack

Positions = Sequence[NDArray[np.int64]]  # some of each row's
T = TypeVar("T")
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
SEQUENCE_PARALLEL = "sequence_parallel"  # one more, which is proved only for a run that asks for it
PACKED_IMAGES = "packed_images"  # and one for a run that has images, without which it packs no row


class _Pass(NamedTuple):
    output: Any
    read: NDArray[np.int64]  # where the positions that were asked for stand among the tokens, row after row
    keys: Tensor | None  # of the tokens, for dropout
    split: TokenSplit | None  # `read` counts all ranks' tokens, and the other two have this rank's

    def read_here(self) -> NDArray[np.int64]:
        """Where those positions stand among this rank's tokens, or -1."""
        return self.split.locate(self.read) if self.split else self.read


def _following(rows: Sequence[Ids], read: Positions) -> NDArray[Any]:
    return np.concatenate([row[positions + 1] for row, positions in zip(rows, read, strict=True)])


class Decoder:
    """`model` is Transformers', with its adapters in it. `names` are keys of `CAPABILITIES`."""

    def __init__(self, model: Any, device: torch.device, names: Collection[str]) -> None:
        self._model, self._device, self._current, self._tap = model, device, CurrentRows(), None
        self.packs = "packing" in names
        self.group: SequenceGroup | None = Alone() if SEQUENCE_PARALLEL in names else None  # shares each pass's tokens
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
        self.images: StockImages | PackedImages | None = None
        if vision := vision_of(model):
            vision.place(device)
            self.images = PackedImages(model, vision, device) if self.packs else StockImages(vision.processor, device)
            if self.packs:
                add_capability(model, PACKED_IMAGES)
        if self.chunks_the_loss:
            self._tap = HeadTap(model.get_output_embeddings())
            use_chunked_loss(self._tap.head)
            overrides += self._tap.in_place_of_the_head(model)
        self._overrides = Overrides(model, overrides)
        self.fused = fused_parts(model, overrides)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return to_device(array.astype(np.int64), self._device)

    def _run(
        self, module: Any, rows: Sequence[Ids], prefixes: Sequence[Prefix], read: Positions, images: Sequence[Images]
    ) -> _Pass:
        inputs: dict[str, NDArray[Any]]
        multiple, split = _TOKEN_MULTIPLE.get(self._device.type, 1), None
        if self.packs:
            packed = pack(rows, prefixes, 1 if self.group else multiple)
            ids, places, inputs = packed.ids[None], packed.places, {"position_ids": packed.positions[None]}
            if self.fused.everything:  # without a mask, Transformers would read the positions back from the device
                inputs["attention_mask"] = np.ones_like(ids)
            split = TokenSplit(self.group, ids.size, multiple, self._device) if self.group else None
        else:
            longest, config = max(map(len, rows)), self._model.config.get_text_config()
            present = np.arange(longest) < np.array([*map(len, rows)])[:, None]
            ids = np.full(present.shape, max(getattr(config, "pad_token_id", None) or 0, 0) % config.vocab_size)
            ids[present], inputs = np.concatenate(rows), {"attention_mask": present}
            places = [number * longest + np.arange(len(row)) for number, row in enumerate(rows)]
        wanted, keys = np.concatenate([own[positions] for own, positions in zip(places, read, strict=True)]), None
        extra: list[Override] = []
        of_images, two_way = dict[str, Any](), None
        if any(images) and isinstance(self.images, PackedImages):  # the tower runs here, with none of the overrides
            of_images = self.images.inputs(rows, images, packed, split.own if split else np.asarray)
            two_way = self.images.two_way(packed)
        elif any(images) and isinstance(self.images, StockImages):
            of_images = self.images.inputs(ids, images)
        if dropout.is_keyed():
            histories, lengths = np.zeros(ids.size, np.uint64), np.ones(ids.size, np.int64)
            for own, row, shown in zip(places, rows, images or [()] * len(rows), strict=True):
                histories[own], lengths[own] = dropout.history_keys(token_keys(row, shown)), len(row)
            keys = dropout.pass_keys(histories, self._device)
            keys = split.own_rows(keys) if split else keys
            extra = dropout.with_lengths(np.maximum(split.own(lengths), 1) if split else lengths, self._device)
            extra += [] if self.packs else dropout.with_images([*chain(*images)])
        extra, inputs = extra + dropout.with_keys(keys), {"input_ids": ids, **inputs}
        if split:
            inputs = {name: split.own(array[0])[None] for name, array in inputs.items()}
        if self.packs:
            is_needed = np.zeros(inputs["input_ids"].size, bool)
            is_needed[np.append(split.locate(wanted), -1) if split else wanted] = True  # a rank may have none to read
            is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % multiple]] = True
            layout = RowLayout(packed.pieces, self._tensor(np.flatnonzero(is_needed)), split, two_way)
            extra.append((self._current, "layout", layout))
        tensors = {name: self._tensor(array) for name, array in inputs.items()} | of_images
        with self._overrides.applied(extra), split.own_noise() if split else nullcontext():
            return _Pass(module(**tensors, use_cache=False), wanted, keys, split)

    def loss(
        self,
        rows: Sequence[Ids],
        prefixes: Sequence[Prefix],
        read: Positions,
        reduce: Transform | None = None,
        images: Sequence[Images] = (),
    ) -> Tensor:
        """The cross-entropy of the token after each position in `read`: the sum, or `reduce` of them, row after row."""
        done = self._run(self._model, rows, prefixes, read, images)
        # A prediction that several rows make is computed once, and counts for each of them.
        pairs, each, counts = np.unique(
            (done.read << 32) + _following(rows, read), return_inverse=True, return_counts=True
        )
        places, targets, split = pairs >> 32, pairs % 2**32, done.split
        if split:
            is_own = (places := split.locate(places)) >= 0
            places, targets, counts = places[is_own], targets[is_own], counts[is_own]
        if not reduce:
            total = self._head(done, places, targets, self._tensor(counts) if (counts > 1).any() else None, None)
            return split.summed(total) if split else total

        def of_pairs(losses: Tensor) -> Tensor:
            return reduce((split.joined(losses, is_own) if split else losses).index_select(0, self._tensor(each)))

        return self._head(done, places, targets, None, of_pairs)

    def loss_by(
        self,
        rows: Sequence[Ids],
        prefixes: Sequence[Prefix],
        read: Positions,
        criterion: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
        columns: int,
        images: Sequence[Images] = (),
    ) -> tuple[Tensor, Tensor]:
        """The sum of another loss of the logits at the positions in `read`, and their statistics [positions, columns].

        `criterion` returns both for a chunk, from its logits, its next tokens, and its positions' numbers among all.
        """
        done = self._run(self._model, rows, prefixes, read, images)
        places, split = done.read_here(), done.split
        numbers = self._tensor(np.flatnonzero(is_own := places >= 0))
        found = torch.empty(len(numbers), columns, device=self._device)

        def of_chunk(logits: Tensor, targets: Tensor, own: slice) -> Tensor:
            losses, statistics = criterion(logits, targets, numbers[own])
            found[own] = statistics.detach()
            return losses

        total = self._head(done, places[is_own], _following(rows, read)[is_own], None, None, of_chunk)
        return (split.summed(total), split.joined(found, is_own)) if split else (total, found)

    def lend_logits(
        self,
        rows: Sequence[Ids],
        prefixes: Sequence[Prefix],
        read: Positions,
        use: Callable[[Transform], T],
        images: Sequence[Images] = (),
    ) -> T:
        """Of a frozen model. `use` gets a function from the numbers of some positions in `read` to their logits."""
        with torch.no_grad():
            done = self._run(self._model, rows, prefixes, read, images)
            if self._tap:
                hidden, finish = self._tap.take(done.output.logits)
            values = self._read(done, hidden if self._tap else done.output.logits)
        del done
        if not self._tap:
            return use(values.__getitem__)
        results = list[T]()  # ZeRO-3 would gather the head again for the backward pass of anything that it returns
        self._tap.head(values, lend_to=lambda head: results.append(use(lambda some: finish(head(values[some])))))
        return results[0]

    def _read(self, done: _Pass, values: Tensor) -> Tensor:
        """Those at the positions that were asked for, on whichever rank they are."""
        places = done.read_here()
        own = values.flatten(0, -2).index_select(0, self._tensor(places[places >= 0]))
        return done.split.joined(own, places >= 0) if done.split else own

    def _head(
        self,
        done: _Pass,
        at: NDArray[Any],
        ids: NDArray[Any],
        repeats: Tensor | None,
        reduce: Transform | None,
        criterion: Criterion | None = None,
    ) -> Tensor:
        places, targets = self._tensor(at), self._tensor(ids)
        if self._tap:
            hidden, finish = self._tap.take(done.output.logits)
            hidden = hidden.flatten(0, -2).index_select(0, places)
            with overridden(dropout.with_keys(None if done.keys is None else done.keys[places])):
                loss: Tensor = self._tap.head(
                    hidden, transform=finish, reduce=reduce, targets=targets, repeats=repeats, criterion=criterion
                )
            return loss
        logits = done.output.logits.flatten(0, -2).index_select(0, places).float()
        if criterion:
            return criterion(logits, targets, slice(None)).sum()
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return reduce(losses) if reduce else (losses if repeats is None else losses * repeats).sum()

    def class_logits(self, rows: Sequence[Ids], prefixes: Sequence[Prefix], images: Sequence[Images] = ()) -> Tensor:
        """As in a classifier's own forward pass: at each row's last token that is not padding, or else its first."""
        padding = self._model.config.get_text_config().pad_token_id
        read = [np.append(0, np.flatnonzero(row != padding))[-1:] for row in rows]
        done = self._run(self._model.base_model, rows, prefixes, read, images)
        logits: Tensor = self._model.score(self._read(done, done.output.last_hidden_state))
        return logits
