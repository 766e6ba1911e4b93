"""Choosing the precision of a merged model. A change of less than half a step between two numbers rounds to nothing."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from shardtune.console import say, warn
from shardtune.errors import UserError
from shardtune.export.weights import merged_linear
from shardtune.model.dtypes import dtype_name
from shardtune.model.lora_layers import ADAPTER, is_linear_adapter
from shardtune.model.quantization import dense_weight

_NOTABLE_LOSS, _UNACCEPTABLE_LOSS = 0.1, 0.5
_SAMPLED_ROWS = 64  # of each tensor


def choose_precision(model: Any, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, float]:
    """`asked`, or else the base's `stored` one if that keeps the training. Also gives the share that is lost."""
    dtype = asked or stored
    lost = 0.0 if dtype.itemsize >= 4 else _share_lost(model, dtype)
    if lost <= _NOTABLE_LOSS:
        return dtype, lost
    text = f"Rounding to {dtype_name(dtype)} would undo {lost:.0%} of what the adapter changes."
    if asked is None:
        say(f"{text} So the files are float32, and should be loaded as that.")
        return torch.float32, 0.0
    if lost > _UNACCEPTABLE_LOSS:
        raise UserError(f"{text} Give --dtype fp32.")
    warn(f"{text} With --dtype fp32 the merge is exact.")
    return dtype, lost


@torch.no_grad()
def _share_lost(model: Any, dtype: torch.dtype) -> float:
    """The mean over tensors. Only the error against the change counts: the rest is noise."""
    shares = []
    for pair in _before_and_after(model):
        before, after = (tensor[:: max(1, len(tensor) // _SAMPLED_ROWS)].double() for tensor in pair)
        change, kept = after - before, after.to(dtype).double() - before.to(dtype).double()
        if size := float(change.square().sum()):
            shares.append(1 - float((kept * change).sum()) / size)
    return max(0.0, fmean(shares or [0.0]))


def _before_and_after(model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            yield from zip(
                module.original_module.parameters(), module.modules_to_save[ADAPTER].parameters(), strict=True
            )
        elif is_linear_adapter(module):
            yield dense_weight(module.get_base_layer()), merged_linear(module)
