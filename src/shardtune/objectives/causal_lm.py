"""Next-token prediction on the trained tokens of each row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.table import Example
from shardtune.errors import UserError
from shardtune.model.capabilities import add_capability
from shardtune.model.fast.chunked_loss import Transform
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.decoder import Decoder, Positions
from shardtune.model.neftune import has_neftune
from shardtune.model.noise import announce_noise
from shardtune.objectives.interface import Loss
from shardtune.objectives.tokens import TokenObjective, announce, refuse_branches, unwrapped
from shardtune.packing.prefixes import Ids, Prefix
from shardtune.pretrained import reads_both_ways


class CausalLM(TokenObjective):
    """On the fast path the head runs only where a token is trained. The plain one is the model's own forward pass."""

    _decoder: Decoder

    def __init__(
        self, model: Any, device: torch.device, fast_path: bool = True, shares_prefixes: bool | None = None
    ) -> None:
        model = unwrapped(model)
        if shares_prefixes is None:  # rows would share the model's own noise, which each should draw for itself
            shares_prefixes = not announce_noise(model)
        if reads_both_ways(model.config):
            raise UserError(
                f"{type(model).__name__} is an encoder: it would see the very tokens that it is to predict."
            )
        super().__init__(model, device)
        verdict = self._prove(model, fast_path)
        self._decoder = Decoder(model, device, verdict.proved)
        self.fused = self._decoder.fused
        self._costs = TokenCosts.of(model, self.fused)
        self._shares_prefixes = shares_prefixes and "shared_prefixes" in verdict.proved and not has_neftune(model)
        if self._shares_prefixes:
            add_capability(model, "shared_prefixes")
        announce(model, verdict)

    def _unpadded_size(self, lengths: Sequence[int]) -> float:
        return sum(lengths)

    def row_cost(self, row: Example, tokens: int, shared: int) -> float:
        if not self.is_fast:
            return tokens - shared
        return self._costs.work(shared, tokens, row.trained.tobytes().count(1)) + self._tower_work(row, shared)

    def bytes_per_token(self) -> float | None:
        return self._costs.held_bytes if self.is_fast and self._decoder.chunks_the_loss else None

    def _bytes_without_gradient(self) -> float:
        """What a token takes at most in a pass of this model that has no backward pass."""
        return TokenCosts.of(self._base, self.fused, checkpoints=True).rough_bytes

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        return self._reduced(rows)

    def reduce_token_losses(
        self, model: nn.Module, rows: Sequence[Example], reduce: Callable[[Sequence[Tensor]], Loss]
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

        return self._reduced(rows, joined), statistics

    def _reduced(self, rows: Sequence[Example], reduce: Transform | None = None) -> Tensor:
        """The sum of the trained tokens' losses, or `reduce` of them, which it gets row after row."""
        return self._decoder.loss(*self._inputs(rows), reduce, [row.images for row in rows])

    def _inputs(self, rows: Sequence[Example]) -> tuple[list[Ids], list[Prefix], Positions]:
        """For the decoder: the tokens, their shared prefixes, and the positions that predict a trained token."""
        refuse_branches(rows)
        self.check(rows if self._vision else ())
        return [row.ids for row in rows], self.shared_prefixes(rows), [np.flatnonzero(row.trained[1:]) for row in rows]


causal_lm = CausalLM  # as copies of the first release's recipes call it
