"""When checkpoints are saved, and which are kept. Every rank must make each call."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardtune.checkpoint.callback_states import write_states
from shardtune.checkpoint.tensors import write_tensors
from shardtune.engine.callback import Callback, Metrics
from shardtune.engine.loop import Loop
from shardtune.errors import UserError
from shardtune.job import watch
from shardtune.options.output import OutputOptions
from shardtune.output.atomic import STAGING, empty_staging, writing
from shardtune.output.checkpoint_directory import STATE
from shardtune.output.folder import RunFolder


class Checkpoints(Callback):
    """`describe` writes the rest of a checkpoint into a folder, and returns what it adds to the state."""

    def __init__(
        self, options: OutputOptions, folder: RunFolder, describe: Callable[[Loop[Any], Path], dict[str, Any]]
    ) -> None:
        self._options, self._folder, self._describe = options, folder, describe
        self._saved_step = self._tried_step = 0
        self._saved_at = time.monotonic()
        self._timed_step: int | None = None  # of a checkpoint that only the clock asked for, until there is a newer one

    def on_step(self, trainer: Loop[Any], line: Metrics) -> None:
        if self._options.save_steps and trainer.step % self._options.save_steps == 0:
            self.save(trainer)
        elif self._is_time(trainer):
            self.save(trainer)
            self._timed_step = trainer.step

    def on_last_step(self, trainer: Loop[Any]) -> None:
        if self._options.save_steps:
            self.save(trainer)

    def _is_time(self, trainer: Loop[Any]) -> bool:
        """By the first rank's clock."""
        if not (seconds := self._options.save_seconds):
            return False
        with watch.current().training():
            return trainer.cluster.any(trainer.is_first_rank and time.monotonic() - self._saved_at >= seconds)

    def save(self, trainer: Loop[Any]) -> None:
        if trainer.step > max(self._saved_step, trainer.first_step):
            self._save(trainer)
            self._prune(trainer)

    def save_after_a_failure(self, trainer: Loop[Any]) -> None:
        """Nothing older is removed: these weights may be what made the next step fail."""
        if trainer.step > max(self._tried_step, trainer.first_step):
            self._save(trainer)

    def _save(self, trainer: Loop[Any]) -> None:
        self._tried_step = trainer.step
        try:
            self._write(trainer)
        except UserError as error:
            steps = self._folder.checkpoints.steps()
            kept = f" {self._folder.checkpoints.path(steps[-1])} is whole." if steps else ""
            raise UserError(
                f"The checkpoint of step {trainer.step} was not saved. {error}{kept} Once there is room, or the "
                "cause is mended, go on with --resume_from_checkpoint auto."
            ) from None
        finally:
            if trainer.is_first_rank:
                shutil.rmtree(self._folder.path / STAGING, ignore_errors=True)
        self._saved_step, self._saved_at = trainer.step, time.monotonic()

    def _prune(self, trainer: Loop[Any]) -> None:
        timed, self._timed_step = self._timed_step, None
        with trainer.cluster.together(), writing(self._folder.path):
            if trainer.is_first_rank and timed and timed in self._folder.checkpoints.steps():
                self._folder.checkpoints.remove(timed)
            if trainer.is_first_rank and self._options.save_total_limit:
                self._folder.checkpoints.prune(self._options.save_total_limit)

    def _write(self, trainer: Loop[Any]) -> None:
        cluster, output, state = trainer.cluster, self._folder.path, trainer.state
        with cluster.together(), writing(output):
            if cluster.is_first:
                (empty_staging(output) / "state").mkdir()
        write_tensors(state.tensors(), output / STAGING / "state", cluster)
        write_states(trainer.callbacks, output / STAGING, cluster)
        stored = state.state_dict() | self._describe(trainer, output / STAGING)
        with cluster.together(), writing(output):
            if cluster.is_first:
                (output / STAGING / STATE).write_text(json.dumps(stored, indent=2, allow_nan=False) + "\n", "utf-8")
                self._folder.checkpoints.add(output / STAGING, trainer.step)
