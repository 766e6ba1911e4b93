"""What an export reads: which folders, of which base, for which task."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from shardtune.console import warn
from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError, some_of
from shardtune.model.base_model import empty_model, language_model_class
from shardtune.model.dtypes import DTYPES, dtype_name
from shardtune.model.fingerprint import source_fingerprints
from shardtune.model.inherited import inherited_bits, inherits_quantised_experts, trained_bits
from shardtune.model.spec import ModelSpec
from shardtune.model.stored import stored_dtype
from shardtune.model.stored_quantisation import follow_storage, is_stored_quantised
from shardtune.options.config_file import read_values
from shardtune.options.datasets import matches
from shardtune.options.export import ExportOptions
from shardtune.options.model import PretrainedOptions
from shardtune.output.checkpoint_directory import MANIFEST, CheckpointDirectory, Damaged, verify
from shardtune.output.folder import IDENTITY
from shardtune.pretrained import adapter_json, load_config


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
        return str(_identity(first).get("options", {}).get("dtype", named))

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

    def tokenizer(self) -> Any:
        """The one that was saved with the training, which has its template."""
        own = PretrainedOptions(model_name_or_path=self.folders[-1], trust_remote_code=self.options.trust_remote_code)
        return load_tokenizer(own if adapter_json(self.folders[-1], "tokenizer_config.json") else self.options)


def find_inputs(asked: ExportOptions) -> Inputs:
    folders = [asked.adapter_name_or_path] if asked.adapter_name_or_path else _checkpoints(asked)
    adapter = adapter_json(folders[0], "adapter_config.json")
    if not adapter and not (asked.checkpoints and adapter_json(folders[0], "config.json")):
        how = (
            " Its run is not finished: give one of its checkpoints."
            if CheckpointDirectory(Path(folders[0])).steps()
            else ""
        )
        whole = " It is a whole model already." if adapter_json(folders[0], "config.json") else how
        raise UserError(f"{folders[0]} has no adapter_config.json.{whole}")
    for folder in folders:
        if Path(folder, MANIFEST).exists():
            try:
                verify(Path(folder))
            except Damaged as damage:
                raise UserError(f"{folder} is damaged: {damage}.") from None
    _require_alike(folders, "adapter_config.json" if adapter else "config.json", asked.swa_space)

    return Inputs(folders, _of_an_adapter(asked, folders[0], adapter) if adapter else _of_a_model(asked, folders[0]))


def _spec(asked: ExportOptions, is_classifier: bool, **values: Any) -> ModelSpec:
    spec = ModelSpec(
        model_class=None,
        trust_remote_code=asked.trust_remote_code,
        text_only=asked.text_only,
        is_trained=False,
        **values,
    )
    classifier = transformers.AutoModelForSequenceClassification
    return spec.replace(model_class=classifier if is_classifier else language_model_class(load_config(spec)))


def _of_a_model(asked: ExportOptions, folder: str) -> ModelSpec:
    unused = ("model_name_or_path", "model_revision", "quantization_bit", "swa_max_rank", "merge")
    if changed := [name for name in unused if asked.changed(name)]:
        raise UserError(f"{folder} is a whole model, so {changed[0]} cannot be honoured.")
    is_classifier = "SequenceClassification" in str(adapter_json(folder, "config.json").get("architectures"))
    if is_stored_quantised(options := _spec(asked, is_classifier, model_name_or_path=folder)):
        raise UserError(f"{folder} is stored quantised, and only unquantised models can be averaged.")
    return options


def _of_an_adapter(asked: ExportOptions, folder: str, adapter: dict[str, Any]) -> ModelSpec:
    if (task := adapter.get("task_type")) not in ("SEQ_CLS", "CAUSAL_LM", None):
        raise UserError(f"{folder} is for PEFT's task {task}, which no recipe trains.")
    options = _spec(asked, task == "SEQ_CLS", **_base(asked, folder, adapter), adapter_name_or_path=folder)
    bits = asked.quantization_bit if "quantization_bit" in asked.model_fields_set else inherited_bits(options, folder)
    options = follow_storage(
        options.replace(quantization_bit=bits, quantises_experts=inherits_quantised_experts(folder))
    )
    began = _identity(folder).get("sources", {}).get("model_name_or_path")
    if began and not asked.dry_run and began != source_fingerprints(options)["model_name_or_path"]:
        text = f"The files of {options.model_name_or_path} are not those that {folder} was trained on."
        if not asked.model_name_or_path:
            raise UserError(f"{text} Name the base with model_name_or_path, and model_revision if it has moved on.")
        warn(text)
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


def _of_the_run(folder: str, name: str) -> Path | None:
    """A run's record, for its result, one of its checkpoints or its last iterate."""
    places = [Path(folder), Path(folder, "state"), *[Path(folder).resolve().parent] * (Path(folder).name == "last")]
    return next((place / name for place in places if (place / name).is_file()), None)


def _identity(folder: str) -> dict[str, Any]:
    path = _of_the_run(folder, IDENTITY)
    return adapter_json(str(path.parent), IDENTITY) if path else {}


def _base(asked: ExportOptions, folder: str, adapter: dict[str, Any]) -> dict[str, Any]:
    name, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
    if path := _of_the_run(folder, "run.yaml"):  # there a folder's path is absolute
        with suppress(UserError):
            name = read_values(str(path)).get("model_name_or_path", name)
    if asked.model_name_or_path:
        name, revision = asked.model_name_or_path, None
    if not name or (name.startswith(("/", ".")) and not os.path.isdir(name) and not asked.model_name_or_path):
        raise UserError(f"The base of {folder} ({name or 'not named'}) is not here. Give model_name_or_path.")
    return {"model_name_or_path": name, "model_revision": asked.model_revision or revision}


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
        if not (identity := _identity(folder)):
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
