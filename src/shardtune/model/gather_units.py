"""Which weights ZeRO-3 gathers together, and what it leaves on a rank."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.model.quantization import scales
from shardtune.model.vision import vision_of


def gathered_with(module: nn.Module) -> list[nn.Parameter]:
    """What calling a module gathers, in one collective: all of a Transformers model's layer.

    Any other module that reads its children's weights without calling them lists these as `borrowed_parameters`.
    """
    if isinstance(module, GradientCheckpointingLayer):
        return [*module.parameters()]
    return [*getattr(module, "borrowed_parameters", ())]


def frozen_bytes(model: nn.Module) -> int:
    """What this rank keeps of the frozen weights between passes, with the scales of quantised ones."""
    tensors, visions = [], filter(None, map(vision_of, model.modules()))
    held = [model, *(module for vision in visions for module in vision.set_aside)]
    for weight in (parameter for module in held for parameter in module.parameters() if not parameter.requires_grad):
        tensors += [getattr(weight, "ds_tensor", weight), getattr(weight, "ds_secondary_tensor", None), *scales(weight)]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
