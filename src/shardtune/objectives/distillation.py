"""Knowledge distillation: at each trained token, match a frozen teacher's distribution of the next token."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardtune.console import say
from shardtune.data.table import Example
from shardtune.model.fast.chunked_loss import Transform
from shardtune.model.fast.token_split import SequenceGroup
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.interface import Loss, Statistics
from shardtune.options.losses import TeacherOptions


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


def _jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    middle = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, middle) + _kl(teacher, middle)) / 2


# From the student's and the teacher's log-probabilities [positions, vocabulary].
_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "forward_kl": lambda student, teacher: _kl(teacher, student),
    "reverse_kl": _kl,
    "jsd": _jensen_shannon,
}


class Distillation(CausalLM):
    """A micro-batch must suit both models. Each has the fast path that is proved for it."""

    row_statistics = ("divergence", "cross_entropy", "trained_tokens")

    def __init__(
        self, model: Any, teacher: Any, device: torch.device, options: TeacherOptions, fast_path: bool = True
    ) -> None:
        super().__init__(model, device, fast_path)
        say("For the teacher:")
        self._teacher = other = CausalLM(teacher, device, fast_path, shares_prefixes=self._shares_prefixes)
        self._options, self.frozen_models = options, [teacher]
        self._shares_prefixes = other._shares_prefixes
        self._longest_shared = other._longest_shared = min(self._longest_shared, other._longest_shared)
        self._runs_same_modules &= other._runs_same_modules
        # Models of one family fill up their embeddings to different sizes, with rows that no token has.
        self._words = min(self.vocabulary, other.vocabulary)

    def footprint(self, lengths: Sequence[int]) -> float:
        return max(super().footprint(lengths), self._teacher.footprint(lengths))

    def prefetch(self, batches: Sequence[Sequence[Example]]) -> None:
        super().prefetch(batches)
        self._teacher.prefetch(batches)

    def bytes_per_token(self) -> float | None:
        own, other = super().bytes_per_token(), self._teacher
        return own + other._bytes_without_gradient() if own and other._decoder.chunks_the_loss else None

    def why_unsplittable(self) -> str | None:
        why = self._teacher.why_unsplittable()
        return f"that cannot be done for its teacher: {why}" if why else super().why_unsplittable()

    def split_tokens(self, group: SequenceGroup) -> None:
        super().split_tokens(group)
        self._teacher.split_tokens(group)

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Loss:
        options, inputs, images = self._options, self._inputs(rows), [row.images for row in rows]

        def softened(logits: Tensor) -> Tensor:
            return (logits[:, : self._words].float() / options.distill_temperature).log_softmax(1)

        def learn_from(teacher: Transform) -> tuple[Tensor, Tensor]:
            def criterion(logits: Tensor, targets: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
                with torch.no_grad():
                    wanted = softened(teacher(positions))
                divergence = _DIVERGENCES[options.distill_loss](softened(logits), wanted)
                with torch.set_grad_enabled(logits.requires_grad and options.distill_ce_weight > 0):
                    entropy = functional.cross_entropy(logits.float(), targets, reduction="none")
                statistics = torch.stack([divergence, entropy, torch.ones_like(entropy)], 1)
                return divergence.lerp(entropy, options.distill_ce_weight), statistics

            return self._decoder.loss_by(*inputs, criterion, len(Distillation.row_statistics), images)

        total, by_token = self._teacher._decoder.lend_logits(*inputs, learn_from, images)
        by_row = torch.stack([own.sum(0) for own in by_token.split([*map(len, inputs[2])])])
        return total, dict(zip(Distillation.row_statistics, by_row.T, strict=True))

    def step_metrics(self, statistics: Statistics, is_evaluation: bool) -> dict[str, float]:
        tokens = statistics["trained_tokens"].sum()
        return {name: float(statistics[name].sum() / tokens) for name in ("divergence", "cross_entropy")}
