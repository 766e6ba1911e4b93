"""The notes that a run's starting weights give for each row, where its objective compares with those."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Generic

import numpy as np

from shardtune.engine.batch_loader import BatchLoader, Step, StreamLoader
from shardtune.engine.passes import Passes
from shardtune.objectives.interface import Notes, Objective, Row

TRAINING, EVALUATION = "training", "evaluation"


class StartingNotes(Generic[Row]):
    """`notes` has a row for each of the data's, which is NaN until it is known."""

    def __init__(
        self,
        objective: Objective[Row],
        passes: Passes[Row],
        train: BatchLoader[Row] | StreamLoader,
        evaluation: BatchLoader[Row],
        steps: int,
        skips_bad_rows: bool,
    ) -> None:
        self._objective, self._passes, self._total_steps = objective, passes, steps
        self._skips_bad_rows = skips_bad_rows  # a row without notes then makes the loss of its step NaN
        self._feeds: dict[str, Any] = (
            {EVALUATION: evaluation, TRAINING: train} if objective._needs_starting_notes else {}
        )
        self.notes: dict[str, Notes] = {
            part: np.full((feed.length, objective._note_size), np.nan) for part, feed in self._feeds.items()
        }

    def _unknown(self, part: str) -> Iterator[Step[Row]]:
        """In the first epoch's own steps, so that the first is packed, and so rounded, as it will be in training."""
        steps = islice(self._feeds[part].epoch(1), self._total_steps if part == TRAINING else None)
        return (step for step in steps if np.isnan(self.notes[part][step.numbers]).any())

    def take(self, after_step: Callable[[], None]) -> None:
        """Of the rows that the run will read. Every rank must call this, while the model has its starting weights."""
        for part, notes in self.notes.items():
            tolerates = self._skips_bad_rows and part == TRAINING
            for step in self._unknown(part):
                notes[step.numbers] = self._passes.notes_of(step, "with the starting weights", tolerates)
                after_step()

    def prepared(self, step: Step[Row], part: str) -> Step[Row]:
        notes = self.notes[part][step.numbers] if self.notes else [None] * len(step.rows)
        pairs = zip(step.rows, notes, strict=True)
        return replace(step, rows=[self._objective._prepared(row, step.epoch, own) for row, own in pairs])
