"""Ending a run early: by `trainer.stop()`, or for a later resume by an error, a signal, a file or the launcher's death.

Whichever rank hears a request, all agree on it.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from shardtune.distributed.cluster import Cluster
from shardtune.engine.callback import Callback, Metrics
from shardtune.engine.loop import Loop
from shardtune.errors import Stopped
from shardtune.job import watch
from shardtune.output.folder import STOP_FILE

# SIGUSR1 comes first, since a launcher may answer it by sending SIGTERM.
_SIGNALS = (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)


class StopRequests:
    """`slurm/train.sbatch` puts `stop` into the folder SHARDTUNE_JOB_DIR, and requeues on finding `saved` there."""

    def __init__(self, output: Path, cluster: Cluster) -> None:
        self._file, self._cluster = output / STOP_FILE, cluster
        self._job = Path(folder) if (folder := os.environ.get("SHARDTUNE_JOB_DIR")) else None
        self._heard: set[int] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        can_listen = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._hear) for number in _SIGNALS if can_listen}
        try:
            yield
        finally:
            # Launchers send theirs more than once, and a late one must not cut short the last message.
            for number, handler in before.items():
                if number not in self._heard:
                    signal.signal(number, handler)

    def _hear(self, number: int, _: FrameType | None) -> None:
        self._heard.add(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            if self._cluster.is_first:
                with suppress(OSError):  # `print` may be what the signal interrupted
                    os.write(2, b"\nFinishing the step, to save a checkpoint.\n")

    def check(self) -> None:
        """Raise `Stopped` on all ranks if any has heard a request. Every rank must call this."""
        launcher = self._cluster.launcher
        causes = [
            (f"the file {self._file}", os.EX_TEMPFAIL, self._cluster.is_first and os.path.exists(self._file)),
            # The batch script knows that the run is unfinished, and the launcher would call any other status a failure.
            ("the time limit's warning", os.EX_OK, self._job is not None and os.path.exists(self._job / "stop")),
            *((number.name, 128 + number, number in self._heard) for number in _SIGNALS),
            ("the end of the launcher", os.EX_TEMPFAIL, launcher is not None and launcher != os.getppid()),
        ]
        heard = self._cluster.sum(torch.tensor([int(here) for *_, here in causes], device=self._cluster.device))
        for (cause, status, _), ranks in zip(causes, heard.tolist(), strict=True):
            if ranks:
                # Any other request may be a user's `scancel`. The script finds out about a preemption by itself.
                raise Stopped(cause, status, self._job is not None and status in (os.EX_OK, 128 + signal.SIGUSR1))

    def answer(self, stop: Stopped, when: str) -> Stopped:
        """Once all is saved: the error to end with. Every rank must call this, and none leaves before all have."""
        self.clear()
        if self._job and stop.requeues:
            with suppress(OSError):  # the folder is on the job's first node only
                (self._job / "saved").touch()
        self._cluster.gather(None)
        how = "" if stop.requeues else " To go on, give --resume_from_checkpoint auto."
        return Stopped(f"Stopped by {stop} {when}.{how}", stop.status)

    def clear(self) -> None:
        """Remove the stop file, so that it does not stop the next run."""
        with suppress(OSError):
            self._file.unlink()


class Stopping(Callback):
    """The last callback. Without `requests`, a run has nowhere to save, and only `trainer.stop()` ends it."""

    def __init__(self, requests: StopRequests | None) -> None:
        self._requests = requests

    def on_start(self, trainer: Loop[Any]) -> None:
        _raise_held_error(trainer)
        trainer.is_ending = trainer.cluster.any(trainer.stop_requested)

    def on_step(self, trainer: Loop[Any], line: Metrics) -> None:
        with watch.current().training():
            self.on_start(trainer)
            if trainer.step < trainer.total_steps and not trainer.is_ending:
                self.on_evaluation_batch(trainer)

    def on_evaluation_batch(self, trainer: Loop[Any]) -> None:
        _raise_held_error(trainer)
        # Every launch makes a step before it stops, or a job whose start takes all its time would requeue for ever.
        if self._requests and trainer.step > trainer.first_step:
            self._requests.check()

    def on_last_step(self, trainer: Loop[Any]) -> None:
        _raise_held_error(trainer)


def _raise_held_error(trainer: Loop[Any]) -> None:
    if trainer.held_error:
        raise trainer.held_error
