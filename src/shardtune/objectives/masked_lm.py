"""Masked-token prediction, as BERT was trained (Devlin et al., 2019)."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from shardtune.data.table import Example
from shardtune.model.fast.unpadded import Padding, use_unpadded_layers
from shardtune.model.noise import announce_noise
from shardtune.objectives.tokens import TokenObjective, announce, unwrapped

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens. The others stay as they are.


@dataclass(frozen=True, slots=True)
class Masked(Example):
    """`trained` are the chosen tokens, and `ids` still has their true values."""

    shown: NDArray[np.int32] | None = None


class MaskedLM(TokenObjective):
    def __init__(
        self, model: Any, device: torch.device, tokenizer: Any, share: float, seed: int, fast_path: bool = True
    ) -> None:
        base = unwrapped(model)
        announce_noise(base)
        super().__init__(base, device)
        verdict = self._prove(base, fast_path)
        self._share, self._seed, self._padding = share, seed, getattr(base.config, "pad_token_id", None)
        self._mask = tokenizer.mask_token_id
        self._words = np.setdiff1d(np.arange(min(len(tokenizer), self.vocabulary)), tokenizer.all_special_ids)
        if self.is_fast:
            use_unpadded_layers(base)
        announce(base, verdict)

    def prepare_row(self, row: Example, epoch: int, reference: Mapping[str, float]) -> Masked:
        """The tokens tell a document's rows apart. RandomState, because NumPy keeps its stream in every version."""
        random = np.random.RandomState([self._seed, epoch, row.place.row, zlib.crc32(row.ids.astype("<i4").data)])
        candidates = np.flatnonzero(row.trained)
        chosen = random.permutation(candidates)[: max(1, round(self._share * len(candidates)))]
        shown, trained, lots = row.ids.copy(), np.zeros_like(row.trained), random.random_sample(len(chosen))
        others = np.where(lots < _MASKED + _REPLACED, random.choice(self._words, len(chosen)), row.ids[chosen])
        shown[chosen], trained[chosen] = np.where(lots < _MASKED, self._mask, others), True
        return Masked(row.ids, trained, row.place, fields=row.fields, shown=shown)

    def loss(self, model: nn.Module, rows: Sequence[Any]) -> Tensor:
        inputs = self.padded_inputs([replace(row, ids=row.shown) for row in rows], self._padding)
        if self.is_fast:
            read = np.flatnonzero(np.concatenate([row.trained for row in rows]))
            padding = Padding.of([len(row.ids) for row in rows], read, self._device)
            logits = model(**inputs, padding=padding).logits[:, 0]
        else:
            logits = model(**inputs).logits[self._padded([row.trained for row in rows])]
        targets = torch.from_numpy(np.concatenate([row.ids[row.trained] for row in rows])).to(self._device, torch.long)
        return functional.cross_entropy(logits.float(), targets, reduction="sum")
