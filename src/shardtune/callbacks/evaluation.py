"""Evaluating at the start, when it is due, and at the end. Schedules that wait for that, or for an epoch, then move."""

from typing import Any

from shardtune.engine.callback import Callback, Metrics
from shardtune.engine.loop import Loop


class Evaluation(Callback):
    """Most checkpoints are saved before their step's evaluation, which a resumed run therefore makes first."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._evaluated_step: int | None = None

    def on_start(self, trainer: Loop[Any]) -> None:
        if not trainer.step and (line := self._evaluate(trainer)):
            trainer.log(line)
        elif trainer.step and not trainer.state.position.is_evaluated:
            self.on_step(trainer, {})
        elif any(line["step"] == trainer.step and "eval_loss" in line for line in trainer.history):
            self._evaluated_step = trainer.step

    def on_step(self, trainer: Loop[Any], line: Metrics) -> None:
        if trainer.step < trainer.total_steps:
            each_epoch = not self._every or trainer.state.rates.needs_evaluation_each_epoch
            by_step = bool(self._every and trainer.step % self._every == 0)
            self._finish_step(trainer, by_step or (each_epoch and trainer.state.position.ends_epoch))

    def on_last_step(self, trainer: Loop[Any]) -> None:
        if self._evaluated_step != trainer.step:  # as it has been, if `trainer.stop()` came at an evaluation
            self._finish_step(trainer, True)

    def _evaluate(self, trainer: Loop[Any]) -> Metrics:
        if trainer.eval_data.is_empty:
            return {}
        line, self._evaluated_step = trainer.scheduled_evaluation(), trainer.step
        trainer.notify("on_evaluation", line)
        return line

    def _finish_step(self, trainer: Loop[Any], evaluates: bool) -> None:
        """The run can be interrupted until the schedule moves."""
        line, at = self._evaluate(trainer) if evaluates else {}, trainer.state.position
        if not at.is_evaluated:
            if line:
                trainer.state.rates.after("evaluation", line["eval_loss"])
            if at.ends_epoch:
                trainer.state.rates.after("epoch", line.get("eval_loss"))
        at.is_evaluated = True
        if line:
            trainer.log(line)
