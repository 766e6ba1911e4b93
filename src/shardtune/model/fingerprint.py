"""Telling whether a model or an adapter is still the one that a run began with, wherever its files now are."""

import hashlib
import json
import os
from collections.abc import Sequence

from transformers.utils import cached_file

from shardtune.options.model import AdapterOptions, ModelOptions
from shardtune.pretrained import reading
from shardtune.text_files import read_text

# In Transformers' order of preference.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_THE_MODEL = ("transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path")
# Training changes whole tensors, so evenly spaced samples notice it without reading many gigabytes.
_SAMPLES, _SAMPLE_BYTES = 512, 8192


def source_fingerprints(options: ModelOptions) -> dict[str, str | None]:
    """By the option that names each."""
    adapter = options.adapter_name_or_path if isinstance(options, AdapterOptions) else None
    model = _fingerprint(options.model_name_or_path, options.model_revision, "config.json", _MODEL_FILES)
    return {
        "model_name_or_path": model,
        "adapter_name_or_path": adapter and _fingerprint(adapter, None, "adapter_config.json", _ADAPTER_FILES),
    }


def _fingerprint(source: str, revision: str | None, config: str, weights: Sequence[str]) -> str:
    def find(name: str) -> str | None:
        path: str | None = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        return path

    with reading("the model", source):
        settings = json.loads(read_text(path)) if (path := find(config)) else {}
        kept = {name: value for name, value in settings.items() if name not in _NOT_THE_MODEL}
        digest = hashlib.sha256(json.dumps(kept, sort_keys=True).encode())
        paths = [next(filter(None, map(find, weights)), None)]
        if paths[0] and paths[0].endswith(".json"):
            paths = [find(name) for name in sorted(set(json.loads(read_text(paths[0]))["weight_map"].values()))]
        for path in filter(None, paths):
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
