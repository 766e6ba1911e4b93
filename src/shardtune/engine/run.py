"""A recipe's run: where it starts, the loop, and all that it leaves in the output folder."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from shardtune.console import say
from shardtune.data.examples import Examples
from shardtune.engine.checkpoints import identity
from shardtune.engine.checkpoints.keeper import Keeper, restore, stored_factors
from shardtune.engine.checkpoints.resuming import Start, find_start, timeline_of
from shardtune.engine.cluster import Cluster, noticing_lost_ranks
from shardtune.engine.durable import writing
from shardtune.engine.folder import LAST, SUMMARY, RunFolder
from shardtune.engine.heap import keep_freed_memory
from shardtune.engine.journal import METRICS, Journal, as_json_lines
from shardtune.engine.stopping import StopRequests
from shardtune.engine.summary import summarise
from shardtune.engine.trackers import check_trackers
from shardtune.engine.trainer import Line, Trainer
from shardtune.errors import BadData, Stopped, TrainingError, UserError
from shardtune.optim.groups import count_elements
from shardtune.options.config_file import dump_config
from shardtune.options.sft import SftOptions
from shardtune.options.sharding import NOTHING_TO_SUBMIT

Writer = Callable[[Mapping[str, Tensor], Path], None]  # puts trained weights into a folder, in a form that others load


@contextmanager
def open_run(options: SftOptions, cluster: Cluster, folder: RunFolder, data: Examples) -> Iterator["Run | None"]:
    """Make every check that needs no model, and hold the folder. Gives None if there is nothing to train."""
    only_checks, start = cluster.sharding.only_checks, None
    options = options.replace(template_date=data.template.date)
    if not only_checks:
        say(cluster.describe())
    cluster.require_same(data.fingerprint(), "data")
    say(data.describe())
    try:
        with cluster.together():
            check_trackers(options.report_to)
            if cluster.is_first:
                if not only_checks:
                    folder.lock()
                start = find_start(options, cluster.sharding, data, folder)
        start = cluster.broadcast(start, 0)
        if start.is_finished:
            say(f"The run in {folder.path} has already finished.")
            if only_checks:
                raise SystemExit(NOTHING_TO_SUBMIT)
        run = None if start.is_finished else Run(options, cluster, folder, data, start)
        with noticing_lost_ranks():
            yield None if only_checks else run
    finally:
        folder.unlock()


class Run:
    """Every rank must make each call. `options` are those to train with, which a checkpoint has had its say in."""

    def __init__(self, options: SftOptions, cluster: Cluster, folder: RunFolder, data: Examples, start: Start) -> None:
        self._cluster, self._folder, self._data, self._start = cluster, folder, data, start
        self._asked = options.replace(global_batch_size=start.global_batch_size or options.global_batch_size)
        self.options = self._asked.replace(**start.pinned)
        timeline_of(self.options, data)
        checkpoint = start.checkpoint
        self.resumed_adapter = stored_factors(checkpoint, cluster) if checkpoint else None
        self._resumed_at = [*checkpoint.state["resumed_at"], checkpoint.step] if checkpoint else []
        self._earlier_seconds = checkpoint.state["seconds"] if checkpoint else 0.0
        self._lines: list[Line] = []
        self._identity = ""

    def fit(self, trainer: Trainer[Any], write: Writer, tokenizer: Any) -> None:
        """Train, and save the result. Nothing is written, and no earlier run is removed, before this call."""
        cluster, folder, started = self._cluster, self._folder, time.perf_counter()
        trained = sum(count_elements(group["params"]) for group in trainer.groups)  # an average may have more

        def history() -> dict[str, Any]:
            return {"resumed_at": self._resumed_at, "seconds": self._earlier_seconds + time.perf_counter() - started}

        def write_weights(weights: Mapping[str, Tensor], place: Path) -> None:
            place.mkdir(exist_ok=True)
            write(weights, place)
            tokenizer.save_pretrained(place)

        def save(subfolder: str = "") -> None:
            weights = self._finite_weights(trainer)
            with cluster.together():
                if cluster.is_first:
                    with folder.staging() as aside:
                        write_weights(weights, aside / subfolder)

        def describe(checkpoint: Path) -> dict[str, Any]:
            weights = self._finite_weights(trainer)
            with cluster.together(), writing(folder.path):
                if cluster.is_first:
                    write_weights(weights, checkpoint)
                    self._write_records(checkpoint / "state")
            return {"pinned": self._start.pinned, **history()}

        if cluster.device.type == "cpu":
            keep_freed_memory()
        if self._start.checkpoint:
            restore(trainer, self._start.checkpoint, cluster)
        stops = StopRequests(folder.path, cluster)
        keeper = Keeper(trainer, describe, stops, self.options, folder, cluster)
        can_save = not cluster.sharding.uses_nvme
        with stops.listening() if can_save else nullcontext():
            try:
                self._train(trainer, keeper if can_save else None, lambda: save(LAST))
            except BadData as error:
                if not can_save:
                    raise
                keeper.save()
                saved = f"\nThe run is saved in {folder.shelf.path(keeper.step)}." if keeper.step else ""
                raise UserError(f"{error}{saved}") from None
            except Stopped as stop:
                keeper.save()
                stops.acknowledge(stop)
                how = "" if stop.requeues else " To go on, give --resume_from_checkpoint auto."
                raise Stopped(
                    f"Stopped by {stop} after step {keeper.step} of {trainer.total_steps}, and saved "
                    f"{folder.shelf.path(keeper.step)}.{how}",
                    stop.status,
                ) from None
            if trainer.skipped_steps == trainer.total_steps:
                raise TrainingError(
                    "Every step overflowed in fp16, so nothing was trained. Use bf16, or run more steps."
                )
            save()
            facts = {
                "global_batch_size": self.options.global_batch_size,
                "micro_batch_tokens": trainer.budget.tokens,
                "steps": trainer.total_steps,
                "skipped_steps": trainer.skipped_steps,
                "trainable_parameters": trained,
                **self._data.summary(trainer.state.position.cursor),
            }
            summary = summarise(self._lines, self._data, cluster, facts | history())
            with cluster.together():
                if cluster.is_first:  # last of all, so that it marks a finished run
                    with folder.staging() as aside:
                        (aside / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
                    stops.clear()
        say(f"Saved the result in {folder.path}.")

    def _train(self, trainer: Trainer[Any], keeper: Keeper | None, before_averaging: Callable[[], None]) -> None:
        with ExitStack() as stack:
            journal = None
            with self._cluster.together():
                if self._cluster.is_first:
                    self._begin(trainer.total_steps)
                    journal = Journal(trainer, self.options, self._folder, stack)
            self._lines = self._cluster.broadcast(self._lines, 0)

            def on_line(line: Line) -> None:
                self._lines.append(line)
                if journal:
                    journal.on_line(line)

            on_step = journal.on_step if journal else None
            trainer.fit(on_line, on_step=on_step, before_averaging=before_averaging, watcher=keeper)

    def _begin(self, steps: int) -> None:
        checkpoint = self._start.checkpoint
        self._identity = json.dumps(identity.identity_of(self._asked, self._cluster.sharding, self._data, steps))
        if checkpoint:  # its lines replace those of the steps that will be run again
            self._lines = [*map(json.loads, (checkpoint.path / "state" / METRICS).read_bytes().splitlines())]
        self._folder.start(checkpoint.path if checkpoint else None, checkpoint.step if checkpoint else 0)
        with self._folder.staging() as aside:
            self._write_records(aside)
            if self.options.val_size:
                places = [row.place for row in self._data.evaluation]
                held = [{"file": place.file, "line": place.line, "row": place.row} for place in places]
                (aside / "held_out.jsonl").write_text(as_json_lines(held), "utf-8")

    def _write_records(self, place: Path) -> None:
        note = f"# The run was extended, and kept {json.dumps(pinned)}.\n" if (pinned := self._start.pinned) else ""
        (place / "run.yaml").write_text(note + dump_config(self._asked), "utf-8")
        (place / identity.FILE).write_text(self._identity + "\n", "utf-8")
        (place / METRICS).write_text(as_json_lines(self._lines), "utf-8")

    def _finite_weights(self, trainer: Trainer[Any]) -> dict[str, Tensor]:
        weights = trainer.weights()
        if not all(self._cluster.gather(all(weight.isfinite().all() for weight in weights.values()))):
            raise TrainingError("The last update made the weights non-finite, so they were not saved.")
        return weights
