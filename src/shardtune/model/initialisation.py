"""The initialisations that start from the base weights: PiSSA, OLoRA and LoftQ."""

from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from torch import Tensor

from shardtune.errors import UserError
from shardtune.model.lora_layers import ADAPTER, factors, has_dora, row_norms
from shardtune.model.quantization import dense_weight

Factors = tuple[Tensor, Tensor]


def check_rank(name: str, layer: Any, method: str) -> None:
    most = min(layer.in_features, layer.out_features)
    if layer.r[ADAPTER] > most:
        raise UserError(f"init_weights {method} needs a lora_rank of at most {most}, the smaller side of {name}.")


@torch.no_grad()
def split_base(layer: Any, method: str, dtype: torch.dtype, saved: Factors | None = None) -> Factors:
    """PiSSA or OLoRA: move a part of the base weight into the adapter, and return the factors it starts with.

    A resumed run gives its `saved` factors, from `on_untouched_base`, since a decomposition on another device need not
    find the same part. Every rank must call this.
    """
    weight = layer.get_base_layer().weight
    with gather_params_ctx(weight):
        storage, original = weight.data, dense_weight(layer.get_base_layer()).to(torch.float32, copy=True)
        weight.data = storage.clone()  # BLAS rounds by alignment, which a mapped file and a gathered shard do not share
        if saved:
            a, b = factors(layer)
            a.copy_(saved[0][-len(a) :])
            b.copy_(-saved[1][:, -len(a) :])
        elif method == "olora":
            layer.olora_init(ADAPTER)
        else:
            layer.pissa_init(ADAPTER, method)
        # What leaves the base must be exactly what the saved adapter takes out again: the factors as stored.
        a, b = factors(layer)
        a.data, b.data = (factor.data.to(dtype).float().contiguous() for factor in (a, b))
        weight.data = storage
        dense_weight(layer.get_base_layer()).copy_(original - layer.scaling[ADAPTER] * b @ a)
    moved = a.detach().to("cpu", copy=True), b.detach().to("cpu", copy=True)
    layer.moved_from_base = moved
    return moved


@torch.no_grad()
def correct_quantisation(layer: Any, unquantised: Tensor) -> None:
    """LoftQ: make sBA the best approximation of what quantising took from the weight.

    One round of the method, because a second would quantise other weights than the untouched base's.
    """
    a, b = factors(layer)
    error = unquantised.to(a.device, torch.float32) - dense_weight(layer.get_base_layer()).float()
    left, values, right = torch.linalg.svd(error, full_matrices=False)
    rank = layer.r[ADAPTER]
    root = (values[:rank] / layer.scaling[ADAPTER]).sqrt()
    a.copy_(root[:, None] * right[:rank])
    b.copy_(left[:, :rank] * root)


@torch.no_grad()
def reset_magnitude(layer: Any) -> None:
    """Start DoRA at a scale of exactly 1. PEFT takes the norm in the base's precision. Every rank must call this."""
    if has_dora(layer):
        base = layer.get_base_layer()
        with gather_params_ctx(base.weight, modifier_rank=None):
            norms = row_norms(dense_weight(base), *factors(layer), layer.scaling[ADAPTER])
        layer.lora_magnitude_vector[ADAPTER].weight.data = norms


def on_untouched_base(trained: Factors, initial: Factors) -> Factors:
    """Factors of the two ranks together, whose product is BA - B0 A0: the change to the base before the split."""
    return torch.cat([trained[0], initial[0]]), torch.cat([trained[1], -initial[1]], dim=1)
