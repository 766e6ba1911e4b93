"""Preferring the chosen answer of each pair: DPO, and the losses that were derived from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from shardtune.data.table import Example
from shardtune.model.noise import without_noise
from shardtune.model.transfers import to_device
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.interface import Loss
from shardtune.objectives.pairs import Pairs, sides_of
from shardtune.objectives.tokens import unwrapped
from shardtune.options.losses import PreferenceOptions

_NEARLY_CERTAIN = -1e-12  # as a log-probability. At 0 the odds would be infinite.


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _logistic(margins: Tensor, smoothing: float) -> Tensor:
    """`smoothing` is the chance that a pair is the wrong way round (Mitchell, 2023)."""
    return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)


def _sigmoid(sums: Tensor, means: Tensor, options: PreferenceOptions) -> Tensor:
    """Rafailov et al., 2023"""
    return _logistic(options.beta * _margin(sums), options.dpo_label_smoothing)


def _hinge(sums: Tensor, means: Tensor, options: PreferenceOptions) -> Tensor:
    """Liu et al., 2023"""
    return (1 - options.beta * _margin(sums)).relu()


def _ipo(sums: Tensor, means: Tensor, options: PreferenceOptions) -> Tensor:
    """Azar et al., 2023"""
    return (_margin(means) - 1 / (2 * options.beta)) ** 2


def _orpo(sums: Tensor, means: Tensor, options: PreferenceOptions) -> Tensor:
    """Hong et al., 2024"""
    log_odds = means - (-means.clamp_max(_NEARLY_CERTAIN).expm1()).log()
    return -means[:, 0] - options.beta * logsigmoid(_margin(log_odds))


def _simpo(sums: Tensor, means: Tensor, options: PreferenceOptions) -> Tensor:
    """Meng et al., 2024"""
    return _logistic(options.beta * _margin(means) - options.simpo_gamma, options.dpo_label_smoothing)


# Each pair's loss, from the sums and the means of its answers' log-probabilities [pairs, 2], less any reference's.
_LOSSES: dict[str, Callable[[Tensor, Tensor, PreferenceOptions], Tensor]] = {
    "sigmoid": _sigmoid,
    "hinge": _hinge,
    "ipo": _ipo,
    "orpo": _orpo,
    "simpo": _simpo,
}


@dataclass(frozen=True, slots=True)
class _Pair(Example):
    reference: tuple[float, float] = 0.0, 0.0  # its log-probabilities of the two answers


class Preference(Pairs, CausalLM):
    row_statistics = ("chosen_logp", "rejected_logp", "chosen_reward", "rejected_reward")

    def __init__(self, model: Any, device: torch.device, beta: float, fast_path: bool = True, **others: Any) -> None:
        options = PreferenceOptions(beta=beta, **others)
        self._silenced = without_noise(unwrapped(model))
        super().__init__(model, device, fast_path, shares_prefixes=True)
        self._options, self.needs_reference = options, options.has_reference

    def prepare_row(self, row: Example, epoch: int, reference: Mapping[str, float]) -> Example:
        if not reference:
            return row
        logps = reference["chosen_logp"], reference["rejected_logp"]
        return _Pair(
            row.ids, row.trained, row.place, None, None, row.split, row.fields, images=row.images, reference=logps
        )

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        options, stored = self._options, [row.reference if isinstance(row, _Pair) else (0.0, 0.0) for row in rows]
        reference = to_device(np.array(stored, np.float64), self._device)

        def reduce(losses: Sequence[Tensor]) -> Loss:
            # [pairs, 2], in fp64: a reward is a small difference of two sums of thousands.
            logps = torch.stack([side.double().sum() for side in losses]).neg().view(-1, 2)
            lengths = to_device(np.array([*map(len, losses)]).reshape(-1, 2), self._device)
            means = (sums := logps - reference) / lengths
            each = _LOSSES[options.pref_loss](sums, means, options) - options.pref_ftx * logps[:, 0] / lengths[:, 0]
            rewards = options.beta * (sums if self.needs_reference else means)
            return each.sum(), dict(zip(Preference.row_statistics, [*logps.T, *rewards.T], strict=True))

        with self._silenced.applied():
            return self.reduce_token_losses(model, sides_of(rows), reduce)
