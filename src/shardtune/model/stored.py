"""What the headers of a model's files tell, without reading its weights."""

import json
import math
from collections import Counter
from contextlib import suppress

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from shardtune.hub_files import find_file, pinned
from shardtune.options.model import PretrainedOptions
from shardtune.pretrained import load_config
from shardtune.text_files import read_text

_UNREADABLE = (OSError, SafetensorError, ValueError, KeyError)  # loading the model names such a fault
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def _find(options: PretrainedOptions, name: str, may_download: bool) -> str | None:
    source, revision = options.model_name_or_path, options.model_revision
    with suppress(OSError):
        if may_download:
            return find_file(source, revision, name)
        path: str | None = cached_file(source, name, revision=pinned(source, revision), local_files_only=True)
        return path
    return None


def _files(options: PretrainedOptions, may_download: bool) -> dict[str, str]:
    """By the name of each tensor."""
    with suppress(*_UNREADABLE):
        if path := _find(options, SAFE_WEIGHTS_NAME, may_download):
            with safe_open(path, "pt") as file:
                return dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        if path := _find(options, SAFE_WEIGHTS_INDEX_NAME, may_download):
            return dict(json.loads(read_text(path))["weight_map"])
    return {}


def stored_names(options: PretrainedOptions) -> list[str]:
    """Of the model's tensors, if its files are on this machine. Nothing is downloaded."""
    return [*_files(options, may_download=False)]


def stored_dtype(options: PretrainedOptions, may_download: bool = True) -> torch.dtype | None:
    """That of most of its numbers. The config's, which can be wrong, counts only where the files do not tell."""
    counts = Counter[str]()
    names = sorted({*_files(options, may_download).values()})
    for path in filter(None, (_find(options, name, may_download) for name in names)):
        with suppress(*_UNREADABLE), safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return _FLOATS.get(max(counts, key=counts.__getitem__, default="")) or load_config(options).dtype
