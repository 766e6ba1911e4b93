"""A recipe's run: where it starts, the loop, and all that it leaves in the output folder."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shardtune.callbacks.checkpoints import Keeper, restore, stored_adapter
from shardtune.callbacks.logging import METRICS, Journal, as_json_lines
from shardtune.callbacks.stopping import StopRequests
from shardtune.callbacks.trackers import check_trackers
from shardtune.checkpoint import trained_rows
from shardtune.checkpoint.identity import identity_of
from shardtune.checkpoint.resuming import Start, find_start, timeline_of
from shardtune.console import say
from shardtune.data.loading import Examples
from shardtune.distributed.cluster import Cluster, noticing_lost_ranks
from shardtune.distributed.out_of_memory import naming_remedies
from shardtune.engine.batch_loader import Position
from shardtune.engine.trainer import Line, Trainer
from shardtune.errors import Stopped, TrainingError
from shardtune.job import watch
from shardtune.model.tuned import AdaptedModel, FullModel
from shardtune.objectives.tokens import TokenObjective
from shardtune.optim.groups import Group, count_elements
from shardtune.options.config_file import dump_config
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import NOTHING_TO_SUBMIT
from shardtune.output.atomic import writing
from shardtune.output.folder import IDENTITY, LAST, SUMMARY, RunFolder
from shardtune.run.advice import advising, saving_the_last_good_step
from shardtune.run.dry_run import print_plan
from shardtune.run.heap import keep_freed_memory
from shardtune.run.idle_ranks import warn_of_idle_ranks
from shardtune.run.reference_file import Reference
from shardtune.run.status import Status
from shardtune.run.summary import summarise

T = TypeVar("T", bound=RecipeOptions)


@contextmanager
def open_run(options: T, cluster: Cluster, folder: RunFolder, data: Examples) -> Iterator["Run[T] | None"]:
    """Make every check that needs no model, and hold the folder. Gives None if there is nothing to train."""
    only_checks, start = cluster.sharding.only_checks, None
    options = options.replace(template_date=data.row_format.date)
    if options.dry_run:
        check_trackers(options.report_to)
        with torch.device("meta"):
            yield Run(options, cluster, folder, data, Start())
        if only_checks:
            raise SystemExit(NOTHING_TO_SUBMIT)
        return
    if not only_checks:
        say(cluster.describe())
    with watch.watching(options.ddp_timeout) as watcher, ExitStack() as stack:
        stack.callback(folder.unlock)
        watcher.last_words = lambda text: f"{text}\n{folder.how_to_go_on()}"
        cluster.require_same(data.fingerprint(), "data")
        say(data.describe())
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
        if run:
            warn_of_idle_ranks(run.options, cluster.sharding, data, resumes=bool(start.checkpoint))
        with noticing_lost_ranks(), naming_remedies(options, cluster.sharding, cluster.device.type == "cpu"):
            yield None if only_checks else run


class Run(Generic[T]):
    """Every rank must make each call. `options` are those to train with, which a checkpoint has had its say in."""

    def __init__(self, options: T, cluster: Cluster, folder: RunFolder, data: Examples, start: Start) -> None:
        self._labels, data = data.labels(), start.course.applied_to(data)
        self._cluster, self._folder, self._data, self._start = cluster, folder, data, start
        self._asked = options.replace(global_batch_size=start.global_batch_size or options.global_batch_size)
        self.options = self._asked.replace(**start.pinned)
        self._timeline = timeline_of(self.options, data)
        checkpoint = start.checkpoint
        self.resumed_adapter = stored_adapter(checkpoint, cluster) if checkpoint else None
        self._earlier_seconds = checkpoint.state["seconds"] if checkpoint else 0.0
        plan = self._timeline.snapshots
        facts = {"steps": self._timeline.total_steps, "averaging_from": plan and plan.first_step}
        self._status = Status(folder, facts, [*checkpoint.state["resumed_at"], checkpoint.step] if checkpoint else [])
        self._lines: list[Line] = []
        self._identity = start.identity

    def fit(self, tuned: FullModel | AdaptedModel, objective: TokenObjective, groups: Sequence[Group]) -> None:
        """Wrap the model, train, and save the result; or in a dry run, say what that would do.

        Nothing is written, and no earlier run is removed, before this call.
        """
        data, options = self._data, self.options
        objective.check(data.with_ids_from(objective.vocabulary))
        if options.dry_run:
            with torch.device("cpu"):
                print_plan(options, self._cluster.sharding, data, self._timeline, tuned.model, objective, groups)
            return
        self._started, self._write = time.perf_counter(), tuned.save
        self._run(
            Trainer(
                tuned.model,
                objective,
                data.to_train,
                options,
                groups=groups,
                eval_rows=data.evaluation,
                cluster=self._cluster,
            )
        )

    def _run(self, trainer: Trainer[Any]) -> None:
        cluster, folder, checkpoint = self._cluster, self._folder, self._start.checkpoint
        trained = sum(count_elements(group["params"]) for group in trainer.groups)  # an average may have more
        if cluster.device.type == "cpu":
            keep_freed_memory()
        with cluster.together():
            if cluster.is_first and not self._identity:
                self._identity = identity_of(
                    self._asked, cluster.sharding, self._data, trainer.total_steps, self._labels
                )
        stops, can_save = StopRequests(folder.path, cluster), not cluster.sharding.uses_nvme
        reference = Reference(trainer._starting, folder, cluster)
        reference.read(self._identity, self._data, bool(checkpoint or folder.continues))
        with stops.listening() if can_save else nullcontext(), self._reporting_the_end(trainer.state.position):
            if reference.is_needed:  # of the starting weights, so before a checkpoint's take their place
                self._begin()
                reference.complete(stops)
            if checkpoint:
                restore(trainer, checkpoint, cluster)
                trainer.state.position.cursor = self._start.course.cursor or trainer.state.position.cursor
            if not reference.is_needed:  # a checkpoint that does not fit has then changed nothing
                self._begin()
            keeper = Keeper(trainer, lambda place: self._describe(trainer, place), stops, self.options, folder, cluster)
            try:
                with saving_the_last_good_step(trainer, keeper if can_save else None):
                    self._train(trainer, keeper if can_save else None)
            except Stopped as stop:
                keeper.save()
                when = f"after step {keeper.step} of {trainer.total_steps}, and saved {folder.checkpoints.path(keeper.step)}"
                raise stops.answer(stop, when) from None
            self._finish(trainer, trained, stops)
        say(f"Saved the result in {folder.path}.")

    @contextmanager
    def _reporting_the_end(self, at: Position) -> Iterator[None]:
        """An error gets its cause and its way out. `open_run` does some of that too, but the status needs the words."""
        sharding, on_cpu = self._cluster.sharding, self._cluster.device.type == "cpu"

        def last_words(text: str) -> str:
            self._status.record_a_fault(at, text)
            return f"{text}\n{self._folder.how_to_go_on()}"

        def longest_trained() -> int:
            return trained_rows.longest_trained(self._data, self.options, at.steps, at.cursor)

        watch.current().last_words = last_words
        with (
            self._status.recording_the_end(at),
            advising(self._folder.how_to_go_on),
            noticing_lost_ranks(),
            naming_remedies(self.options, sharding, on_cpu, longest_trained),
        ):
            yield

    def _begin(self) -> None:
        checkpoint = self._start.checkpoint
        with self._cluster.together():
            if self._cluster.is_first:
                if checkpoint:  # its lines replace those of the steps that will be run again
                    self._lines = [*map(json.loads, (checkpoint.path / "state" / METRICS).read_bytes().splitlines())]
                self._folder.start(checkpoint.path if checkpoint else None, checkpoint.step if checkpoint else 0)
                with self._folder.staging() as aside:
                    self._write_records(aside)
                    if self.options.val_size:
                        places = dict.fromkeys(row.place for row in self._data.evaluation)
                        (aside / "held_out.jsonl").write_text(as_json_lines([*map(asdict, places)]), "utf-8")
                with writing(self._folder.path):
                    self._status.begin()
        self._lines, self._folder.has_started = self._cluster.broadcast(self._lines, 0), True

    def _train(self, trainer: Trainer[Any], keeper: Keeper | None) -> None:
        with ExitStack() as stack:
            with self._cluster.together():
                journal = Journal(trainer, self.options, self._folder, stack) if self._cluster.is_first else None

            def on_line(line: Line) -> None:
                self._lines.append(line)
                if journal:
                    with watch.current().training():  # a file system that hangs here has stalled the job
                        journal.on_line(line)

            on_step = journal.on_step if journal else None
            trainer.fit(on_line, on_step=on_step, before_averaging=lambda: self._save(trainer, LAST), watcher=keeper)

    def _finish(self, trainer: Trainer[Any], trained: int, stops: StopRequests) -> None:
        if trainer.skipped_steps == trainer.total_steps:
            if self.options.dtype == "fp16":
                raise TrainingError(
                    "Every step overflowed in fp16, so nothing was trained. Use bf16, or run more steps."
                )
            raise TrainingError("No step had a finite loss and gradient, so nothing was trained.")
        self._save(trainer)
        facts = {
            "recipe": self.options.recipe,
            "global_batch_size": self.options.global_batch_size,
            "micro_batch_tokens": trainer._budget.tokens,
            "steps": trainer.total_steps,
            "skipped_steps": trainer.skipped_steps,
            "trainable_parameters": trained,
            **self._data.summary(trainer.state.position.cursor),
        }
        summary = summarise(self._lines, self._cluster, facts | self._history())
        with self._cluster.together():
            if self._cluster.is_first:  # last of all, so that it marks a finished run
                with self._folder.staging() as aside:
                    (aside / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
                stops.clear()

    def _history(self) -> dict[str, Any]:
        seconds = self._earlier_seconds + time.perf_counter() - self._started
        return {"resumed_at": self._status.resumed_at, "seconds": seconds, "data_changes": self._start.data_changes}

    def _save(self, trainer: Trainer[Any], subfolder: str = "") -> None:
        weights = self._finite(trainer.weights())
        with self._cluster.together():
            if self._cluster.is_first:
                with self._folder.staging() as aside:
                    self._write_weights(weights, aside / subfolder)

    def _describe(self, trainer: Trainer[Any], checkpoint: Path) -> dict[str, Any]:
        """Write the rest of a checkpoint, and return what that adds to its state."""
        weights = self._finite(trainer.state.live_weights())
        with self._cluster.together(), writing(self._folder.path):
            if self._cluster.is_first:
                self._write_weights(weights, checkpoint)
                self._write_records(checkpoint / "state")
                trained_rows.write_record(checkpoint / "state", self._data, self.options, trainer.state.position.steps)
        return {"pinned": self._start.pinned, **self._history()}

    def _write_weights(self, weights: Mapping[str, Tensor], place: Path) -> None:
        place.mkdir(exist_ok=True)
        self._write(weights, place)
        self._data.row_format.tokenizer.save_pretrained(place)

    def _write_records(self, place: Path) -> None:
        note = f"# The run was extended, and kept {json.dumps(pinned)}.\n" if (pinned := self._start.pinned) else ""
        (place / "run.yaml").write_text(note + dump_config(self._asked), "utf-8")
        (place / IDENTITY).write_text(json.dumps(self._identity) + "\n", "utf-8")
        (place / METRICS).write_text(as_json_lines(self._lines), "utf-8")

    def _finite(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if not all(self._cluster.gather(all(weight.isfinite().all() for weight in weights.values()))):
            raise TrainingError("The last update made the weights non-finite, so they were not saved.")
        return weights
