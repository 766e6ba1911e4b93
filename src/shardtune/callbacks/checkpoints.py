"""Saving checkpoints as a run goes, and putting one back into a `Trainer`. Every rank must make each call."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardtune.callbacks.stopping import StopRequests
from shardtune.checkpoint.resuming import Checkpoint
from shardtune.checkpoint.tensors import TensorReader, write_tensors
from shardtune.distributed.cluster import Cluster
from shardtune.engine.trainer import Trainer, Watcher
from shardtune.errors import UserError
from shardtune.job import watch
from shardtune.model.tuned import ResumedAdapter
from shardtune.options.output import OutputOptions
from shardtune.output.atomic import STAGING, empty_staging, writing
from shardtune.output.checkpoint_directory import STATE
from shardtune.output.folder import RunFolder


def stored_adapter(checkpoint: Checkpoint, cluster: Cluster) -> ResumedAdapter | None:
    """The checkpoint's, if it has one. Every rank must call this."""
    if (name := "adapter_model.safetensors") not in checkpoint.files:
        return None
    config = json.loads((checkpoint.path / "adapter_config.json").read_bytes()) if cluster.is_first else {}
    return ResumedAdapter(cluster.broadcast(config, 0), TensorReader([checkpoint.path / name], cluster))


def restore(trainer: Trainer[Any], checkpoint: Checkpoint, cluster: Cluster) -> None:
    files = [checkpoint.path / name for name in checkpoint.files if name.startswith("state/tensors-")]
    trainer.state.load_state_dict(checkpoint.state, TensorReader(files, cluster))


class Keeper(Watcher):
    """`describe` writes the rest of a checkpoint into a folder, and returns what it adds to the state."""

    def __init__(
        self,
        trainer: Trainer[Any],
        describe: Callable[[Path], dict[str, Any]],
        stops: StopRequests,
        options: OutputOptions,
        folder: RunFolder,
        cluster: Cluster,
    ) -> None:
        self._trainer, self._describe, self._stops = trainer, describe, stops
        self._options, self._folder, self._cluster = options, folder, cluster
        self._first_step = self._saved_step = self._tried_step = self.step
        self._saved_at = time.monotonic()
        self._timed_step: int | None = None  # of a checkpoint that only the clock asked for, until there is a newer one

    @property
    def step(self) -> int:
        return self._trainer.state.position.steps

    def after_step(self) -> None:
        every, is_last = self._options.save_steps, self.step == self._trainer.total_steps
        if every and (is_last or self.step % every == 0):
            self.save()
        elif self._is_time():
            self.save()
            self._timed_step = self.step
        if not is_last:
            self.check()

    def _is_time(self) -> bool:
        """By the first rank's clock."""
        if not (seconds := self._options.save_seconds):
            return False
        is_due = self._cluster.is_first and time.monotonic() - self._saved_at >= seconds
        return bool(self._cluster.sum(torch.tensor(int(is_due), device=self._cluster.device)))

    def check(self) -> None:
        # Every launch makes a step before it stops, or a job whose start takes all its time would requeue for ever.
        if self.step > self._first_step:
            self._stops.check()

    def save(self) -> None:
        if self._saved_step != self.step:
            with watch.current().training(False):
                self._save()
                self._prune()

    def save_after_a_failure(self) -> None:
        """Nothing older is removed: these weights may be what made the next step fail."""
        if self._tried_step != self.step:
            with watch.current().training(False):
                self._save()

    def _save(self) -> None:
        self._tried_step = self.step
        try:
            self._write()
        except UserError as error:
            steps = self._folder.checkpoints.steps()
            kept = f" {self._folder.checkpoints.path(steps[-1])} is whole." if steps else ""
            raise UserError(
                f"The checkpoint of step {self.step} was not saved. {error}{kept} Once there is room, or the cause is "
                "mended, go on with --resume_from_checkpoint auto."
            ) from None
        finally:
            if self._cluster.is_first:
                shutil.rmtree(self._folder.path / STAGING, ignore_errors=True)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _prune(self) -> None:
        timed, self._timed_step = self._timed_step, None
        with self._cluster.together(), writing(self._folder.path):
            if self._cluster.is_first and timed and timed in self._folder.checkpoints.steps():
                self._folder.checkpoints.remove(timed)
            if self._cluster.is_first and self._options.save_total_limit:
                self._folder.checkpoints.prune(self._options.save_total_limit)

    def _write(self) -> None:
        cluster, output, state = self._cluster, self._folder.path, self._trainer.state
        with cluster.together(), writing(output):
            if cluster.is_first:
                (empty_staging(output) / "state").mkdir()
        write_tensors(state.tensors(), output / STAGING / "state", cluster)
        stored = state.state_dict() | self._describe(output / STAGING)
        with cluster.together(), writing(output):
            if cluster.is_first:
                (output / STAGING / STATE).write_text(json.dumps(stored, indent=2, allow_nan=False) + "\n", "utf-8")
                self._folder.checkpoints.add(output / STAGING, self.step)
