"""Writing a model's files, with one of them in memory at a time."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardtune.errors import UserError
from shardtune.export.weights import Weights
from shardtune.model.dtypes import dtype_name, record_dtype
from shardtune.model.hf_compat import stored_together
from shardtune.model.rounding import kept_in_fp32


def write_model(weights: Weights, folder: Path, dtype: torch.dtype | None, shard_bytes: float) -> None:
    """Under the names of the original files, as `save_pretrained` would."""
    model, config = weights.model, weights.config
    if dtype:
        record_dtype(config, dtype)
    places: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    files = size = total = 0
    for name, tensor in _tensors(weights, config.dtype):
        if shard and size + tensor.nbytes > shard_bytes:
            save_file(shard, folder / str(files), {"format": "pt"})
            shard, files, size = {}, files + 1, 0
        shard[name], places[name], size, total = tensor, files, size + tensor.nbytes, total + tensor.nbytes
    save_file(shard, folder / str(files), {"format": "pt"})

    names = (
        [f"model-{n + 1:05}-of-{files + 1:05}.safetensors" for n in range(files + 1)]
        if files
        else ["model.safetensors"]
    )
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    if files:
        index = {"metadata": {"total_size": total}, "weight_map": {key: names[n] for key, n in places.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `save_pretrained` would refuse the settings of some published models.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _tensors(weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    unrounded, buffers = kept_in_fp32(weights.model, dtype), dict(weights.model.named_buffers())
    for _, names in groupby(weights.makers, stored_together):
        group = {}
        for name in names:
            tensor = weights.makers[name]()
            group[name] = (
                tensor.to(torch.float32 if name in unrounded else dtype) if tensor.is_floating_point() else tensor
            )
            is_unbounded = tensor.isinf() if name in buffers else False  # a range to clip to, for one
            if not (group[name].isfinite() | is_unbounded).all():
                raise UserError(f"{name} is not finite in {dtype_name(dtype)}.")
        for name, tensor in revert_weight_conversion(weights.model, group).items():
            yield name, tensor.clone(memory_format=torch.contiguous_format)
