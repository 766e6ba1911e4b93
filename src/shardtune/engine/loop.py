"""The training loop. It takes steps, and tells its callbacks: evaluating, logging and saving are theirs."""

import json
import math
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Generic

import torch
from torch import Tensor, nn

from shardtune.distributed.cluster import Cluster
from shardtune.distributed.ledger import has_lost_a_rank
from shardtune.engine.batch_loader import BatchLoader, Step, StreamLoader, derived_seed
from shardtune.engine.callback import Callback, Metrics
from shardtune.engine.evaluating import mean_losses
from shardtune.engine.passes import NotFinite, Passes
from shardtune.engine.reference import EVALUATION, TRAINING, Reference
from shardtune.engine.skipping import Skipping
from shardtune.engine.state import TrainerState
from shardtune.errors import BadData, StepFailed, TrainingError, UserError
from shardtune.job import watch
from shardtune.objectives.interface import Row
from shardtune.options.training import TrainOptions

_OWN_METRICS = {"step", "epoch", "loss", "grad_norm", "lr", "tokens", "seconds", "rows", "skipped", "loss_scale"}


class Loop(Generic[Row]):
    """Every rank must make each call."""

    def __init__(
        self,
        state: TrainerState,
        train_data: BatchLoader[Row] | StreamLoader,
        eval_data: BatchLoader[Row],
        total_steps: int,
        options: TrainOptions,
    ) -> None:
        self.state, self.train_data, self.eval_data, self.total_steps = state, train_data, eval_data, total_steps
        self.options = options
        self.model: nn.Module = state.model
        self.cluster: Cluster = state.cluster
        self.device, self.is_first_rank = state.cluster.device, state.cluster.is_first
        self.callbacks: list[Callback] = []
        self.eval_sets: dict[str, range] = {}  # the numbers of the eval_rows that are also measured on their own
        # More metrics for each evaluation. Each gets what to call between its batches.
        self.scorers: list[Callable[[Callable[[], None]], dict[str, float]]] = []
        self.history: list[Metrics] = []
        self.first_step = 0  # the steps that had been taken when this launch began
        self.stop_requested = False  # on this rank
        self.is_ending = False  # on all ranks: no step is to follow
        self.held_error: Exception | None = None  # of a user's callback, for the last callback to raise
        self._user_callbacks: list[Callback] = []
        self._is_scheduled = False
        self._passes: Passes[Row] = state.passes
        self._objective, self._backend, self._at = state.passes.objective, state.backend, state.position
        self._skipping = Skipping(state.scale, getattr(options, "skip_bad_rows", False))
        self.reference = Reference(self._passes, train_data, eval_data, total_steps, self._skipping.is_asked)

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self._at.steps

    @property
    def skipped_steps(self) -> int:
        """The steps that made no update because their fp16 gradient overflowed, or with `skip_bad_rows`."""
        return self._at.steps - self._at.updates

    @property
    def comparable(self) -> list[Metrics]:
        """The records since the evaluation data last changed."""
        return [line for line in self.history if line["step"] >= self._at.compared_from]

    def stop(self) -> None:
        """End the run after this step, as if it were the last. It is enough that one rank asks."""
        self.stop_requested = True

    def log(self, line: Metrics) -> None:
        """Add a record to the metrics. Tensors become numbers, and what is not finite becomes None."""
        text = json.dumps({"step": self.step} | line, default=lambda array: array.tolist())
        self.history.append(json.loads(text, parse_constant=lambda _: None))
        self.notify("on_log", dict(self.history[-1]))

    def notify(self, event: str, *arguments: Any) -> None:
        with watch.current().training(False):  # a callback may take any time, and that is no stall
            for callback in self.callbacks:
                try:
                    getattr(callback, event)(self, *arguments)
                except Exception as error:
                    if callback not in self._user_callbacks or not self.can_be_saved_after(error):
                        raise
                    # A checkpoint will follow, and must not hold an event that only some callbacks have seen.
                    self.held_error = self.held_error or error

    def _run(self) -> None:
        at, self.first_step = self._at, self.step
        at.fit_to(self.train_data.steps_per_epoch)
        if not at.steps:
            self.reference.compute()
        self.notify("on_start")
        remaining = 0 if self.is_ending else self.total_steps - at.steps
        started, steps = time.perf_counter(), islice(self.train_data.after(at), remaining)
        first = [*islice(steps, 1)]  # finding a stream's place again is loading, and no stall
        with watch.current().training():
            for step in chain(first, steps):
                line = self._step(self.reference.prepared(step, TRAINING))
                line |= {
                    "tokens": sum(map(self._objective.length, step.rows)),
                    "seconds": time.perf_counter() - started,
                }
                at.tokens, at.seconds = at.tokens + line["tokens"], at.seconds + line["seconds"]
                self.notify("on_step", line)
                if self.is_ending:
                    break
                started = time.perf_counter()
        self.is_ending = True
        self.notify("on_last_step")
        self.state.is_sound = False  # the schedule has moved on, and an average may take the weights' place
        self._passes.batch_norms.pool()
        self.notify("on_end")

    def _step(self, step: Step[Row]) -> Metrics:
        """If it raises before the update, the state is still that after the step before."""
        number, per_epoch = self._at.steps + 1, self.train_data.steps_per_epoch
        torch.manual_seed(derived_seed(self.options.seed, number, self.cluster.data_rank))
        try:
            count, rates = (
                self._objective.count(step.rows),
                self.state.rates.apply(self.state.optimizer, number, step.epoch),
            )
        except UserError as error:
            raise BadData(str(error)) from None
        if not count > 0:
            raise StepFailed(f"Step {number} has nothing to train on: its objective counts {count}.")
        epoch = number / per_epoch if per_epoch else step.epoch - (not step.ends_epoch)
        line: Metrics = {"step": number, "epoch": epoch, "loss": None, "grad_norm": None, "lr": rates}
        put_back = self._passes.batch_norms.remember()
        try:
            with self.cluster.traffic.step():
                line |= self._update(step, number, count)
        except NotFinite as error:
            put_back()
            self._skipping.skip_or_raise(error)
        except Exception:
            put_back()
            raise

        at = self._at
        at.steps, at.epoch, at.ends_epoch, at.cursor = number, step.epoch, step.ends_epoch, step.cursor
        at.is_evaluated, at.spared_tokens = False, at.spared_tokens + self._passes.spared_tokens
        if line["grad_norm"] is None:
            return line | {"skipped": True}
        with self.state.changing():
            at.updates += 1
            self._skipping.after_clean_step()
            self.state.rates.after("step")
        return line

    def _update(self, step: Step[Row], number: int, count: float) -> Metrics:
        """Without a `grad_norm` if fp16 overflowed. After `NotFinite`, the next step can be taken."""
        scale = self.state.scale.value if self.state.scale else 1.0
        # Each rank's loss is multiplied by the number of ranks, which must not decide whether fp16 overflows.
        rank_scale = scale / self.cluster.world_size if self.state.scale else 1.0
        try:
            seed = derived_seed(self.options.seed, number)
            total, statistics = self._passes.accumulate(step, count, rank_scale, seed, f"at step {number}")
        except NotFinite:
            self._backend.discard()
            raise
        with self.state.changing():
            norm = self._backend.step(rank_scale)
        if not (
            norm
            or self._at.updates
            or self._passes.objective.may_train_nothing
            or any(self.cluster.gather(self._passes.had_a_graph))
        ):
            raise TrainingError(f"The loss of step {number} depends on no trained weight.")
        if not math.isfinite(norm) and not self._skipping.absorbs_overflow():
            places = self._passes.places(step, range(len(step.rows)))
            raise NotFinite(f"The gradient is not finite at step {number}. Its rows:\n  {places}")
        self.state.rates.note_loss(total, count)
        line: Metrics = {"loss": total / count, "grad_norm": norm if math.isfinite(norm) else None}
        return line | self._metrics(statistics, False) | ({"loss_scale": scale} if self.state.scale else {})

    def _metrics(self, statistics: Any, is_evaluation: bool) -> Metrics:
        by_name = dict(zip(self._objective.row_statistics, statistics.T, strict=True))
        metrics = self._objective.step_metrics(by_name, is_evaluation)
        if taken := sorted(metrics.keys() & _OWN_METRICS):
            raise UserError(f"The objective logs {taken[0]}, which is one of the trainer's own metrics. Rename it.")
        return metrics

    def scheduled_evaluation(self) -> Metrics:
        """`evaluate`, with `on_evaluation_batch` before each batch, where a callback may interrupt it."""
        self._is_scheduled = True
        try:
            return self.evaluate()
        finally:
            self._is_scheduled = False

    def evaluate(self) -> Metrics:
        """The mean loss of `eval_rows`, each counted once."""
        is_scheduled, self._is_scheduled = self._is_scheduled, False  # a callback's own evaluation is not
        if self.eval_data.is_empty:
            raise UserError("There are no eval_rows to evaluate.")

        def before_batch() -> None:
            if is_scheduled:
                self.notify("on_evaluation_batch")

        def steps() -> Iterator[Step[Row]]:
            for step in self.eval_data.epoch(1):
                before_batch()
                rows.update(step.numbers)
                yield self.reference.prepared(step, EVALUATION)

        started, rows, metrics = time.perf_counter(), set[int](), Metrics()
        with watch.current().training(False):
            when = f"in the evaluation after step {self.step}"
            for prefix, loss, statistics in mean_losses(self._passes, steps(), self.eval_sets, when):
                own = {"loss": loss} | self._metrics(statistics, True)
                metrics |= {prefix + name: value for name, value in own.items()}
            for scorer in self.scorers:
                metrics |= scorer(before_batch)
        metrics |= {"rows": len(rows), "seconds": time.perf_counter() - started}
        return {"step": self.step} | {f"eval_{name}": value for name, value in metrics.items()}

    def can_be_saved_after(self, error: Exception) -> bool:
        """Whether the loop has ended alike on all ranks, with `state` after a whole step."""
        if has_lost_a_rank(error):
            return False
        is_common = isinstance(error, StepFailed | BadData) or self.cluster.ledger.has_recovered
        return self.state.is_sound and (is_common or self.cluster.world_size == 1)

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 copies of the trained weights by name, on the first rank's CPU. Other ranks get an empty dict."""
        weights = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                whole = self._backend.whole(parameter)
                if self.is_first_rank:
                    weights[name] = whole.cpu()
        return weights
