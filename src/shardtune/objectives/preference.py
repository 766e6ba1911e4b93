"""Direct Preference Optimization (Rafailov et al., 2023), against the model as the run started."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shardtune.console import say
from shardtune.data.table import Example
from shardtune.model.noise import own_noise, silenced
from shardtune.model.transfers import to_device
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.interface import Loss, Statistics
from shardtune.objectives.tokens import unwrapped
from shardtune.packing.prefixes import common_start, saved_tokens


@dataclass(frozen=True, slots=True)
class _Pair(Example):
    reference: tuple[float, float] = 0.0, 0.0  # the starting model's log-probabilities of its two answers


class Preference(CausalLM):
    row_statistics = ("chosen_logp", "rejected_logp", "chosen_reward", "rejected_reward")
    needs_reference = True

    def __init__(self, model: Any, device: torch.device, beta: float, fast_path: bool = True) -> None:
        base = unwrapped(model)
        if noise := own_noise(base):
            say(f"The model trains without its {noise}, since the reference has none.")
        self._silenced = silenced(base)
        super().__init__(base, device, fast_path, shares_prefixes=True)
        self._beta = beta

    def count(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def prepare_row(self, row: Example, epoch: int, reference: Mapping[str, float]) -> Example:
        logps = reference["chosen_logp"], reference["rejected_logp"]
        return _Pair(row.ids, row.trained, row.place, split=row.split, fields=row.fields, reference=logps)

    def _shared(self, row: Example) -> int:
        """The tokens that are computed once for both answers."""
        can_share = self._shares_prefixes and max(row.split, len(row.ids) - row.split) <= self._longest_shared
        return common_start(row.ids[: row.split], row.ids[row.split :]) if can_share else 0

    def computed_together(self, rows: Sequence[Example]) -> int:
        sides = [side for row in rows for side in row.sides()]
        return sum(len(side.ids) for side in sides) - saved_tokens(len(sides), self.shared_prefixes(sides))

    def computed_tokens(self, row: Example) -> int:
        return len(row.ids) - self._shared(row) if self.is_fast else 2 * max(row.split, len(row.ids) - row.split)

    def row_cost(self, row: Example, tokens: int, shared: int) -> float:
        if not self.is_fast:
            return tokens
        work, length, trained = self._costs.work, len(row.ids), row.trained.tobytes()
        chosen = work(shared, row.split, trained.count(1, 0, row.split))
        return chosen + work(length - tokens, length - row.split, trained.count(1, row.split))

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        sides = [side for row in rows for side in row.sides()]
        stored = [row.reference if isinstance(row, _Pair) else (0.0, 0.0) for row in rows]
        reference = to_device(np.array(stored, np.float64), self._device)

        def reduce(losses: Sequence[Tensor]) -> Loss:
            # [pairs, 2], in fp64: a reward is a small difference of two sums of thousands.
            logps = torch.stack([side.double().sum() for side in losses]).neg().view(-1, 2)
            rewards = self._beta * (logps - reference)
            statistics = dict(zip(Preference.row_statistics, [*logps.T, *rewards.T], strict=True))
            return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum(), statistics

        with self._silenced.applied():
            return self.reduce_token_losses(model, sides, reduce)

    def step_metrics(self, statistics: Statistics, is_evaluation: bool) -> dict[str, float]:
        chosen, rejected = statistics["chosen_reward"], statistics["rejected_reward"]
        metrics = {"margin": chosen - rejected, "accuracy": chosen > rejected, "chosen": chosen, "rejected": rejected}
        return {f"reward_{name}": float(values.mean()) for name, values in metrics.items()}
