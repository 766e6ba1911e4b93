"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from shardtune.averaging.weight_average import WeightAverage
from shardtune.console import say, warn
from shardtune.data.stream import RowStream
from shardtune.distributed.cluster import Cluster, join_cluster
from shardtune.distributed.ledger import has_lost_a_rank
from shardtune.distributed.wrapping import wrap
from shardtune.engine.batch_loader import BatchLoader, Position, Step, derived_seed
from shardtune.engine.budget import Budget, choose_budget
from shardtune.engine.learning_rates import LearningRates
from shardtune.engine.passes import NotFinite, Passes
from shardtune.engine.reference import EVALUATION, TRAINING, StartingNotes
from shardtune.engine.skipping import Skipping
from shardtune.engine.state import TrainerState
from shardtune.engine.timeline import Timeline
from shardtune.errors import BadData, StepFailed, Stopped, TrainingError, UserError
from shardtune.job import watch
from shardtune.objectives.function import LossFunction, MeanOverBatch
from shardtune.objectives.interface import Objective, Row
from shardtune.optim.groups import Group
from shardtune.optim.loss_scale import LossScale
from shardtune.optim.schedule import Monitor
from shardtune.optim.setup import optimizer_and_schedule
from shardtune.options.sharding import resolve_sharding
from shardtune.options.training import TrainOptions

Line = dict[str, Any]


def evaluated(line: Line, prefix: str = "eval_") -> dict[str, float]:
    """An evaluation's loss and other figures, by their bare names. Those of the average have the prefix `eval_swa_`."""
    figures = {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}
    return {
        key: value for key, value in figures.items() if not key.startswith("swa_") and key not in ("rows", "seconds")
    }


def _of_the_average(evaluation: Line) -> Line:
    return {f"eval_swa_{name}": value for name, value in evaluated(evaluation).items()}


class Watcher:
    """Is called on every rank wherever `Trainer.state` can be saved. It ends the run by raising `Stopped`."""

    def after_step(self) -> None:
        pass

    def check(self) -> None:
        """Between the batches of an evaluation."""


