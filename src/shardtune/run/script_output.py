"""The `output_dir` of a `Trainer` in a user's own script, whose model and rows shardtune knows little about."""

from contextlib import ExitStack
from typing import Any

from shardtune.callbacks.own_optimizer import describe_own_optimizer
from shardtune.callbacks.trackers import check_trackers
from shardtune.checkpoint.finding import find_checkpoint, read_json
from shardtune.checkpoint.hashing import hash_for_resuming
from shardtune.checkpoint.stored_options import changed_options, refuse_changes, stored_options
from shardtune.console import say
from shardtune.distributed.cluster import Cluster
from shardtune.engine.batch_loader import fingerprint
from shardtune.engine.loop import Loop
from shardtune.engine.timeline import Timeline
from shardtune.optim.schedule import warmup_steps
from shardtune.options.training import TrainOptions
from shardtune.output.folder import IDENTITY, RunFolder
from shardtune.run.output import Output


class ScriptOutput(Output):
    def __init__(self, options: TrainOptions, cluster: Cluster, timeline: Timeline) -> None:
        with cluster.together():
            check_trackers(options.report_to)
            folder = RunFolder(options, has_result=False)
        super().__init__(options, cluster, folder)
        self._timeline = timeline

    def _start(self, trainer: Loop[Any], stack: ExitStack) -> None:
        self.identity, trainer.state.saves_all_buffers = self._identity_of(trainer), True
        stack.callback(self.folder.unlock)
        with self.cluster.together():
            if self.cluster.is_first:
                self.folder.lock()
        hash_for_resuming(self.folder, self.cluster)
        with self.cluster.together():
            if self.cluster.is_first:
                if checkpoint := find_checkpoint(self.folder):
                    before = read_json(checkpoint.path / "state" / IDENTITY)
                    refuse_changes(checkpoint.path, self._changes(before, trainer.options))
                    say(checkpoint.describe())
                self.checkpoint = checkpoint
        self.checkpoint = self.cluster.broadcast(self.checkpoint, 0)
        if self.checkpoint:
            trainer.reference.compute()  # while the model has its starting weights
        self._restore(trainer)
        self._begin(trainer)

    def _identity_of(self, trainer: Loop[Any]) -> dict[str, Any]:
        """A stream is not read for it, since that could change what it gives next."""
        data, plan, state = trainer.train_data, self._timeline.snapshots, trainer.state
        facts = {
            "the number of rows": getattr(data, "length", None),
            "the checksum of the first step's rows": None if data.is_stream else fingerprint(next(data.epoch(1)).rows),
            "the number of trained tensors": sum(parameter.requires_grad for parameter in trainer.model.parameters()),
            "the optimizer": describe_own_optimizer(trainer.callbacks) or type(state.optimizer).__name__,
            "the number of warmup steps": warmup_steps(trainer.options, trainer.total_steps),
            "the first step of averaging": plan and plan.first_step,
        }
        return {"options": stored_options(trainer.options), "steps": trainer.total_steps, "script": facts}

    def _changes(self, before: dict[str, Any], options: TrainOptions) -> list[str]:
        if "script" not in before:
            return ["a recipe saved it, and only that recipe can resume it"]
        now, free = self.identity, ("max_steps", "num_train_epochs")
        changed = changed_options(before["options"], now["options"], type(options))
        changes = [text for name, text in changed.items() if options.affects_result(name) and name not in free]
        for name, value in now["script"].items():
            if before["script"].get(name, value) != value:
                changes.append(f"{name} was {before['script'][name]}, and is {value}")
        if now["steps"] < before["steps"]:
            changes.append(f"the run had {before['steps']} steps, and has {now['steps']}: it may only grow")
        return changes
