"""Kahneman-Tversky Optimization (Ethayarajh et al., 2024), on answers that are each labelled good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.formats.feedback import GOOD
from shardtune.data.table import Example
from shardtune.model.noise import without_noise
from shardtune.model.transfers import to_device
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.interface import Loss, Statistics
from shardtune.objectives.tokens import unwrapped
from shardtune.options.losses import FeedbackOptions
from shardtune.packing.images import between_images


@dataclass(frozen=True, slots=True)
class _Judged(Example):
    reference: float = 0.0  # its log-probability of the answer
    kl: float = 0.0  # of the row's step


class Kto(CausalLM):
    """A row's loss is weight x sigmoid(+-beta x (KL - its log-ratio)). The KL gets no gradient."""

    row_statistics = ("logp", "reward", "is_good", "kl")
    needs_reference = needs_probes = True

    def __init__(
        self, model: Any, device: torch.device, options: FeedbackOptions, cutoff_len: int, fast_path: bool = True
    ) -> None:
        self._silenced = without_noise(unwrapped(model))
        super().__init__(model, device, fast_path, shares_prefixes=True)
        self._options, self._cutoff = options, cutoff_len

    def count(self, rows: Sequence[Example]) -> float:
        return len(rows)

    def prepare_row(self, row: Example, epoch: int, reference: Mapping[str, float]) -> Example:
        own = row.ids, row.trained, row.place, row.label
        return _Judged(*own, fields=row.fields, images=row.images, reference=reference["logp"])

    def probes(self, rows: Sequence[Example]) -> Sequence[Example]:
        """Each prompt with the answer of the nearest row before it that has another prompt, going round the step."""
        starts = [int(row.trained.argmax()) for row in rows]
        prompts = [row.keys[:start].tobytes() for row, start in zip(rows, starts, strict=True)]
        asked = [between_images(row.ids, row.images, start)[1] for row, start in zip(rows, starts, strict=True)]
        found = []
        for own, row in enumerate(rows if len({*prompts}) > 1 else ()):
            other = next(own - back for back in range(len(rows)) if prompts[own - back] != prompts[own])
            prompt, answer = slice(starts[own]), slice(starts[other], starts[other] + self._cutoff - starts[own])
            ids = np.concatenate([row.ids[prompt], rows[other].ids[answer]])
            trained = np.concatenate([row.trained[prompt], rows[other].trained[answer]])
            length, images = between_images(ids, asked[own] + rows[other].images[len(asked[other]) :])
            found.append(Example(ids[:length], trained[:length], row.place, images=images))
        return found

    def prepare_step(self, rows: Sequence[Any], probed: Statistics, reference: Statistics) -> Sequence[Example]:
        kl = float(np.maximum((probed["logp"] - reference["logp"]).mean(), 0))
        return [replace(row, kl=kl) for row in rows]

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        known = [(getattr(row, "reference", 0), getattr(row, "kl", 0), row.label == GOOD) for row in rows]
        options, (reference, kl, good) = self._options, to_device(np.array(known, np.float64), self._device).T

        def reduce(losses: Sequence[Tensor]) -> Loss:
            logps = -torch.stack([own.double().sum() for own in losses])  # in fp64, as a reward is a small difference
            surplus = options.beta * (logps - reference - kl)
            of_good = options.kto_chosen_weight * (-surplus).sigmoid()
            of_good = of_good + options.pref_ftx * torch.stack([own.mean() for own in losses])
            each = torch.where(good > 0, of_good, options.kto_rejected_weight * surplus.sigmoid())
            return each.sum(), {"logp": logps, "reward": options.beta * (logps - reference), "is_good": good, "kl": kl}

        with self._silenced.applied():
            return self.reduce_token_losses(model, rows, reduce)

    def step_metrics(self, statistics: Statistics, is_evaluation: bool) -> dict[str, float]:
        """A step may have only one label, and then lacks the other's reward and the margin."""
        is_good = statistics["is_good"] > 0
        sides = {"reward_chosen": statistics["reward"][is_good], "reward_rejected": statistics["reward"][~is_good]}
        means = {name: float(rewards.mean()) for name, rewards in sides.items() if len(rewards)}
        margin = {"reward_margin": means["reward_chosen"] - means["reward_rejected"]} if len(means) == 2 else {}
        return margin | means | {"kl": float(statistics["kl"].mean())}
