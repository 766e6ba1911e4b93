"""What decides a run's result. A checkpoint resumes only if nothing has changed that its steps depended on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardtune.checkpoint.stored_options import changed_options, stored_options, warn_of_removed_options
from shardtune.checkpoint.trained_rows import (
    DataOrder,
    Progress,
    TrainedRowsChanged,
    changed_sizes,
    follow_rows,
    follow_stream,
)
from shardtune.data.digests import digest_of
from shardtune.data.loading import Examples
from shardtune.data.table import Rows
from shardtune.model.fingerprint import source_fingerprints
from shardtune.model.stored_quantisation import is_stored_quantised
from shardtune.options.data import TOKEN_OPTIONS, TURN_OPTIONS, DataOptions
from shardtune.options.fields import Options
from shardtune.options.model import ADAPTER_SHAPE
from shardtune.options.recipes import OF_GENERATING, RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.options.templates import SETTING_OPTIONS
from shardtune.options.training import PLATEAU
from shardtune.saved_result import spec_of_result

Identity = dict[str, Any]

# These are judged by what they lead to (the files' contents, the rows' tokens, the steps), so a folder may move.
_BY_OUTCOME = {
    *("model_revision", "teacher_revision", "ref_model_adapters", "num_train_epochs", "max_steps"),
    *(DataOptions.model_fields.keys() - {"recipe", *TOKEN_OPTIONS}),
}
# A stream is read again, to compare its rows, only if its files or one of these have changed.
_OF_A_STREAM = {"encoding", "buffer_size", "columns", "system", "cutoff_len", "max_samples", "val_size", *TURN_OPTIONS}
_OF_A_STREAM |= {"mix_strategy", "interleave_probs", *SETTING_OPTIONS}


@dataclass
class Comparison:
    """Each difference is a line."""

    refused: list[str] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)  # changes to data that has not been trained
    has_other_evaluation: bool = False
    data_order: DataOrder = field(default_factory=DataOrder)


def identity_of(options: RecipeOptions, sharding: Sharding, data: Examples, steps: int, labels: list[str]) -> Identity:
    """Needs the model's files, and so may download them."""
    return {
        "options": stored_options(options),
        "loss_scaling": sharding.loss_scaling if options.dtype == "fp16" else {},
        "world_size": sharding.ranks,
        "batch_per_rank": sharding.batch_per_rank,
        "steps": steps,
        "sources": source_fingerprints(options) | _frozen_fingerprints(options),
        "is_stored_quantised": is_stored_quantised(options),
        "stream": [source.digests for source in data.stream.sources] if data.stream else [],
        "classes": data.declared_classes(),
        "labels": labels,
        "drops_copies": data.drops_copies,
        "data": {"training": _describe(data.train), "evaluation": _describe(data.evaluation)},
    } | ({"processor": data.processor.digest} if data.processor else {})


def _frozen_fingerprints(options: RecipeOptions) -> dict[str, str | None]:
    each = ((name, source_fingerprints(spec_of_result(one))) for name, one in options.frozen_models().items())
    return {name: " ".join(filter(None, own.values())) for name, own in each}


def _describe(rows: Rows) -> dict[str, Any]:
    lengths = np.minimum(rows.full_lengths(), rows.cut.length) if rows.cut else rows.full_lengths()
    return {"rows": len(rows), "tokens": int(lengths.sum()), "digest": digest_of(rows.digests)}


