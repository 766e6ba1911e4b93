"""What an export reads: which folders, of which base, for which task."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardtune.console import warn
from shardtune.data.images.reader import ImageReader
from shardtune.errors import UserError, some_of
from shardtune.model.base_model import empty_model
from shardtune.model.dtypes import DTYPES, dtype_name
from shardtune.model.inherited import trained_bits
from shardtune.model.spec import ModelSpec
from shardtune.model.stored import stored_dtype
from shardtune.model.stored_quantisation import is_stored_quantised
from shardtune.model.vision import vision_sides
from shardtune.options.datasets import matches
from shardtune.options.export import ExportOptions
from shardtune.output.checkpoint_directory import MANIFEST, CheckpointDirectory, Damaged, verify
from shardtune.output.saved_run import FOR_ANSWERING, identity_of_result, trained_options
from shardtune.pretrained import adapter_json, processor_paths, takes_images
from shardtune.saved_result import no_adapter_in, spec_of_adapter, spec_of_model, trained_tokenizer


@dataclass(frozen=True)
class Inputs:
    folders: list[str]  # oldest first
    options: ModelSpec  # the base, with the first folder as its adapter

    @property
    def are_adapters(self) -> bool:
        return bool(self.options.adapter_name_or_path)

    def trained_dtype(self) -> str:
        """That of the run's passes, by its record or else by its quantisation."""
        first = self.folders[0]
        computed = adapter_json(first, "quantization_config.json").get("bnb_4bit_compute_dtype")
        named = next((name for name, dtype in DTYPES.items() if dtype_name(dtype) == computed), "fp32")
        return str(identity_of_result(first).get("options", {}).get("dtype", named))

    def trained_with(self) -> dict[str, Any]:
        """Of the run's options, those that answering with its result needs."""
        base = self.options.model_dump(include={*FOR_ANSWERING}) if self.are_adapters else {}
        known = trained_options(self.folders[-1]) | base
        return {name: known[name] for name in FOR_ANSWERING if known.get(name) is not None}

    def describe(self) -> str:
        bits = self.options.quantization_bit
        base = f" Base: {self.options.model_name_or_path}{f', rounded to {bits} bits' if bits else ''}."
        return f"Reading {some_of(self.folders, 20)}.{base * self.are_adapters}"

    def describe_model(self, asked: torch.dtype | None) -> str:
        count = empty_model(self.options.model_class, self.options).num_parameters()
        dtype = asked or stored_dtype(self.options, may_download=False) or torch.float32
        size = f"about {count * dtype.itemsize / 1e9:,.2f} GB in {dtype_name(dtype)}"
        if not asked and dtype.itemsize < 4:
            size += ", or twice that if only fp32 keeps the training"
        return f"Dry run: nothing is written. The base has {count:,} parameters, so the model's files take {size}."

    def processor(self, adapted: Any, tokenizer: Any) -> Any:
        """That of the images, if the adapter changes what is made of those."""
        base = adapted.get_base_model()
        is_reached = any(weight.requires_grad for side in vision_sides(base) for weight in side.module.parameters())
        has_one = is_reached and takes_images(base.config) and processor_paths(self.options)
        try:
            return ImageReader(base.config, tokenizer, self.options, {}).processor if has_one else None
        except UserError as error:  # another trainer's adapter is merged all the same
            warn(f"The check of the logits has no image, and so does not cover the vision tower. {error}")
            return None

    def tokenizer(self) -> Any:
        """The one that was saved with the training, which has its template."""
        return trained_tokenizer(self.folders[-1], self.options)


