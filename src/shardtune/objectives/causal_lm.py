"""Next-token prediction on the trained tokens of each row."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shardtune.data.table import Example
from shardtune.errors import UserError
from shardtune.model.fast.chunked_loss import Transform, use_chunked_loss
from shardtune.model.fast.families import finish_logits
from shardtune.objectives.noise import announce_noise
from shardtune.objectives.packed import PackedDecoder
from shardtune.objectives.tokens import TokenObjective, can_be_fast, unwrapped
from shardtune.packing.prefixes import Prefix, shared_prefixes
from shardtune.pretrained import reads_both_ways


class CausalLM(TokenObjective):
    """On the fast path the head runs only where a token is trained. The plain one is the model's own forward pass."""

    def __init__(self, model: Any, device: torch.device, fast_path: bool, shares_prefixes: bool) -> None:
        if reads_both_ways(model.config):
            raise UserError(
                f"{type(model).__name__} is an encoder: it would see the very tokens that it is to predict."
            )
        super().__init__(model, device, can_be_fast(model, fast_path))
        self._shares_prefixes = shares_prefixes and self.is_fast
        if self.is_fast:
            self._decoder, self._head = PackedDecoder(model, device), model.get_output_embeddings()
            use_chunked_loss(self._head)
            self._finish = partial(finish_logits, model.config)

    def _unpadded_size(self, lengths: Sequence[int]) -> float:
        return sum(lengths)

    def _work(self, row: Example, start: int) -> float:
        if not self.is_fast:
            return super()._work(row, start)
        return self._decoder.costs.work(start, len(row.ids), int(np.count_nonzero(row.trained)))

    def _bytes_per_token(self) -> float | None:
        return self._decoder.costs.held_bytes if self.is_fast else None

    def _prefixes(self, rows: Sequence[Example]) -> list[Prefix]:
        return shared_prefixes([row.ids for row in rows], self._longest_shared) if self._shares_prefixes else []

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Tensor:
        return self._reduced(model, rows, self._prefixes(rows))

    def _reduced(
        self, model: nn.Module, rows: Sequence[Example], prefixes: Sequence[Prefix], reduce: Transform | None = None
    ) -> Tensor:
        """The sum of the trained tokens' losses, or `reduce` of them, which it gets row after row."""
        if not self.is_fast:
            inputs, trained = self._inputs(rows), self._padded([row.trained for row in rows])[:, 1:]
            logits = model(**inputs, use_cache=False).logits[:, :-1][trained].float()
            losses = functional.cross_entropy(logits, inputs["input_ids"][:, 1:][trained], reduction="none")
            return reduce(losses) if reduce else losses.sum()
        read = [np.flatnonzero(row.trained[1:]) for row in rows]
        hidden = self._decoder.hidden([row.ids for row in rows], prefixes, read)
        targets = self._decoder.joined([row.ids[1:][row.trained[1:]] for row in rows])
        loss: Tensor = self._head(hidden, targets=targets, transform=self._finish, reduce=reduce)
        return loss


def causal_lm(model: Any, device: torch.device, fast_path: bool = True) -> CausalLM:
    """The objective for this model, on the fast path wherever that is exact."""
    base = unwrapped(model)
    # Rows would share the noise inside their prefix, where each should draw its own.
    return CausalLM(base, device, fast_path, shares_prefixes=not announce_noise(base))
