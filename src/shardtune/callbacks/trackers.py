"""`report_to`, through Accelerate's trackers."""

from collections.abc import Sequence
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from shardtune.engine.callback import Callback, Metrics
from shardtune.errors import UserError, suggestion
from shardtune.output.atomic import files_in, writing
from shardtune.output.folder import RunFolder

PROJECT = "shardtune"
_SUBFOLDER = "trackers"


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate itself passes over a tracker that is not installed."""
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise UserError(f"report_to: {name} is not one of {known}.{suggestion(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in installed:
            raise UserError(f"report_to {name} needs its package: pip install {name}")


class Trackers(Callback):
    """For the first rank only. `resumed` is the step that a resumed run has reached, and otherwise 0."""

    def __init__(self, names: Sequence[str], folder: RunFolder, config: dict[str, Any], resumed: int) -> None:
        self._folder, self._logs, self._trackers = folder, folder.path / _SUBFOLDER, []
        self._earlier = set(files_in(self._logs))
        for name in names:
            kind = LOGGER_TYPE_TO_CLASS[name]
            # TensorBoard then hides what the interrupted run logged past its checkpoint. It passes over the first
            # such mark in a folder, so a fresh run makes one too.
            extra = {"purge_step": resumed + 1} if name == "tensorboard" else {}
            tracker = kind(PROJECT, str(self._logs), **extra) if kind.requires_logging_directory else kind(PROJECT)
            tracker.start()
            # Not every tracker takes lists or mappings.
            tracker.store_init_configuration(
                {k: v if isinstance(v, int | float) else str(v) for k, v in config.items()}
            )
            self._trackers.append(tracker)
        self._claim_logs()

    def _claim_logs(self) -> None:
        with writing(self._folder.path):
            if names := set(files_in(self._logs)) - self._earlier:
                self._folder.claim(f"{_SUBFOLDER}/{name}" for name in names)

    def on_log(self, trainer: Any, line: Metrics) -> None:
        values = {name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}
        values |= {f"lr/{name}": rate for name, rate in line.get("lr", {}).items()}
        for tracker in self._trackers:
            tracker.log(values, step=line["step"])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
        self._claim_logs()
