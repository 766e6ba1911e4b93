"""The reference: each row's statistics under the run's starting weights, for an objective that compares with those."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Generic

import numpy as np

from shardtune.engine.batch_loader import BatchLoader, Step, StreamLoader
from shardtune.engine.passes import Passes, StatisticsTable
from shardtune.errors import UserError
from shardtune.objectives.interface import Row

TRAINING, EVALUATION = "training", "evaluation"
NO_REFERENCE_PER_TURN = "An objective that needs a reference cannot be trained with train_per_turn."


class Reference(Generic[Row]):
    """`statistics` has a row for each of the data's, which is NaN until it is known."""

    def __init__(
        self,
        passes: Passes[Row],
        train: BatchLoader[Row] | StreamLoader,
        evaluation: BatchLoader[Row],
        steps: int,
        skips_bad_rows: bool,
    ) -> None:
        self._objective, self._passes, self._total_steps = passes.objective, passes, steps
        if self._objective.needs_reference and (train.is_stream or not self._objective.row_statistics):
            raise UserError(
                "An objective that needs a reference must have row_statistics, and rows that are no stream."
            )
        self._skips_bad_rows = skips_bad_rows  # a row without statistics then makes the loss of its step NaN
        self._loaders: dict[str, Any] = (
            {EVALUATION: evaluation, TRAINING: train} if self._objective.needs_reference else {}
        )
        self.statistics: dict[str, StatisticsTable] = {
            part: np.full((loader.length, len(self._objective.row_statistics)), np.nan)
            for part, loader in self._loaders.items()
        }

    def _unknown(self, part: str) -> Iterator[Step[Row]]:
        """In the first epoch's own steps, so that the first is packed, and so rounded, as it will be in training."""
        steps = islice(self._loaders[part].epoch(1), self._total_steps if part == TRAINING else None)
        return (step for step in steps if np.isnan(self.statistics[part][step.numbers]).any())

    def compute(self, after_step: Callable[[], None] = lambda: None) -> None:
        """Of the rows that the run will read. Every rank must call this, while the model has its starting weights."""
        for part, statistics in self.statistics.items():
            tolerates = self._skips_bad_rows and part == TRAINING
            for step in self._unknown(part):
                if len({*step.numbers}) < len(step.rows):
                    raise UserError(NO_REFERENCE_PER_TURN)
                statistics[step.numbers] = self._passes.statistics_of(step, "with the starting weights", tolerates)
                after_step()

    def prepared(self, step: Step[Row], part: str) -> Step[Row]:
        known = self.statistics[part][step.numbers].tolist() if self.statistics else [()] * len(step.rows)
        pairs = zip(
            step.rows, (dict(zip(self._objective.row_statistics, own, strict=False)) for own in known), strict=True
        )
        return replace(step, rows=[self._objective.prepare_row(row, step.epoch, own) for row, own in pairs])
