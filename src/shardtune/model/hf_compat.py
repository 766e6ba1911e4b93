"""The private attributes of Transformers and PEFT that shardtune depends on. Check them when either is upgraded."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

Override = tuple[Any, str, Any]  # an object, the name of one of its attributes, and the value to give it
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a module calls it as (function, *inputs)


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
    """Saving reverses the renamings made on loading. Under ZeRO-3 Transformers also keeps those that it did not use."""
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def fp32_patterns(model: Any, dtype: Any) -> list[str]:
    """Globs for the tensors that Transformers keeps in fp32 when it loads the model in `dtype`."""
    return [*model._get_dtype_plan(dtype)]
