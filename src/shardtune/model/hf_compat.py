"""The private attributes of Transformers and PEFT that shardtune depends on. Check them when either is upgraded."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from peft.tuners.lora import model as lora_model
from peft.tuners.tuners_utils import BaseTuner
from peft.utils.other import set_additional_trainable_modules
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, modeling_utils
from transformers.core_model_loading import Transpose, revert_weight_conversion
from transformers.integrations import deepspeed

from shardtune.shapes import whole_shape

Override = tuple[Any, str, Any]  # an object, the name of one of its attributes, and the value to give it
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a module calls it as (function, *inputs)


@contextmanager
def unpartitioned() -> Iterator[None]:
    """Models that load in here are whole, also while Transformers is set to load for ZeRO-3."""
    announced, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = announced


@contextmanager
def weightless() -> Iterator[None]:
    """Models that are built in here are on the meta device."""
    with unpartitioned(), torch.device("meta"):
        yield


def add_trainable_tokens(model: Any, indices: Any) -> None:
    """To a PEFT model, whose tables are whole. Inside `get_peft_model`, PEFT's way for ZeRO-3 would need CUDA."""
    base, (name, config) = model.get_base_model(), next(iter(model.peft_config.items()))
    config.trainable_token_indices = indices
    only_tokens = SimpleNamespace(trainable_token_indices=indices, inference_mode=False)
    with unpartitioned():
        set_additional_trainable_modules(base, only_tokens, BaseTuner.get_model_config(base), name)


def opening_files_with(opener: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`from_pretrained` has no argument for how it opens a safetensors file."""
    return mock.patch.object(modeling_utils, "safe_open", opener)


def without_warming_up() -> AbstractContextManager[Any]:
    """Transformers would first allocate a quantised model's whole size on the device."""
    return mock.patch.object(modeling_utils, "caching_allocator_warmup")


def transposing_by_whole_shapes() -> AbstractContextManager[Any]:
    """Qwen3-VL's experts are loaded and saved transposed unless shaped as their parameter, which ZeRO-3 empties."""
    stock = Transpose.convert

    def convert(self: Any, *arguments: Any, model: Any = None, **keywords: Any) -> Any:
        shapes = SimpleNamespace(
            get_parameter=lambda name: SimpleNamespace(shape=whole_shape(model.get_parameter(name)))
        )
        return stock(self, *arguments, model=shapes, **keywords)

    return mock.patch.object(Transpose, "convert", convert)


def is_loaded(parameter: nn.Parameter) -> bool:
    """Whether `from_pretrained` has read it from the files."""
    return getattr(parameter, "_is_hf_initialized", False)


def as_loaded(parameter: nn.Parameter) -> nn.Parameter:
    """So that `from_pretrained` does not initialise it."""
    vars(parameter)["_is_hf_initialized"] = True
    return parameter


@contextmanager
def without_importing_bitsandbytes() -> Iterator[None]:
    """PEFT would import it, which takes seconds, to look for its layers. Until it is imported, no model has any."""

    def is_imported() -> bool:
        return "bitsandbytes" in sys.modules

    with mock.patch.multiple(lora_model, is_bnb_available=is_imported, is_bnb_4bit_available=is_imported):
        yield


@contextmanager
def with_partial_fp8_blocks() -> Iterator[None]:
    """Transformers divides a matrix evenly among its scales. In the files, only the last block is smaller."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stock = Fp8Dequantize._dequantize_one

    def dequantise(self: Any, weight: torch.Tensor, scales: torch.Tensor, *rest: Any, **keywords: Any) -> torch.Tensor:
        sizes, (rows, columns) = self.hf_quantizer.quantization_config.weight_block_size, weight.shape[-2:]
        blocks = sizes and (math.ceil(rows / sizes[0]), math.ceil(columns / sizes[1]))
        if weight.is_floating_point() and scales.shape[-2:] == blocks:
            padded = nn.functional.pad(weight.float(), (0, -columns % sizes[1], 0, -rows % sizes[0]))
            return stock(self, padded, scales, *rest, **keywords)[..., :rows, :columns].contiguous()
        return stock(self, weight, scales, *rest, **keywords)

    with mock.patch.object(Fp8Dequantize, "_dequantize_one", dequantise):
        yield


def checkpointable_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that get a `CHECKPOINT_FUNCTION` when gradient checkpointing is enabled."""
    return [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]


def configs_in(model: nn.Module) -> list[Any]:
    """There can be several: PEFT copies each of its `modules_to_save` together with the config."""
    values = (value for module in model.modules() for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, PreTrainedConfig)}.values())


def custom_attention(model: Any, name: str, attention: Callable[..., Any], mask: Callable[..., Any]) -> list[Override]:
    """Register an attention function and its mask function. Returns the overrides that make the model use them."""
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)
    return [(config, "_attn_implementation_internal", name) for config in configs_in(model)]


def custom_variant(layer: Any, adapter: str, variant: Any) -> list[Override]:
    """Make a LoRA layer compute its adapter with `variant`, which gets the input in its original dtype."""
    return [
        (layer, "lora_variant", layer.lora_variant | {adapter: variant}),
        (layer, "cast_input_dtype_enabled", False),
    ]


def forget_unused_renamings(model: Any) -> None:
    """Saving reverses the renamings made on loading. Under ZeRO-3 Transformers also keeps those that it did not use.

    Nor is the unpacking of quantised files to be reversed.
    """

    def unpacks(conversion: Any) -> bool:
        return any(hasattr(operation, "hf_quantizer") for operation in getattr(conversion, "operations", ()))

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [one for one in conversions if one.was_used() and not unpacks(one)]


def stored_together(name: str) -> str:
    """One stored tensor may hold those of sibling modules, such as a layer's q, k and v. They agree in this."""
    return name.rsplit(".", 2)[0]


def as_stored(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A part of a state dict as `save_pretrained` would write it: without ties, under the original files' names."""
    kept = {name: tensor for name, tensor in state.items() if name not in (model._keys_to_ignore_on_save or ())}
    with transposing_by_whole_shapes():
        stored = revert_weight_conversion(model, modeling_utils.remove_tied_weights_from_state_dict(kept, model))
    return {name: tensor.cpu().contiguous() for name, tensor in stored.items()}


def fp32_patterns(model: Any, dtype: Any) -> list[str]:
    """Globs for the tensors that Transformers keeps in fp32 when it loads the model in `dtype`."""
    return [*model._get_dtype_plan(dtype)]


def plain_version(function: Callable[..., Any]) -> Any:
    """Without its decorators. For a function that runs an optional package's kernel, that is the PyTorch version."""
    if isinstance(function, nn.Module):  # the package `kernels` makes one of a function that the Hub has a kernel for
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def globals_used(function: Callable[..., Any]) -> dict[str, Any]:
    """What a function takes from its module, by name."""
    if not isinstance(plain := plain_version(function), FunctionType):
        return {}
    return {name: plain.__globals__[name] for name in plain.__code__.co_names if name in plain.__globals__}


def with_globals(function: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of a function, without its decorators, that sees these values in place of its module's."""
    plain = plain_version(function)
    copy = FunctionType(plain.__code__, {**plain.__globals__, **values}, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


def has_same_code(first: type, second: type, methods: tuple[str, ...] = ("forward", "_norm")) -> bool:
    """Transformers copies a class into the file of each model that uses it, under that model's name."""

    def code(kind: type, name: str) -> Any:
        found = getattr(plain_version(getattr(kind, name, object)), "__code__", None)
        return found and (found.co_code, found.co_names, found.co_consts[1:])  # the first constant is the docstring

    return all(code(first, name) == code(second, name) for name in methods)
