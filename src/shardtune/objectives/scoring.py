"""What the objectives with a classifier's head share. It reads an encoder's first token or a decoder's last."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtune.data.table import Example
from shardtune.model.capabilities import add_capability
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.decoder import Decoder
from shardtune.model.fast.unpadded import Padding, use_unpadded_layers
from shardtune.model.neftune import has_neftune
from shardtune.model.noise import announce_noise
from shardtune.objectives.tokens import TokenObjective, announce, unwrapped
from shardtune.pretrained import reads_both_ways


class Scoring(TokenObjective):
    """The loss is a mean over rows."""

    def __init__(self, model: Any, device: torch.device, fast_path: bool = True, is_noisy: bool | None = None) -> None:
        base = unwrapped(model)
        is_noisy = announce_noise(base) if is_noisy is None else is_noisy
        super().__init__(base, device)
        verdict = self._prove(base, fast_path, is_classifier=True)
        self._padding = base.config.get_text_config().pad_token_id
        self._shares_prefixes = "shared_prefixes" in verdict.proved and not (is_noisy or has_neftune(base))
        if self.is_fast and reads_both_ways(base.config):
            use_unpadded_layers(base)
        elif self.is_fast:
            self._decoder = Decoder(base, device, verdict.proved)
            self.fused = self._decoder.fused
            self._costs = replace(TokenCosts.of(base, self.fused), head=0)
        if self._shares_prefixes:
            add_capability(base, "shared_prefixes")
        announce(base, verdict)

    def count(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def _unpadded_size(self, lengths: Sequence[int]) -> float:
        return sum(lengths) if self._decoder else super()._unpadded_size(lengths)

    def row_cost(self, row: Example, tokens: int, shared: int) -> float:
        return self._costs.work(shared, tokens, 0) + self._tower_work(row, shared) if self._decoder else tokens - shared

    def bytes_per_token(self) -> float | None:
        return self._costs.held_bytes if self._decoder else None

    def _logits(self, rows: Sequence[Example]) -> Tensor:
        """[rows, labels], in fp32"""
        if self._decoder:
            ids, images = [row.ids for row in rows], [row.images for row in rows]
            return self._decoder.class_logits(ids, self.shared_prefixes(rows), images).float()
        inputs = self.padded_inputs(rows, self._padding)
        if self.is_fast:
            lengths = [len(row.ids) for row in rows]
            inputs["padding"] = Padding.of(lengths, np.cumsum([0, *lengths[:-1]]), self._device)
        logits: Tensor = self._base(**inputs).logits
        return logits.float()
