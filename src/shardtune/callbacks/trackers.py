"""`report_to`, through Accelerate's trackers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from shardtune.engine.trainer import Line
from shardtune.errors import UserError, suggestion

PROJECT = "shardtune"


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate itself passes over a tracker that is not installed."""
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise UserError(f"report_to: {name} is not one of {known}.{suggestion(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in installed:
            raise UserError(f"report_to {name} needs its package: pip install {name}")


class Trackers:
    """For the first rank only. `resumed` is the step that a resumed run has reached, and otherwise 0."""

    def __init__(self, names: Sequence[str], folder: Path, config: dict[str, Any], resumed: int) -> None:
        self._trackers = []
        for name in names:
            kind = LOGGER_TYPE_TO_CLASS[name]
            # TensorBoard then hides what the interrupted run logged past its checkpoint. It passes over the first
            # such mark in a folder, so a fresh run makes one too.
            extra = {"purge_step": resumed + 1} if name == "tensorboard" else {}
            tracker = kind(PROJECT, str(folder), **extra) if kind.requires_logging_directory else kind(PROJECT)
            tracker.start()
            # Not every tracker takes lists or mappings.
            tracker.store_init_configuration(
                {k: v if isinstance(v, int | float) else str(v) for k, v in config.items()}
            )
            self._trackers.append(tracker)

    def log(self, line: Line) -> None:
        values = {name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}
        values |= {f"lr/{name}": rate for name, rate in line.get("lr", {}).items()}
        for tracker in self._trackers:
            tracker.log(values, step=line["step"])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
