"""SWA in a run: a snapshot when one is due, the average's metrics at each evaluation, and the average as the result."""

from itertools import islice
from typing import Any

from shardtune.averaging.snapshots import SnapshotPlan
from shardtune.averaging.weight_average import WeightAverage
from shardtune.console import say, warn
from shardtune.engine.callback import Callback, Metrics, evaluation_metrics
from shardtune.engine.loop import Loop
from shardtune.engine.reference import TRAINING
from shardtune.errors import StepFailed, Stopped


class Averaging(Callback):
    def __init__(self, average: WeightAverage, plan: SnapshotPlan) -> None:
        self._average, self._plan, self._has_finished = average, plan, False

    def on_start(self, trainer: Loop[Any]) -> None:
        say(f"Averaging the weights at {self._plan.describe()}.")

    def on_step(self, trainer: Loop[Any], line: Metrics) -> None:
        if line.get("skipped"):
            return
        at = trainer.state.position
        if self._plan.is_due(at.steps, at.epoch, at.ends_epoch):
            with trainer.state.changing():
                self._average.snapshot()
                trainer.state.rates.after("snapshot")
        line["swa_snapshots"] = self._average.snapshots

    def on_evaluation(self, trainer: Loop[Any], line: Metrics) -> None:
        line |= self._finish(trainer) if trainer.is_ending else self._try(trainer)

    def on_end(self, trainer: Loop[Any]) -> None:
        if not self._has_finished:
            trainer.log(self._finish(trainer))

    def _try(self, trainer: Loop[Any]) -> Metrics:
        """Evaluate the average so far, and leave no trace."""
        batch_norms = trainer.state.passes.batch_norms
        if not self._average.snapshots or (batch_norms and trainer.train_data.is_stream):
            return {}
        with trainer.state.changing(), batch_norms.restored(), self._average.on_trial():
            _recompute_batch_norms(trainer)
            try:
                return _renamed(trainer.scheduled_evaluation())
            except (Stopped, StepFailed) as error:
                stop = error
        raise stop  # only now that the live weights are back

    def _finish(self, trainer: Loop[Any]) -> Metrics:
        self._has_finished, trainer.state.is_sound = True, False
        if not self._average.snapshots:
            warn(
                "Every step that was due for a snapshot was skipped or not reached, so the result is the last iterate."
            )
            return {"swa_snapshots": 0}
        trainer.notify("before_averaging")
        self._average.move_in()
        _recompute_batch_norms(trainer)
        self._average.require_same_on_all_ranks()
        say(self._average.describe())
        return self._average.report() | ({} if trainer.eval_data.is_empty else _renamed(trainer.evaluate()))


def _renamed(evaluation: Metrics) -> Metrics:
    return {f"eval_swa_{name}": value for name, value in evaluation_metrics(evaluation).items()}


def _recompute_batch_norms(trainer: Loop[Any]) -> None:
    if trainer.state.passes.batch_norms:
        data = trainer.train_data
        steps = islice(data.epoch(1), None if data.steps_per_epoch else trainer.total_steps)  # a stream may have no end
        trainer.state.passes.recompute_statistics(trainer.reference.prepared(step, TRAINING) for step in steps)
