"""Loading a model that may be larger than the memory."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from transformers.integrations.accelerate import load_offloaded_parameter

from shardtune.model.base_model import load_pretrained
from shardtune.model.spec import ModelSpec
from shardtune.model.stored import stored_dtype
from shardtune.model.towers import is_inside


def load_mapped(options: ModelSpec, scratch: Path) -> Any:
    """The model as it is stored, with its weights mapped from their files and not in memory.

    Those that Transformers must rearrange, such as stacked experts, are written to `scratch` first.
    """
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    dtype = stored_dtype(options) or "auto"
    model = load_pretrained(options, dtype=dtype, device_map={"": "disk"}, offload_folder=str(scratch))
    ties = model.all_tied_weights_keys
    mapped = {
        name: torch.zeros_like(tensor, device="cpu")
        if any(is_inside(name, module) for module in getattr(model, "new_modules", ()))
        else load_offloaded_parameter(model, name)
        for name, tensor in model.state_dict().items()
        if tensor.is_meta and name not in ties
    }
    for hook in filter(None, (vars(module).get("_hf_hook") for module in model.modules())):
        hook.offload = False  # or its removal would look for every weight, the missing ones too
    remove_hook_from_module(model, recurse=True)
    del model.hf_device_map
    model.load_state_dict(mapped, strict=False, assign=True)
    for name, source in ties.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, model.get_parameter(source))
    return model
