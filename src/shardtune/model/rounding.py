"""What half precision keeps of a training. A change of less than half a step between two numbers rounds to nothing."""

import copy
import re
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import local_torch_dtype

from shardtune.model.dtypes import record_dtype
from shardtune.model.hf_compat import fp32_patterns, weightless

NOTABLE_LOSS = 0.1
_SAMPLED = 4096  # of each tensor's numbers


def sample(tensor: Tensor) -> Tensor:
    """The same places in any tensor of this size. The odd stride keeps them out of a single column."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].to("cpu", torch.float32, copy=True)


def share_lost(before: Tensor, after: Tensor, dtype: torch.dtype) -> float | None:
    """Of the change between two samples, if there is one. Only the error against it counts: the rest is noise."""
    change, kept = after.double() - before.double(), after.to(dtype).double() - before.to(dtype).double()
    size = float(change.square().sum())
    return 1 - float((kept * change).sum()) / size if size else None


def only_shrank(before: Tensor, after: Tensor) -> bool:
    """As by weight decay alone, in a part that the data never reaches, such as a vision tower."""
    change = after.double() - before.double()
    return bool(change @ before.double() < -0.9 * change.norm() * before.double().norm())


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that Transformers holds in fp32 when it loads this model in half precision.

    Rounding would change such a model for good: DeepSeek's and GLM's routers choose by a bias's last digits.
    """
    if dtype == torch.float32:
        return set()
    with weightless(), local_torch_dtype(dtype):
        config = copy.deepcopy(model.config)
        record_dtype(config, dtype)
        empty = type(model)(config)
    patterns = [re.compile(glob.replace("*", ".*")) for glob in fp32_patterns(empty, dtype)]
    return {
        name
        for name, tensor in empty.state_dict().items()
        if tensor.dtype == torch.float32 or any(pattern.search(name) for pattern in patterns)
    }
