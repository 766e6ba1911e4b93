"""Telling whether a model or an adapter is still the one that a run began with, wherever its files now are."""

import hashlib
import json
import os
from collections.abc import Sequence

from shardtune.hub_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, find_files, weight_files
from shardtune.job.once import once_for_files
from shardtune.options.model import AdapterOptions, ModelOptions
from shardtune.pretrained import reading
from shardtune.text_files import read_text

_NOT_THE_MODEL = ("transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path")
# Training changes whole tensors, so evenly spaced samples notice it without reading many gigabytes.
_SAMPLES, _SAMPLE_BYTES = 512, 8192


def source_fingerprints(options: ModelOptions) -> dict[str, str | None]:
    """By the option that names each."""
    adapter = options.adapter_name_or_path if isinstance(options, AdapterOptions) else None
    model = _fingerprint(options.model_name_or_path, options.model_revision, "config.json", MODEL_WEIGHTS)
    return {
        "model_name_or_path": model,
        "adapter_name_or_path": adapter and _fingerprint(adapter, None, "adapter_config.json", ADAPTER_WEIGHTS),
    }


def _fingerprint(source: str, revision: str | None, config: str, weights: Sequence[str]) -> str:
    with reading("the model", source):
        configs, paths = find_files(source, revision, [config]), weight_files(source, revision, weights)
        return once_for_files("fingerprint", [*configs, *paths], lambda: _digest(configs, paths))


def _digest(configs: Sequence[str], weights: Sequence[str]) -> str:
    settings = json.loads(read_text(configs[0])) if configs else {}
    kept = {name: value for name, value in settings.items() if name not in _NOT_THE_MODEL}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True).encode())
    for path in weights:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