class Trainer(Generic[Row]):
    """Trains any module. Every rank must build it and call its methods, with the same data.

    `objective` is an `Objective` over rows, or a function from the model and a loader's batch to its mean loss. Without
    `optimizer` or `groups`, both are built from the options. The model moves to `device`, and its trained weights
    become fp32.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective[Row] | LossFunction,
        rows: Iterable[Row] | Dataset[Row] | RowStream,
        options: TrainOptions,
        *,
        groups: Sequence[Group] | None = None,
        eval_rows: Iterable[Row] | Dataset[Row] = (),
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        monitor: Monitor | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        in_batches = isinstance(rows, DataLoader) or not isinstance(objective, Objective)
        if cluster is None:
            options, cluster = join_cluster(*resolve_sharding(options, in_batches=in_batches))
        self._data, self._eval_data = BatchLoader[Row].pair(rows, eval_rows, options, in_batches, cluster)
        timeline = Timeline.of(options, self._data.steps_per_epoch)
        self._optimizer, self.groups, schedule = optimizer_and_schedule(
            model, options, timeline.total_steps, groups, optimizer, scheduler, scheduler_interval, monitor
        )
        if schedule.monitor == "eval_loss" and self._eval_data.is_empty:
            raise UserError(f"{schedule.name} watches the evaluation loss, and there are no eval_rows.")
        self.total_steps, self.device = timeline.total_steps, cluster.device
        self._model, self._options, self._cluster, self._plan = model, options, cluster, timeline.snapshots
        self._objective = objective if isinstance(objective, Objective) else MeanOverBatch(objective, self.device)
        self._rates = LearningRates(schedule, self.groups, model, options, timeline, cluster)
        self._scale = LossScale.from_deepspeed(cluster.sharding.loss_scaling) if options.dtype == "fp16" else None
        self._at, self._watcher, self._has_run = Position(), Watcher(), False

        self._backend = wrap(model, self._objective, self._optimizer, options.max_grad_norm, cluster)
        self._budget = (
            Budget(0) if in_batches else choose_budget(options.micro_batch_tokens, model, self._objective, cluster)
        )
        self._passes = Passes(model, self._objective, self._backend, self._budget, cluster)
        self._average = WeightAverage(model, self._backend, options, cluster) if self._plan else None
        parts = self._passes, self._at, self._rates, self._scale, self._average
        self.state = TrainerState(model, self._backend, cluster, *parts, is_8bit=options.optim == "adamw_8bit")
        self._skipping = Skipping(self._scale, getattr(options, "skip_bad_rows", False))
        feeds = self._data, self._eval_data
        self._starting = StartingNotes(self._objective, self._passes, *feeds, self.total_steps, self._skipping.is_asked)

    def fit(
        self,
        on_line: Callable[[Line], None] | None = None,
        *,
        on_step: Callable[[Line], None] | None = None,
        before_averaging: Callable[[], None] | None = None,
        watcher: Watcher | None = None,
    ) -> list[Line]:
        """Run every step. Returns the lines of `metrics.jsonl`, which `on_line` also gets as they are made.

        `on_step` gets every step's own line, logged or not. With averaging, the model ends on the average, and
        `before_averaging` is called while it still holds the last iterate.
        """
        if self._has_run:
            raise UserError("This Trainer has already run.")
        self._has_run, self._watcher = True, watcher or self._watcher
        lines: list[Line] = []
        with watch.watching(self._options.ddp_timeout):
            for line in self._run(on_step, before_averaging):
                lines.append(line)
                if on_line:
                    with watch.current().training(False):  # a user's own work may take any time
                        on_line(dict(line))
        return lines

    def can_be_saved_after(self, error: Exception) -> bool:
        """Whether `fit` has ended alike on all ranks, with `state` after a whole step."""
        if has_lost_a_rank(error):
            return False
        is_common = isinstance(error, StepFailed | BadData) or self._cluster.ledger.has_recovered
        return self.state.is_sound and (is_common or self._cluster.world_size == 1)

    def _run(
        self, on_step: Callable[[Line], None] | None, before_averaging: Callable[[], None] | None
    ) -> Iterator[Line]:
        at = self._at
        if not at.steps:
            self._starting.take(lambda: None)
        if self._plan:
            say(f"Averaging the weights at {self._plan.describe()}.")
        # Most checkpoints are saved before their step's evaluation. Any step is the last, if the later rows are gone.
        if at.steps and (not at.is_evaluated or at.steps == self.total_steps):
            yield from self._after_step(at.ends_epoch(self._data.steps_per_epoch), before_averaging)
        elif not at.steps and not self._eval_data.is_empty:
            yield self.evaluate()
        started, steps = time.perf_counter(), islice(self._data.after(at), self.total_steps - at.steps)
        first = [*islice(steps, 1)]  # finding a stream's place again is loading, and no stall
        with watch.current().training():
            for step in chain(first, steps):
                line = self._step(self._starting.prepared(step, TRAINING))
                line |= {
                    "tokens": sum(map(self._objective.length, step.rows)),
                    "seconds": time.perf_counter() - started,
                }
                at.tokens, at.seconds = at.tokens + line["tokens"], at.seconds + line["seconds"]
                if on_step:
                    with watch.current().training(False):
                        on_step(dict(line))
                if at.steps == self.total_steps or at.steps % self._options.logging_steps == 0:
                    yield line | {"tokens": at.tokens, "seconds": at.seconds}
                    at.tokens, at.seconds = 0, 0.0
                self._watcher.after_step()
                with watch.current().training(False):
                    yield from self._after_step(step.ends_epoch, before_averaging)
                started = time.perf_counter()

    def _after_step(self, ends_epoch: bool, before_averaging: Callable[[], None] | None) -> Iterator[Line]:
        """Evaluate if that is due, and move the schedule on. The watcher may end the run until the schedule moves."""
        every, is_last = self._options.eval_steps, self._at.steps == self.total_steps
        by_epoch = ends_epoch and (not every or self._rates.needs_evaluation_each_epoch)
        evaluation: Line = {}
        if not self._eval_data.is_empty and (is_last or by_epoch or (every and self._at.steps % every == 0)):
            evaluation = self._evaluate(self._watcher.check)
            evaluation |= {} if is_last else self._try_average()
            self._rates.after("evaluation", evaluation["eval_loss"])
        if ends_epoch:
            self._rates.after("epoch", evaluation.get("eval_loss"))
        if is_last:
            self.state.is_sound = False  # the schedule has moved on, and the average takes the weights' place
            self._passes.batch_norms.pool()
            evaluation |= self._finish_averaging(before_averaging)
        self._at.is_evaluated = True
        if evaluation:
            yield evaluation

    def _step(self, step: Step[Row]) -> Line:
        """If it raises before the update, the state is still that after the step before."""
        number, per_epoch = self._at.steps + 1, self._data.steps_per_epoch
        torch.manual_seed(derived_seed(self._options.seed, number, self._cluster.rank))
        try:
            count, rates = self._objective.count(step.rows), self._rates.apply(self._optimizer, number, step.epoch)
        except UserError as error:
            raise BadData(str(error)) from None
        if not count > 0:
            raise StepFailed(f"Step {number} has nothing to train on: its objective counts {count}.")
        epoch = number / per_epoch if per_epoch else step.epoch - (not step.ends_epoch)
        line: Line = {"step": number, "epoch": epoch, "loss": None, "grad_norm": None, "lr": rates}
        put_back = self._passes.batch_norms.remember()
        try:
            with self._cluster.traffic.step():
                line |= self._update(step, number, count)
        except NotFinite as error:
            put_back()
            self._skipping.skip_or_raise(error)
        except Exception:
            put_back()
            raise

        self._at.steps, self._at.is_evaluated, self._at.cursor = number, False, step.cursor
        if line["grad_norm"] is None:
            return line | {"skipped": True}
        with self.state.changing():
            self._at.updates += 1
            self._skipping.after_clean_step()
            self._rates.after("step")
            if self._average and self._plan and self._plan.is_due(number, step.epoch, step.ends_epoch):
                self._average.snapshot()
                self._rates.after("snapshot")
        return line | ({"swa_snapshots": self._average.snapshots} if self._average else {})

    def _update(self, step: Step[Row], number: int, count: float) -> Line:
        """Without a `grad_norm` if fp16 overflowed. After `NotFinite`, the next step can be taken."""
        scale = self._scale.value if self._scale else 1.0
        # Each rank's loss is multiplied by the number of ranks, which must not decide whether fp16 overflows.
        rank_scale = scale / self._cluster.world_size if self._scale else 1.0
        try:
            total, notes = self._passes.accumulate(step, count, rank_scale, f"at step {number}")
        except NotFinite:
            self._backend.discard()
            raise
        with self.state.changing():
            norm = self._backend.step(rank_scale)
        if not (norm or self._at.updates or any(self._cluster.gather(self._passes.had_a_graph))):
            raise TrainingError(f"The loss of step {number} depends on no trained weight.")
        if not math.isfinite(norm) and not self._skipping.absorbs_overflow():
            places = self._passes.places(step, range(len(step.rows)))
            raise NotFinite(f"The gradient is not finite at step {number}. Its rows:\n  {places}")
        self._rates.note_loss(total, count)
        line: Line = {"loss": total / count, "grad_norm": norm if math.isfinite(norm) else None}
        return line | self._objective._figures(notes, False) | ({"loss_scale": scale} if self._scale else {})

    def _try_average(self) -> Line:
        """Evaluate the average so far, and leave no trace."""
        if not (self._average and self._average.snapshots) or (self._passes.batch_norms and self._data.is_stream):
            return {}
        with self.state.changing(), self._passes.batch_norms.restored(), self._average.on_trial():
            self._recompute_statistics()
            try:
                return _of_the_average(self._evaluate(self._watcher.check))
            except (Stopped, StepFailed) as error:
                stop = error
        raise stop  # only now that the live weights are back

    def _finish_averaging(self, before_averaging: Callable[[], None] | None) -> Line:
        if not self._average:
            return {}
        if not self._average.snapshots:
            warn("Every step that was due for a snapshot was skipped, so the result is the last iterate.")
            return {"step": self._at.steps, "swa_snapshots": 0}
        if before_averaging:
            before_averaging()
        self._average.move_in()
        self._recompute_statistics()
        self._average.require_same_on_all_ranks()
        say(self._average.describe())
        evaluation = {} if self._eval_data.is_empty else _of_the_average(self.evaluate())
        return {"step": self._at.steps, **self._average.report(), **evaluation}

    def _recompute_statistics(self) -> None:
        if self._passes.batch_norms:
            # A stream of unknown length may have no end.
            steps = islice(self._data.epoch(1), None if self._data.steps_per_epoch else self.total_steps)
            self._passes.recompute_statistics(self._starting.prepared(step, TRAINING) for step in steps)

    @property
    def skipped_steps(self) -> int:
        """The steps that made no update because their fp16 gradient overflowed, or with `skip_bad_rows`."""
        return self._at.steps - self._at.updates

    def evaluate(self) -> Line:
        """The mean loss of `eval_rows`, each counted once."""
        if self._eval_data.is_empty:
            raise UserError("There are no eval_rows to evaluate.")
        return self._evaluate(lambda: None)

    def _evaluate(self, check: Callable[[], None]) -> Line:
        def steps() -> Iterator[Step[Row]]:
            for step in self._eval_data.epoch(1):
                check()
                yield self._starting.prepared(step, EVALUATION)

        started = time.perf_counter()
        with watch.current().training(False):
            loss, notes = self._passes.mean_loss(steps(), f"in the evaluation after step {self._at.steps}")
        return {
            "step": self._at.steps,
            "eval_loss": loss,
            **{f"eval_{name}": value for name, value in self._objective._figures(notes, True).items()},
            "eval_rows": len(notes),
            "eval_seconds": time.perf_counter() - started,
        }

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 copies of the trained weights by name, on the first rank's CPU. Other ranks get an empty dict."""
        weights = {}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                whole = self._backend.whole(parameter)
                if self._cluster.is_first:
                    weights[name] = whole.cpu()
        return weights
