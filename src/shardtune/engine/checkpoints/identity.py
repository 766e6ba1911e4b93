"""What decides a run's result. A checkpoint resumes only under the identity that it was saved with."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardtune.data.examples import Examples
from shardtune.data.table import Example
from shardtune.model.fingerprint import source_fingerprints
from shardtune.options.data import DataOptions
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.model import ADAPTER_SHAPE
from shardtune.options.output import OutputOptions
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.options.training import PLATEAU

Identity = dict[str, Any]

# These are judged by what they lead to (the files' contents, the rows' tokens, the steps), so a folder may move.
_BY_OUTCOME = {
    *("model_name_or_path", "model_revision", "adapter_name_or_path", "num_train_epochs", "max_steps"),
    *(DataOptions.model_fields.keys() - {"recipe"}),
}
_WITHOUT_EFFECT = {
    *("zero_stage", "deepspeed", "micro_batch_tokens", "gradient_checkpointing", "fast_path", "trust_remote_code"),
    *("logging_steps", *OutputOptions.model_fields),
}
# Only the first of a stream's rows can be compared, so what shapes the others must stay.
_OF_A_STREAM = {
    *("streaming", "buffer_size", "columns", "system", "cutoff_len", "max_samples", "val_size", "train_on_prompt"),
    "mask_history",
}
_MOST_DIGESTS = 256


def identity_of(options: RecipeOptions, sharding: Sharding, data: Examples, steps: int) -> Identity:
    """Needs the model's files, and so may download them."""
    return {
        "options": options.model_dump(mode="json", exclude={*OutputOptions.model_fields, *DryRunOptions.model_fields}),
        "loss_scaling": sharding.loss_scaling if options.dtype == "fp16" else {},
        "world_size": sharding.ranks,
        "batch_per_rank": sharding.batch_per_rank,
        "steps": steps,
        "sources": source_fingerprints(options),
        "stream": [source.digests for source in data.stream.sources] if data.stream else [],
        "classes": data.declared_classes(),
        "data": {part: _describe(rows, math.ceil(len(rows) / _MOST_DIGESTS)) for part, rows in _parts(data).items()},
    }


def _parts(data: Examples) -> dict[str, Sequence[Example]]:
    return {"training": data.train, "evaluation": data.evaluation}


def _describe(rows: Sequence[Example], block: int) -> dict[str, Any]:
    """A digest for each block of rows, so that a change can be located."""
    digests, block = [], max(block, 1)
    for start in range(0, len(rows), block):
        digest = hashlib.sha256()
        for row in rows[start : start + block]:
            digest.update(len(row.ids).to_bytes(4, "little") + row.ids.astype("<i4").tobytes() + row.trained.tobytes())
            if row.label is not None or row.split:
                digest.update(json.dumps([row.label, row.split, row.types is not None and row.types.tolist()]).encode())
        digests.append(digest.hexdigest()[:16])
    return {"rows": len(rows), "tokens": sum(len(row.ids) for row in rows), "block": block, "digests": digests}


def differences(before: Identity, now: Identity, data: Examples) -> Iterator[str]:
    """Each change that would alter the result, in a line. A longer run is none."""
    free = _BY_OUTCOME | _WITHOUT_EFFECT
    if now["options"]["lr_scheduler_type"] != PLATEAU:
        free |= {"eval_steps"}
    if now["options"]["adapter_name_or_path"]:  # it has a shape of its own
        free |= set(ADAPTER_SHAPE)
    if now["options"]["dtype"] == "auto":  # a check on the login node cannot know what that will be
        free |= {"dtype"}
    if is_stream := bool(before.get("stream") or now["stream"]):
        free -= _OF_A_STREAM
    changed = _changed_options(before["options"], now["options"])
    if "recipe" in changed:
        yield changed["recipe"]
        return
    yield from (text for name, text in changed.items() if name not in free)

    if before["loss_scaling"] != now["loss_scaling"] and before["options"]["dtype"] == now["options"]["dtype"]:
        yield f"the DeepSpeed file's fp16 section was {before['loss_scaling']}, and is {now['loss_scaling']}"
    for name in before["sources"]:
        if before["sources"][name] != now["sources"][name]:
            yield changed.get(name, f"the files of {now['options'][name]} have changed")
    if before.get("classes", []) != now["classes"]:
        yield "the classes that the training files declare have changed, or their order has"
    if is_stream and before.get("stream") != now["stream"] and "streaming" not in changed:
        yield changed.get("dataset", "the streamed files have changed")
    elif lines := [*_changed_rows(before["data"], now["data"], data)]:
        yield from lines + [text for name, text in changed.items() if name in DataOptions.model_fields and name in free]
    elif now["steps"] < before["steps"] and "global_batch_size" not in changed:
        yield f"the run had {before['steps']} steps, and has {now['steps']}: it may only grow"


def _changed_options(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """An option that a later release adds had its default in an earlier one."""

    def text(name: str, value: Any) -> str:
        if name in ("target_modules", "modules_to_save") and not isinstance(value, str):
            value = sorted(value)
        if name == "lr_scheduler_kwargs":  # the order of lr_multipliers does matter: it names the groups
            value = dict(sorted(value.items()))
        if isinstance(value, float) and value.is_integer() and not name.endswith("_start"):  # there, 1 is not 1.0
            value = int(value)
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    defaults = {name: field.default for name, field in RecipeOptions.model_fields.items()}
    pairs = {name: (text(name, before.get(name, defaults.get(name))), text(name, value)) for name, value in now.items()}
    return {name: f"{name} was {old}, and is {new}" for name, (old, new) in pairs.items() if old != new}


def _changed_rows(before: Mapping[str, Any], now: Mapping[str, Any], data: Examples) -> Iterator[str]:
    for part, rows in _parts(data).items():
        old, new = before[part], now[part]
        if old == new:
            continue
        pairs = zip([*old["digests"], None], [*_describe(rows, old["block"])["digests"], ""], strict=False)
        first = old["block"] * next(index for index, (one, other) in enumerate(pairs) if one != other)
        where = (
            f"{'at' if old['block'] == 1 else 'at or soon after'} {rows[first].place}" if rows[first:] else "at its end"
        )
        yield (
            f"the {part} data had {old['rows']:,} rows of {old['tokens']:,} tokens, and has {new['rows']:,} of "
            f"{new['tokens']:,}; the first difference is {where}"
        )
