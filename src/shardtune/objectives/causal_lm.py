"""Next-token prediction on the trained tokens of each row."""

from collections.abc import Callable, Sequence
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
from shardtune.objectives.interface import Loss
from shardtune.objectives.noise import announce_noise
from shardtune.objectives.packed import PackedDecoder
from shardtune.objectives.tokens import TokenObjective, can_be_fast, unwrapped
from shardtune.packing.prefixes import Prefix, shared_prefixes
from shardtune.pretrained import reads_both_ways


class CausalLM(TokenObjective):
    """On the fast path the head runs only where a token is trained. The plain one is the model's own forward pass."""

    def __init__(
        self, model: Any, device: torch.device, fast_path: bool = True, shares_prefixes: bool | None = None
    ) -> None:
        model = unwrapped(model)
        if shares_prefixes is None:  # under dropout, rows would share the noise that each should draw for itself
            shares_prefixes = not announce_noise(model)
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

    def row_cost(self, row: Example, tokens: int, shared: int) -> float:
        if not self.is_fast:
            return tokens - shared
        return self._decoder.costs.work(shared, tokens, row.trained.tobytes().count(1))

    def bytes_per_token(self) -> float | None:
        return self._decoder.costs.held_bytes if self.is_fast else None

    def shared_prefixes(self, rows: Sequence[Example]) -> list[Prefix]:
        return shared_prefixes([row.ids for row in rows], self._longest_shared) if self._shares_prefixes else []

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        return self._reduced(model, rows, self.shared_prefixes(rows))

    def reduce_token_losses(
        self,
        model: nn.Module,
        rows: Sequence[Example],
        reduce: Callable[[Sequence[Tensor]], Loss],
        prefixes: Sequence[Prefix] | None = None,
    ) -> Loss:
        """Another loss, on the same fast path. `reduce` makes it from the cross-entropy of each row's trained tokens.

        It is a function because the output head needs the loss's gradient while it still holds the logits.
        """
        counts, statistics = [int(np.count_nonzero(row.trained[1:])) for row in rows], dict[str, Any]()

        def joined(losses: Tensor) -> Tensor:
            result = reduce(losses.split(counts))
            loss, found = result if isinstance(result, tuple) else (result, {})
            statistics.update(found)
            return loss.float()

        return self._reduced(
            model, rows, self.shared_prefixes(rows) if prefixes is None else prefixes, joined
        ), statistics

    def _reduced(
        self, model: nn.Module, rows: Sequence[Example], prefixes: Sequence[Prefix], reduce: Transform | None = None
    ) -> Tensor:
        """The sum of the trained tokens' losses, or `reduce` of them, which it gets row after row."""
        if not self.is_fast:
            inputs, trained = self.padded_inputs(rows), self._padded([row.trained for row in rows])[:, 1:]
            logits = model(**inputs, use_cache=False).logits[:, :-1][trained].float()
            losses = functional.cross_entropy(logits, inputs["input_ids"][:, 1:][trained], reduction="none")
            return reduce(losses) if reduce else losses.sum()
        read = [np.flatnonzero(row.trained[1:]) for row in rows]
        hidden = self._decoder.hidden([row.ids for row in rows], prefixes, read)
        targets = self._decoder.joined([row.ids[1:][row.trained[1:]] for row in rows])
        loss: Tensor = self._head(hidden, targets=targets, transform=self._finish, reduce=reduce)
        return loss


causal_lm = CausalLM  # as copies of the first release's recipes call it
