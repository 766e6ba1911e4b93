"""A recipe's run: the loop, with all that it shows and leaves in the output folder."""

import json
import math
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from safetensors import SafetensorError
from torch import Tensor

from shardtune.console import say
from shardtune.data.examples import Examples
from shardtune.engine.cluster import Cluster
from shardtune.engine.folder import FORMAT_VERSION, LAST, RunFolder
from shardtune.engine.progress import ProgressDisplay
from shardtune.engine.timeline import Timeline
from shardtune.engine.trackers import Trackers, check_trackers
from shardtune.engine.trainer import Line, Trainer
from shardtune.errors import TrainingError, UserError
from shardtune.optim.groups import count_elements, groups_table
from shardtune.options.config_file import dump_config
from shardtune.options.sft import SftOptions

_PACKAGES = ("shardtune", "torch", "accelerate", "deepspeed", "transformers", "peft", "bitsandbytes")
_TRACKER_FOLDER = "trackers"
Writer = Callable[[Mapping[str, Tensor], Path], None]  # puts trained weights into a folder, in a form that others load


class Run:
    """Every rank must make each call."""

    def __init__(self, options: SftOptions, cluster: Cluster, folder: RunFolder) -> None:
        check_trackers(options.report_to)
        self._options, self._cluster, self._folder = options, cluster, folder
        say(cluster.describe())

    def check(self, data: Examples) -> None:
        """Refuse what the data shows to be wrong, before a model loads."""
        self._cluster.require_same(data.fingerprint(), "data")
        say(data.describe())
        assert self._options.global_batch_size is not None
        Timeline.of(self._options, math.ceil(len(data.train) / self._options.global_batch_size))

    def fit(self, trainer: Trainer[Any], data: Examples, write: Writer, tokenizer: Any) -> None:
        """Train, and save the result. Nothing is written, and no earlier run is removed, before this call."""
        started = time.perf_counter()
        trained = sum(count_elements(group["params"]) for group in trainer.groups)  # an average may have more
        with ExitStack() as stack:
            with self._cluster.together():
                on_line, on_step = self._begin(trainer, data, stack) if self._cluster.is_first else (None, None)
            lines = trainer.fit(
                on_line, on_step=on_step, before_averaging=lambda: self._save(trainer, write, tokenizer, LAST)
            )
        if trainer.skipped_steps == trainer.total_steps:
            raise TrainingError("Every step overflowed in fp16, so nothing was trained. Use bf16, or run more steps.")
        self._save(trainer, write, tokenizer)
        summary = self._summary(trainer, data, lines, trained, time.perf_counter() - started)
        with self._cluster.together():
            if self._cluster.is_first:  # last of all, so that it marks a finished run
                with self._folder.staging() as aside:
                    (aside / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        say(f"Saved the result in {self._folder.path}.")

    def _summary(
        self, trainer: Trainer[Any], data: Examples, lines: list[Line], trained: int, seconds: float
    ) -> dict[str, Any]:
        steps = [line for line in lines if "loss" in line]
        losses = (
            {"initial_eval_loss": lines[0]["eval_loss"], "eval_loss": lines[-1]["eval_loss"]} if data.evaluation else {}
        )
        if "eval_swa_loss" in lines[-1]:  # eval_loss is always that of the result
            losses |= {"last_eval_loss": losses["eval_loss"], "eval_loss": lines[-1]["eval_swa_loss"]}
        tokens = sum(line["tokens"] for line in steps)
        return {
            "format_version": FORMAT_VERSION,
            "world_size": self._cluster.world_size,
            "zero_stage": self._cluster.sharding.stage,
            "device": self._cluster.device.type,
            "dtype": self._cluster.dtype,
            "global_batch_size": self._options.global_batch_size,
            "steps": trainer.total_steps,
            "skipped_steps": trainer.skipped_steps,
            **data.summary(),
            "trainable_parameters": trained,
            "loss": steps[-1]["loss"],
            **losses,
            **{key: value for key, value in lines[-1].items() if key.startswith("swa_")},
            "tokens": tokens,
            "tokens_per_second": tokens / sum(line["seconds"] for line in steps),
            "seconds": seconds,
            "peak_memory_bytes": self._cluster.peak_memory(),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        }

    def _begin(self, trainer: Trainer[Any], data: Examples, stack: ExitStack) -> tuple[Callable[[Line], None], ...]:
        options, folder = self._options, self._folder
        folder.start()
        folder.append("run.yaml", dump_config(options))
        if options.val_size:
            places = [{"file": row.place.file, "line": row.place.line, "row": row.place.row} for row in data.evaluation]
            folder.append("held_out.jsonl", "".join(json.dumps(place) + "\n" for place in places))

        def tracker_files() -> set[str]:
            paths = (folder.path / _TRACKER_FOLDER).rglob("*")
            return {str(path.relative_to(folder.path)) for path in paths if path.is_file()}

        strangers = tracker_files()
        stack.callback(lambda: folder.claim(tracker_files() - strangers))
        trackers = Trackers(options.report_to, folder.path / _TRACKER_FOLDER, options.model_dump())
        stack.callback(trackers.close)
        folder.claim(tracker_files() - strangers)

        console = Console()
        if not console.is_terminal:
            console.width = 200  # a log file has no edge to fold the table at
        console.print(groups_table(trainer.groups))
        overridden = options.max_steps and options.given("num_train_epochs")
        say(
            f"Steps: {trainer.total_steps:,}, of up to {options.global_batch_size:,} rows each"
            + (" (max_steps takes the place of num_train_epochs)." if overridden else ".")
        )
        display = stack.enter_context(closing(ProgressDisplay(trainer.total_steps, console)))

        def on_line(line: Line) -> None:
            folder.append("metrics.jsonl", json.dumps(line, allow_nan=False) + "\n")
            trackers.log(line)
            display.show(line)

        return on_line, display.advance

    def _save(self, trainer: Trainer[Any], write: Writer, tokenizer: Any, subfolder: str = "") -> None:
        weights = trainer.weights()
        if not all(self._cluster.gather(all(weight.isfinite().all() for weight in weights.values()))):
            raise TrainingError("The last update made the weights non-finite, so they were not saved.")
        with self._cluster.together():
            if self._cluster.is_first:
                with self._folder.staging() as aside:
                    (aside / subfolder).mkdir(exist_ok=True)
                    try:
                        write(weights, aside / subfolder)
                    except SafetensorError as error:
                        raise UserError(f"Cannot write to {self._folder.path}: {error}.") from None
                    tokenizer.save_pretrained(aside / subfolder)
