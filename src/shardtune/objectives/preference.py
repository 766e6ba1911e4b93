"""Direct Preference Optimization (Rafailov et al., 2023), against the model as the run started."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shardtune.console import say
from shardtune.data.table import Example
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.interface import Notes
from shardtune.objectives.noise import own_noise, silenced
from shardtune.objectives.tokens import unwrapped
from shardtune.packing.prefixes import Prefix, common_start


@dataclass(frozen=True, slots=True)
class _Pair(Example):
    reference: tuple[float, float] = 0.0, 0.0  # the starting model's log-probabilities of its two answers


class Preference(CausalLM):
    """A pair's notes are the log-probabilities of the chosen and the rejected answer, then their rewards."""

    _note_size, _needs_starting_notes = 4, True

    def __init__(self, model: Any, device: torch.device, beta: float, fast_path: bool = True) -> None:
        base = unwrapped(model)
        if noise := own_noise(base):
            say(f"The model trains without its {noise}, since the reference has none.")
        self._silenced = silenced(base)
        super().__init__(base, device, fast_path, shares_prefixes=False)
        self._beta = beta

    def count(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def _prepared(self, row: Example, epoch: int, starting_notes: Notes | None) -> Example:
        assert starting_notes is not None
        chosen, rejected = starting_notes[:2].tolist()
        return _Pair(row.ids, row.trained, row.place, split=row.split, reference=(chosen, rejected))

    def _shared(self, row: Example) -> int:
        """The tokens that are computed once for both answers. Each keeps one of its own."""
        return common_start(row.ids[: row.split - 1], row.ids[row.split : -1]) if self.is_fast else 0

    def _size(self, row: Example) -> int:
        return len(row.ids) - self._shared(row) if self.is_fast else 2 * max(row.split, len(row.ids) - row.split)

    def _work(self, row: Example, start: int) -> float:
        if not self.is_fast:
            return self._size(row)
        chosen, rejected = row.sides()
        return super()._work(chosen, 0) + super()._work(rejected, self._shared(row))

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Tensor:
        sides = [side for row in rows for side in row.sides()]
        prefixes = [Prefix(size, (2 * n, 2 * n + 1)) for n, size in enumerate(map(self._shared, rows)) if size]
        counts = [int(np.count_nonzero(side.trained)) for side in sides]
        stored = [row.reference if isinstance(row, _Pair) else (0.0, 0.0) for row in rows]
        reference = torch.tensor(stored, dtype=torch.float64, device=self._device)

        def reduce(losses: Tensor) -> Tensor:
            # In fp64: a reward is a small difference of two sums of thousands.
            sums = torch.stack([part.sum() for part in losses.double().split(counts)]).neg().view(-1, 2)
            rewards = self._beta * (sums - reference)
            self._notes = torch.cat([sums, rewards], dim=1).detach()
            return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum().float()

        with self._silenced.applied():
            return self._reduced(model, sides, prefixes, reduce)

    def _figures(self, notes: Notes, is_evaluation: bool) -> dict[str, float]:
        chosen, rejected = notes[:, 2], notes[:, 3]
        figures = {"margin": chosen - rejected, "accuracy": chosen > rejected, "chosen": chosen, "rejected": rejected}
        return {f"reward_{name}": float(values.mean()) for name, values in figures.items()}
