"""Where a run's lines go: `metrics.jsonl`, the trackers and the screen. For the first rank only."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from shardtune.callbacks.progress import ProgressDisplay
from shardtune.callbacks.trackers import Trackers
from shardtune.console import say, table_console
from shardtune.engine.trainer import Line, Trainer
from shardtune.optim.groups import groups_table
from shardtune.options.recipes import RecipeOptions
from shardtune.output.atomic import files_in, writing
from shardtune.output.folder import RunFolder

METRICS = "metrics.jsonl"
_TRACKER_FOLDER = "trackers"


def as_json_lines(lines: Sequence[Line]) -> str:
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines)


class Journal:
    """`stack` closes it."""

    def __init__(self, trainer: Trainer[Any], options: RecipeOptions, folder: RunFolder, stack: ExitStack) -> None:
        self._folder, logs = folder, folder.path / _TRACKER_FOLDER
        earlier = set(files_in(logs))

        def claim_logs() -> None:
            with writing(folder.path):
                if names := set(files_in(logs)) - earlier:
                    folder.claim(f"{_TRACKER_FOLDER}/{name}" for name in names)

        stack.callback(claim_logs)
        trackers = Trackers(options.report_to, logs, options.model_dump(), trainer.state.position.steps)
        self._trackers = stack.enter_context(closing(trackers))
        claim_logs()

        console = table_console()
        console.print(groups_table(trainer.groups))
        overridden = options.max_steps and options.given("num_train_epochs")
        say(
            f"Steps: {trainer.total_steps:,}, of up to {options.global_batch_size:,} rows each"
            + (" (max_steps takes the place of num_train_epochs)." if overridden else ".")
        )
        self._display = stack.enter_context(closing(ProgressDisplay(trainer.total_steps, console)))

    def on_step(self, line: Line) -> None:
        self._display.advance(line)

    def on_line(self, line: Line) -> None:
        self._folder.append(METRICS, as_json_lines([line]))
        self._trackers.log(line)
        self._display.show(line)
