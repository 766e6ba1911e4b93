"""Moving the schedule along: when it advances, on which metric, and its swap for SWA's anneal."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardtune.console import say, warn
from shardtune.distributed.cluster import Cluster
from shardtune.engine.timeline import Timeline
from shardtune.errors import UserError
from shardtune.optim.groups import Group
from shardtune.optim.schedule import Anneal, Interval, Schedule, anneal_targets
from shardtune.options.training import TrainOptions


def warn_of_the_anneal(schedule: Schedule, groups: Sequence[Group], options: TrainOptions, timeline: Timeline) -> None:
    if options.swa_lrs is None or not (plan := timeline.snapshots):
        return
    if plan.first_epoch is not None and schedule.interval == "step" and not schedule.name.startswith("constant"):
        warn(
            f"The {schedule.name} schedule changes the learning rate at every step, and the anneal that replaces it "
            "only once an epoch. For a finer one, use swa_start and swa_every."
        )
    if options.swa_anneal >= plan.count:
        effect = "the learning rate never reaches swa_lrs" if plan.count > 1 else "swa_lrs has no effect"
        warn(f"swa_anneal is {options.swa_anneal} and the run ends with snapshot {plan.count}, so {effect}.")
    is_flattened = not any("multiplier" in group for group in groups) and len({g["lr"] for g in groups}) > 1
    if isinstance(options.swa_lrs, float) and is_flattened:
        warn(
            "The groups' learning rates differ, and a single swa_lrs makes them equal. List one for each group instead."
        )


class LearningRates:
    """Every rank must make each call."""

    def __init__(
        self,
        schedule: Schedule,
        groups: Sequence[Group],
        model: nn.Module,
        options: TrainOptions,
        timeline: Timeline,
        cluster: Cluster,
    ) -> None:
        self._schedule, self._names = schedule, [group["name"] for group in groups]
        self._model, self._options, self._plan, self._cluster = model, options, timeline.snapshots, cluster
        self._targets = None if options.swa_lrs is None else anneal_targets(options.swa_lrs, groups)
        self._loss = [0.0, 0.0]  # the sum and the count, since the schedule last advanced
        warn_of_the_anneal(schedule, groups, options, timeline)

    def apply(self, optimizer: Any, step: int, epoch: int) -> dict[str, float]:
        """Set the learning rates of this step. Returns them by group."""
        begun = self._plan and self._plan.has_begun(step, epoch)
        if self._targets and begun and not isinstance(self._schedule, Anneal):
            starts = self._schedule.rates()
            if self._options.swa_anneal and not any(starts):
                raise UserError(
                    f"The learning rate is 0 at step {step}, where the anneal to swa_lrs starts, so nothing would be "
                    "trained before the first snapshot. Start averaging at another point, or set swa_anneal to 0."
                )
            anneal = Anneal(starts, self._targets, self._options)
            say(f"At step {step}, the {self._schedule.name} schedule is swapped for {anneal.name}.")
            self._schedule = anneal
        rates = dict(zip(self._names, self._schedule.rates(), strict=True))
        for group in optimizer.param_groups:
            group["lr"] = rates.get(group["name"], group["lr"])  # an empty group has no rate of ours
        return rates

    def state_dict(self) -> dict[str, Any]:
        schedule = self._schedule
        starts = dict(zip(self._names, schedule.starts, strict=True)) if isinstance(schedule, Anneal) else None
        return {"anneal_from": starts, "schedule": schedule.state_dict(), "loss": self._loss}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if self._targets and (starts := stored["anneal_from"]):
            self._schedule = Anneal([starts[name] for name in self._names], self._targets, self._options)
        self._schedule.load_state_dict(stored["schedule"])
        self._loss = stored["loss"]

    def note_loss(self, total: float, count: float) -> None:
        self._loss = [self._loss[0] + total, self._loss[1] + count]

    @property
    def needs_evaluation_each_epoch(self) -> bool:
        return self._schedule.interval == "epoch" and self._schedule.monitor == "eval_loss"

    def after(self, event: Interval, eval_loss: float | None = None) -> None:
        """Advance the schedule, if this is what it waits for."""
        if event != self._schedule.interval:
            return
        monitor, metric = self._schedule.monitor, None
        if monitor is not None:
            if callable(monitor):
                with torch.no_grad():
                    own = float(monitor(self._model.eval()))
            else:
                own = self._loss[0] / self._loss[1] if monitor == "loss" or eval_loss is None else eval_loss
            # From the same list in the same order, so that every rank makes the same decision.
            metric = sum(self._cluster.gather(own)) / self._cluster.world_size
        self._schedule.advance(metric)
        self._loss = [0.0, 0.0]
