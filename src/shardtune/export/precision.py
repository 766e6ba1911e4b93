"""Choosing the precision of a merged model."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from shardtune.console import say, warn
from shardtune.errors import UserError
from shardtune.export.weights import merged, unmerged
from shardtune.model.dtypes import dtype_name
from shardtune.model.lora.layers import ADAPTER
from shardtune.model.rounding import NOTABLE_LOSS, sample, share_lost

_UNACCEPTABLE_LOSS = 0.5


def choose_precision(model: Any, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, float]:
    """`asked`, or else the base's `stored` one if that keeps the training. Also gives the share that is lost."""
    dtype = asked or stored
    lost = 0.0 if dtype.itemsize >= 4 else _share_lost(model, dtype)
    if lost <= NOTABLE_LOSS:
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
    """Every tensor counts alike, so that a new head's large change hides nothing."""
    shares = (share_lost(sample(before), sample(after), dtype) for before, after in _before_and_after(model))
    return max(0.0, fmean([share for share in shares if share is not None] or [0.0]))


def _before_and_after(model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            yield from zip(
                module.original_module.parameters(), module.modules_to_save[ADAPTER].parameters(), strict=True
            )
        elif isinstance(module, LoraLayer):
            yield unmerged(module), merged(module)