def changed_settings(before: Identity, now: Identity, kind: type[Options]) -> Iterator[str]:
    """Each change that would alter the result, apart from those to the data and to the run's length."""
    free = _BY_OUTCOME - {"streaming"} | {name for name in kind.model_fields if not kind.affects_result(name)}
    free |= (sources := before["sources"].keys() & now["sources"].keys())
    if now["options"]["swa_start"] != "auto" and not now["options"]["load_best_model_at_end"]:
        free |= {"eval_on_each_dataset", "greater_is_better", "metric_for_best_model", *OF_GENERATING}
        free |= {"eval_steps"} if now["options"]["lr_scheduler_type"] != PLATEAU else set()
    if now["options"]["adapter_name_or_path"]:  # it has a shape of its own
        free |= {*ADAPTER_SHAPE, *TOKEN_OPTIONS}
    if now["options"]["dtype"] == "auto":  # a check on the login node cannot know what that will be
        free |= {"dtype"}
    if now.get("is_stored_quantised"):  # the files have always decided, whatever a run recorded
        free |= {"quantization_bit"}
    changed = changed_options(before["options"], now["options"], kind)
    if "recipe" in changed:
        yield changed["recipe"]
        return
    yield from (text for name, text in changed.items() if name not in free)

    if before["loss_scaling"] != now["loss_scaling"] and before["options"]["dtype"] == now["options"]["dtype"]:
        yield f"the DeepSpeed file's fp16 section was {before['loss_scaling']}, and is {now['loss_scaling']}"
    for name in sorted(sources, reverse=True):
        if before["sources"][name] != now["sources"][name]:
            yield changed.get(name, f"the files of {now['options'][name]} have changed")
    if before.get("quantised_experts", False) != now.get("quantised_experts", False):  # only a reference records it
        yield "the experts are held in other bits"
    if "processor" in before and before["processor"] != now.get("processor", before["processor"]):
        yield changed.get("image_max_pixels", "the settings of the model's image processor have changed")
    if before.get("classes", []) != now["classes"]:
        yield "the classes that the training files declare have changed, or their order has"


def compare(
    before: Identity, now: Identity, data: Examples, options: RecipeOptions, progress: Progress | None
) -> Comparison:
    """Without `progress`, any row may have been trained. A longer run is no difference."""
    found = Comparison([*changed_settings(before, now, type(options))])
    changed = changed_options(before["options"], now["options"], type(options))
    if {"recipe", "streaming", "seed", "shuffle", "global_batch_size"} & changed.keys():
        return found  # the steps have other rows anyway
    warn_of_removed_options(before["options"], type(options))
    of_data = [text for name, text in changed.items() if name in DataOptions.model_fields]
    old, new = before["data"], now["data"]
    try:
        if data.stream:
            is_same = before["stream"] == now["stream"] and not _OF_A_STREAM & changed.keys()
            is_same = is_same and not changed_sizes(old["training"], new["training"], data.train)
            if not is_same or data.stream.has_images:  # only reading them tells whether those have changed
                found.data_order = DataOrder(cursor=follow_stream(data.stream, options, progress, is_same))
                found.allowed += ["the stream has changed, after the rows that have been trained"] * (not is_same)
        else:
            change, first_epoch = follow_rows(old["training"], new["training"], data.train, options, progress)
            if change and before.get("labels", []) != now["labels"]:
                raise TrainedRowsChanged(f"{change}, and the classifier's head was made for the labels that it had")
            found.allowed += filter(None, [change])
            found.data_order = DataOrder(first_epoch=first_epoch)
    except TrainedRowsChanged as error:
        found.refused += [str(error), *of_data]
        return found
    if sizes := changed_sizes(old["evaluation"], new["evaluation"], data.evaluation):
        change = f"the evaluation data {sizes}"
        if options.lr_scheduler_type == PLATEAU:
            found.refused.append(f"{change}, and the {PLATEAU} schedule compares its loss with the earlier ones")
        elif options.chooses_the_result:
            found.refused.append(f"{change}, and {options.choosers[0]} compares its metrics with the earlier ones")
        found.has_other_evaluation = True
        found.allowed.append(change)
    fewest = progress.steps if progress and old["training"]["rows"] != new["training"]["rows"] else before["steps"]
    if now["steps"] < fewest:
        found.refused.append(f"the run had {before['steps']} steps, and has {now['steps']}: it may only grow")
    return found
