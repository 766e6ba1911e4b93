"""A model in training, and how to write what was trained in a form that stock libraries load."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor

from shardtune.console import say
from shardtune.model.dtypes import dtype_name, record_dtype
from shardtune.model.hf_compat import transposing_by_whole_shapes
from shardtune.model.inherited import QUANTISED_EXPERTS
from shardtune.model.lora import initialisation
from shardtune.model.lora.decompositions import Factors
from shardtune.model.lora.factors import grow_config
from shardtune.model.lora.layers import ADAPTER
from shardtune.model.quantised_experts import has_quantised_experts
from shardtune.model.rounding import NOTABLE_LOSS, kept_in_fp32, only_shrank, sample, share_lost

Tensors = dict[str, Tensor]


@dataclass
class FullModel:
    """A model of which every weight is trained."""

    model: Any
    dtype: torch.dtype  # of the saved weights, unless it would undo their training
    start: dict[str, Tensor] = field(default_factory=dict)  # a sample of each that `dtype` would round
    frozen: dict[str, Tensor] = field(default_factory=dict)  # whole, at least on the first rank
    base_files: Mapping[str, bytes] = field(default_factory=dict)  # written beside the weights

    def saved_dtype(self, samples: Mapping[str, tuple[Tensor, int]]) -> torch.dtype:
        """From each trained weight's `sample` and size. The many small norms are near 1, where little is ever kept."""
        pairs = {name: (before, samples[name][0]) for name, before in self.start.items()}
        shares = {name: share_lost(*pair, self.dtype) for name, pair in pairs.items() if not only_shrank(*pair)}
        sized = [(share, samples[name][1]) for name, share in shares.items() if share is not None]
        if not sized or (lost := fmean(*zip(*sized, strict=True))) <= NOTABLE_LOSS:
            return self.dtype
        say(f"Rounding to {dtype_name(self.dtype)} would undo {lost:.0%} of the training, so it is saved in float32.")
        return torch.float32

    def save(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        dtype = self.saved_dtype({name: (sample(weight), weight.numel()) for name, weight in weights.items()})
        self.write(self.state_dict(weights, dtype), dtype, folder)

    def state_dict(self, weights: Mapping[str, Tensor], dtype: torch.dtype, has_the_rest: bool = True) -> Tensors:
        """These weights as they are saved. The rest are the buffers and the frozen weights."""
        stored = {name: weight.to(dtype) if name in self.start else weight for name, weight in weights.items()}
        state = _state_dict(self.model, stored)
        if not has_the_rest:
            own = {*stored.values()}
            return {name: tensor for name, tensor in state.items() if tensor in own}
        unrounded = kept_in_fp32(self.model, dtype) if self.frozen else ()
        return state | {name: one if name in unrounded else one.to(dtype) for name, one in self.frozen.items()}

    def write(self, state: Tensors, dtype: torch.dtype, folder: Path) -> None:
        with transposing_by_whole_shapes():
            self.model.save_pretrained(folder, state_dict=state)
        write_files(self.base_files, folder)
        config = copy.deepcopy(self.model.config)
        record_dtype(config, dtype)  # save_pretrained records that of the live weights
        config.save_pretrained(folder)


@dataclass
class AdaptedModel:
    """A frozen base with a LoRA or DoRA adapter."""

    model: Any
    dtype: torch.dtype  # of the saved A and B
    # By layer name: the factors that PiSSA or OLoRA took out of the base.
    initial: dict[str, Factors] = field(default_factory=dict)
    # Frozen tensors that came with a continued adapter, such as its embeddings.
    carried: dict[str, Tensor] = field(default_factory=dict)
    base_files: Mapping[str, bytes] = field(default_factory=dict)  # written beside the weights

    def save(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        config = copy.deepcopy(self.model.peft_config[ADAPTER])
        config.inference_mode = True
        tensors = get_peft_model_state_dict(self.model, _state_dict(self.model, weights), save_embedding_layers=False)
        for name, initial in self.initial.items():
            a, b = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
            tensors[a], tensors[b] = initialisation.on_untouched_base((tensors[a], tensors[b]), initial)
            growth = Fraction(len(tensors[a]), len(tensors[a]) - len(initial[0]))  # the same for every layer
        if self.initial:
            grow_config(config, growth)
        for name, tensor in tensors.items():
            is_factor = ".lora_" in name and "lora_magnitude_vector" not in name
            tensors[name] = tensor.to(self.dtype if is_factor else tensor.dtype, copy=True).contiguous()
        save_file(self.carried | tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        config.save_pretrained(folder)
        write_files(self.base_files, folder)
        if self.model.can_generate():  # `save_pretrained` would refuse the settings of some published models
            self.model.generation_config.to_json_file(folder / "generation_config.json")
        if config.task_type == "SEQ_CLS":  # the model's config names the labels
            stored = copy.deepcopy(self.model.config)
            vars(stored).pop("quantization_config", None)
            stored.save_pretrained(folder)
        if quantization := getattr(self.model.config, "quantization_config", None):
            settings = quantization.to_dict() | ({QUANTISED_EXPERTS: True} if has_quantised_experts(self.model) else {})
            (folder / "quantization_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _state_dict(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The trained weights under all their names, so that ties show, and the model's buffers."""
    whole = {parameter: weights[name] for name, parameter in model.named_parameters() if name in weights}
    state = model.state_dict(keep_vars=True)
    return {
        name: whole.get(tensor, tensor)
        for name, tensor in state.items()
        if tensor in whole or not isinstance(tensor, torch.nn.Parameter)
    }