def find_inputs(asked: ExportOptions) -> Inputs:
    folders = (
        _checkpoints(asked) if asked.checkpoints else [str(asked.adapter_name_or_path or asked.model_name_or_path)]
    )
    adapter, config = (adapter_json(folders[0], name) for name in ("adapter_config.json", "config.json"))
    if asked.is_of_a_whole_model and (adapter or not config):
        what = "is an adapter. Give it as adapter_name_or_path." if adapter else "has no config.json, and so no model."
        raise UserError(f"model_name_or_path: {folders[0]} {what}")
    if not adapter and (asked.adapter_name_or_path or not config):
        how = " Give it as model_name_or_path." * bool(config)
        raise UserError(f"{no_adapter_in(folders[0])}{how}")
    for folder in folders:
        if Path(folder, MANIFEST).exists():
            try:
                verify(Path(folder))
            except Damaged as damage:
                raise UserError(f"{folder} is damaged: {damage}.") from None
    _require_alike(folders, "adapter_config.json" if adapter else "config.json", asked.swa_space)

    first = folders[0]
    return Inputs(folders, spec_of_adapter(asked, first, not asked.dry_run) if adapter else _of_a_model(asked, first))


def _of_a_model(asked: ExportOptions, folder: str) -> ModelSpec:
    unused = ("model_name_or_path", "model_revision", "quantization_bit", "swa_max_rank", "merge")
    if changed := [name for name in unused[asked.is_of_a_whole_model :] if asked.changed(name)]:
        raise UserError(f"{folder} is a whole model, so {changed[0]} cannot be honoured.")
    if is_stored_quantised(options := spec_of_model(asked, folder)):
        raise UserError(f"{folder} is stored quantised, and only unquantised models can be averaged or converted.")
    return options


def _checkpoints(asked: ExportOptions) -> list[str]:
    found: dict[Path, str] = {}
    for pattern in asked.checkpoints:
        if not (folders := [path for path in matches(os.path.expanduser(pattern)) if os.path.isdir(path)]):
            raise UserError(f"checkpoints: there is no folder {pattern}.")
        for folder in folders:
            directory = CheckpointDirectory(Path(folder))
            found |= {
                Path(path).resolve(): str(path) for path in [*map(directory.path, directory.steps())] or [Path(folder)]
            }
    ordered = [*found.values()]
    if all(re.fullmatch(r"checkpoint-[0-9]+", Path(path).name) for path in ordered):
        ordered.sort(key=lambda path: int(Path(path).name.partition("-")[2]))
    if len(ordered) < (asked.last_checkpoints or 0):
        raise UserError(f"last_checkpoints is {asked.last_checkpoints}, and there are only {len(ordered)}.")
    return ordered[-(asked.last_checkpoints or 0) :]


def _require_alike(folders: Sequence[str], config: str, space: str) -> None:
    def facts(folder: str) -> dict[str, Any]:
        ignored = ["transformers_version", "peft_version", "base_model_name_or_path", "inference_mode", "dtype"]
        ignored += ["target_modules", "exclude_modules"]  # spelt in many ways. Loading each one compares the layers.
        settings = {key: value for key, value in adapter_json(folder, config).items() if key not in ignored}
        settings = {
            key: sorted(map(str, value)) if isinstance(value, list) else value for key, value in settings.items()
        }
        labels = adapter_json(folder, "config.json").get("id2label")
        return {config: bool(settings), **settings, "labels": labels, "quantisation": trained_bits(folder)}

    def origin(folder: str) -> dict[str, Any]:
        if not (identity := identity_of_result(folder)):
            return {}
        options = identity["options"]  # A and B of two starts have nothing in common
        has_factors = space == "factors" and config == "adapter_config.json"
        start = [
            identity["sources"]["adapter_name_or_path"] or (options["seed"], options["init_weights"])
        ] * has_factors
        return {
            "base model": identity["sources"]["model_name_or_path"],
            "start, which only swa_space weights allows": start,
        }

    for folder in folders[1:]:
        for describe in (facts, origin):
            first, other = describe(folders[0]), describe(folder)
            if first and other and (odd := [key for key in first | other if first.get(key) != other.get(key)]):
                raise UserError(f"{folders[0]} and {folder} cannot be averaged: they differ in their {odd[0]}.")
