"""All that a recipe's run decides and checks before it loads its model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardtune.callbacks.trackers import check_trackers
from shardtune.checkpoint.hashing import hash_for_resuming
from shardtune.checkpoint.resuming import Start, find_start, timeline_of
from shardtune.checkpoint.tensors import TensorReader
from shardtune.console import say
from shardtune.data.loading import Examples
from shardtune.distributed.cluster import Cluster, noticing_lost_ranks
from shardtune.errors import UserError
from shardtune.job import watch
from shardtune.model.classes import belong_to, both_classes
from shardtune.model.inherited import QUANTISED_EXPERTS
from shardtune.model.tuned import Resumed
from shardtune.options.recipes import RecipeOptions
from shardtune.options.submission import current_submission
from shardtune.output.folder import RunFolder
from shardtune.pretrained import adapter_json, load_config
from shardtune.run.evaluation_setup import EvaluationSetup
from shardtune.run.idle_ranks import warn_of_idle_ranks
from shardtune.run.remedies import naming_remedies
from shardtune.run.shipping import check_shipping, upload_result

_ADAPTER = "adapter_model.safetensors"


class RunPlan:
    """`options` are those to train with. They differ from those `asked` for where an extended run keeps a setting."""

    def __init__(
        self, options: RecipeOptions, cluster: Cluster, folder: RunFolder, data: Examples, start: Start
    ) -> None:
        self.labels, self.data = data.labels(), start.data_order.applied_to(data)
        self.cluster, self.folder, self.start = cluster, folder, start
        self.asked = options.replace(global_batch_size=start.global_batch_size or options.global_batch_size)
        self.options = self.asked.replace(**start.pinned)
        self.timeline = timeline_of(self.options, self.data)
        self.evaluation = EvaluationSetup(self.options, self.data)
        self.resumed: Resumed | None = None

    def read_checkpoint(self) -> None:
        """Learn what the model must be like to fit the checkpoint. Every rank must call this."""
        if not (checkpoint := self.start.checkpoint):
            return
        state = [checkpoint.path / name for name in checkpoint.files if name.startswith("state/tensors-")]
        names = TensorReader(state, self.cluster).names
        trained = [name.removeprefix("weights/") for name in names if name.startswith("weights/")]
        adapter = [checkpoint.path / name for name in checkpoint.files if name == _ADAPTER]
        files, found = ("adapter_config.json", "quantization_config.json"), [dict[str, Any]()] * 2
        if adapter and self.cluster.is_first:
            found = [adapter_json(str(checkpoint.path), name) for name in files]
        (config, quantisation), read = self.cluster.broadcast(found, 0), TensorReader(adapter, self.cluster)
        experts = QUANTISED_EXPERTS in quantisation
        self.resumed = Resumed(trained, config or None, read, checkpoint.state.get("has_reference", True), experts)
        if classes := both_classes(load_config(self.options)):
            text_only = belong_to(trained, *reversed(classes))
            if text_only != self.options.text_only and (text_only or belong_to(trained, *classes)):
                say(f"The run began with the class {type(classes[text_only]).__name__}, and keeps it.")
                self.options, self.asked = (one.replace(text_only=text_only) for one in (self.options, self.asked))


def _check_images(options: RecipeOptions, data: Examples) -> None:
    if options.unfrozen_parts and options.do_train and not data.trains_on_images:
        raise UserError(f"freeze_{options.unfrozen_parts[0]} is false, and no training row has an image. Leave it out.")
    if options.text_only and data.processor:
        raise UserError("text_only loads the model without its vision tower, and the rows have images. Leave it out.")


@contextmanager
def planning(options: RecipeOptions, cluster: Cluster, folder: RunFolder, data: Examples) -> Iterator[RunPlan | None]:
    """Make every check that needs no model, and hold the folder. Gives None if there is nothing to train.

    Every rank must enter. In a dry run, models that are made inside it have no weights.
    """
    submission, start = current_submission(), None
    options = options.replace(template_date=data.row_format.date)
    _check_images(options, data)
    if options.dry_run:
        check_trackers(options.report_to)
        check_shipping(options, folder)
        with torch.device("meta"):
            yield RunPlan(options, cluster, folder, data, Start())
        return
    if not submission:
        say(cluster.describe())
    with watch.watching(options.ddp_timeout) as watcher, ExitStack() as stack:
        stack.callback(folder.unlock)
        watcher.last_words = lambda text: f"{text}\n{folder.how_to_go_on()}"
        cluster.require_same(data.fingerprint(), "data")
        say(data.describe())
        if not options.do_train:
            check_shipping(options, folder)
            with noticing_lost_ranks():
                yield None if submission else RunPlan(options, cluster, folder, data, Start())
            return
        with cluster.together():
            check_trackers(options.report_to)
            check_shipping(options, folder)
            if cluster.is_first and not submission:
                folder.lock()
        hash_for_resuming(folder, cluster)
        with cluster.together():
            if cluster.is_first:
                start = find_start(options, cluster.sharding, data, folder)
        start = cluster.broadcast(start, 0)
        if plan := None if start.is_finished else RunPlan(options, cluster, folder, data, start):
            warn_of_idle_ranks(plan.options, cluster.sharding, data, resumes=bool(start.checkpoint))
            plan.read_checkpoint()
        else:
            say(f"The run in {folder.path} has already finished.")
        if submission:
            submission.is_finished = start.is_finished
        with noticing_lost_ranks(), naming_remedies(options, cluster.sharding, cluster.device.type == "cpu"):
            yield None if submission else plan
    if start.is_finished or not submission:
        upload_result(options, folder)
