"""The one training loop."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.data.plan import StepOrder, plan_step
from shardtune.engine.backend import Backend, PlainBackend, SummedLoss
from shardtune.engine.cluster import Cluster, join_cluster
from shardtune.errors import TrainingError, UserError, some_of
from shardtune.objectives.interface import Objective, Row
from shardtune.optim.groups import Group, parameter_groups
from shardtune.optim.loss_scale import LossScale
from shardtune.optim.optimizers import build_optimizer, complete_groups
from shardtune.optim.schedule import rate_factor
from shardtune.options.sharding import resolve_sharding
from shardtune.options.training import TrainOptions

Line = dict[str, Any]


class Trainer(Generic[Row]):
    """Trains any module on an objective. Every rank must build it and call its methods, with the same rows.

    Without `groups`, they are built from the options. The model moves to `device`, and its trained weights become fp32.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective[Row],
        rows: Sequence[Row],
        options: TrainOptions,
        *,
        groups: Sequence[Group] | None = None,
        eval_rows: Sequence[Row] = (),
        cluster: Cluster | None = None,
    ) -> None:
        if not len(rows):
            raise UserError("There are no rows to train on.")
        if cluster is None:
            options, cluster = join_cluster(*resolve_sharding(options))
        if groups is None:
            multipliers: dict[str, Any] = options.model_dump(include={"lorap_lr_ratio", "lr_multipliers"})
            groups = parameter_groups(model, options.learning_rate, options.weight_decay, **multipliers)
        assert options.global_batch_size is not None
        self._order = StepOrder(len(rows), options.global_batch_size, options.seed, options.shuffle)
        self.total_steps = options.max_steps or self._order.steps_in(options.num_train_epochs)
        self.groups = complete_groups(model, groups, options)
        self.device = cluster.device
        self._model, self._objective, self._options, self._cluster = model, objective, options, cluster
        self._rows, self._eval_rows = rows, eval_rows
        self._factor = rate_factor(options, self.total_steps)
        self._scale = LossScale.from_deepspeed(cluster.sharding.loss_scaling) if options.dtype == "fp16" else None
        self._steps = self._updates = 0  # they differ by the steps that fp16 skipped

        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                if hasattr(parameter, "ds_id"):
                    raise UserError("Weights that are trained under ZeRO-3 must load in fp32. Use dtype fp32.")
                parameter.data = parameter.data.float()
        if cluster.sharding.stage < 3:  # ZeRO-3 moves each shard by itself
            model.to(self.device)
        self._optimizer = build_optimizer(self.groups, options.optim)
        self._backend = _wrap(SummedLoss(model, objective, cluster), self._optimizer, options.max_grad_norm, cluster)

    def fit(self, on_line: Callable[[Line], None] | None = None) -> list[Line]:
        """Run every step. Returns the lines of `metrics.jsonl`, which `on_line` also gets as they are made."""
        if self._steps:
            raise UserError("This Trainer has already run.")
        lines: list[Line] = []

        def log(line: Line) -> None:
            lines.append(line)
            if on_line:
                on_line(dict(line))

        eval_steps = self._options.eval_steps or self._order.steps_per_epoch
        if len(self._eval_rows):
            log(self.evaluate())
        tokens, seconds = 0, 0.0
        for indices in self._order:
            started = time.perf_counter()
            line = self._step(indices)
            tokens += sum(self._objective.length(self._rows[index]) for index in indices)
            seconds += time.perf_counter() - started
            is_last = self._steps == self.total_steps
            if is_last or self._steps % self._options.logging_steps == 0:
                log(line | {"tokens": tokens, "seconds": seconds})
                tokens, seconds = 0, 0.0
            if len(self._eval_rows) and (is_last or self._steps % eval_steps == 0):
                log(self.evaluate())
            if is_last:
                break
        return lines

    def _step(self, indices: list[int]) -> Line:
        self._steps += 1
        self._model.train()
        torch.manual_seed(
            int(np.random.SeedSequence([self._options.seed, self._steps, self._cluster.rank]).generate_state(1)[0])
        )
        factor = self._factor(self._updates)
        rates = {group["name"]: group["lr"] * factor for group in self.groups}
        for group in self._optimizer.param_groups:
            group["lr"] = rates[group["name"]]

        rows = [self._rows[index] for index in indices]
        count = self._objective.count(rows)
        if not count > 0:
            raise TrainingError(f"Step {self._steps} has nothing to train on: its objective counts {count}.")
        scale = self._scale.value if self._scale else 1.0
        weight = self._cluster.world_size / count  # the backends average over ranks, where a sum is wanted
        total = self._summed_loss(
            self._rows,
            indices,
            lambda batch, counts, is_last: self._backend.accumulate(batch, weight * counts, scale, is_last),
            f"at step {self._steps}",
        )

        norm = self._backend.step(scale)
        line: Line = {"step": self._steps, "epoch": self._steps / self._order.steps_per_epoch, "loss": total / count}
        line |= {"grad_norm": norm, "lr": rates, **({"loss_scale": scale} if self._scale else {})}
        if math.isfinite(norm):
            self._updates += 1
            if self._scale:
                self._scale.after_clean_step()
            return line
        if self._scale and self._scale.after_overflow():
            return line | {"grad_norm": None, "skipped": True}
        raise TrainingError(
            f"The gradient is not finite at step {self._steps}. Its rows:\n  {self._places(self._rows, indices)}"
        )

    @property
    def skipped_steps(self) -> int:
        """The steps that made no update because their fp16 gradient overflowed."""
        return self._steps - self._updates

    def evaluate(self) -> Line:
        """The mean loss of `eval_rows`, each counted once."""
        rows = self._eval_rows
        if not len(rows):
            raise UserError("There are no eval_rows to evaluate.")
        started = time.perf_counter()
        self._model.eval()
        total = count = 0.0
        for start in range(0, len(rows), self._order.batch_size):
            indices = list(range(start, min(start + self._order.batch_size, len(rows))))
            total += self._summed_loss(
                rows,
                indices,
                lambda batch, *_: self._backend.loss(batch),
                f"in the evaluation after step {self._steps}",
            )
            count += self._objective.count([rows[index] for index in indices])
        return {
            "step": self._steps,
            "eval_loss": total / count,
            "eval_rows": len(rows),
            "eval_seconds": time.perf_counter() - started,
        }

    def _summed_loss(
        self, rows: Sequence[Row], indices: list[int], run: Callable[[list[Row], bool, bool], Tensor], when: str
    ) -> float:
        """Deal the rows out, call `run(micro-batch, whether it counts, whether it is the last)`, and sum over ranks."""
        lengths = [self._objective.length(rows[index]) for index in indices]
        plan = plan_step(lengths, self._cluster.world_size, self._options.micro_batch_tokens, self._objective.footprint)
        batches = [[indices[position] for position in batch] for batch in plan[self._cluster.rank]]
        # A rank with nothing to do must still take part in every collective, so it runs a row that does not count.
        stand_in = [indices[lengths.index(min(lengths))]]
        losses = torch.zeros(len(batches), dtype=torch.float64, device=self.device)
        for number, batch in enumerate(batches):
            loss = run([rows[index] for index in batch or stand_in], bool(batch), number == len(batches) - 1)
            if batch:
                losses[number] = loss
        total = self._cluster.sum(losses.sum()).item()
        if not math.isfinite(total):
            mine = [
                index for batch, loss in zip(batches, losses, strict=True) if not loss.isfinite() for index in batch
            ]
            suspects = sorted(index for found in self._cluster.gather(mine) for index in found)
            raise TrainingError(
                f"The loss is {total} {when}, from these rows:\n  {self._places(rows, self._culprits(rows, suspects))}"
            )
        return total

    def _culprits(self, rows: Sequence[Row], suspects: list[int]) -> list[int]:
        """The suspects whose loss is not finite on its own; all of them if none is."""
        self._model.eval()
        return [index for index in suspects if not self._backend.loss([rows[index]]).isfinite()] or suspects

    def _places(self, rows: Sequence[Row], indices: list[int]) -> str:
        return some_of((self._objective.place(rows[index]) or f"rows[{index}]" for index in indices), 32, "\n  ")

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 copies of the trained weights by name, on the first rank's CPU. Other ranks get an empty dict."""
        weights = {}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                whole = self._backend.whole(parameter)
                if self._cluster.is_first:
                    weights[name] = whole.cpu()
        return weights


def _wrap(module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> Backend:
    if not cluster.sharding.stage:
        return PlainBackend(module, optimizer, max_norm, cluster)
    from shardtune.engine.zero import ZeroBackend

    return ZeroBackend(module, optimizer, max_norm, cluster.sharding)
