"""An encoder on the fast path: its layers see the rows end to end, and its head only the positions that are read.

The embeddings and the head stay the model's own. The padding is removed before the first layer, and attention puts it
back for its own call.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.capabilities import Overrides, add_capability
from shardtune.model.hf_compat import custom_attention


@dataclass(frozen=True)
class Padding:
    """The keyword `padding` of the model's forward pass. `places` index the flattened padded batch."""

    present: Tensor  # [rows, longest]
    places: Tensor  # [tokens]
    read: Tensor  # [positions], among the tokens

    @classmethod
    def of(cls, lengths: Sequence[int], read: NDArray[np.int64], device: torch.device) -> Self:
        """`read` counts along the rows' tokens, end to end."""
        present = np.arange(max(lengths)) < np.array(lengths)[:, None]
        return cls(*(torch.from_numpy(array).to(device) for array in (present, np.flatnonzero(present), read)))

    def restored(self, packed: Tensor) -> Tensor:
        """From [1, heads, tokens, size] to [rows, heads, longest, size]."""
        tokens = packed.squeeze(0).transpose(0, 1)
        if len(tokens) < self.present.numel():
            tokens = tokens.new_zeros(self.present.numel(), *tokens.shape[1:]).index_copy_(0, self.places, tokens)
        return tokens.unflatten(0, self.present.shape).transpose(1, 2)


def use_unpadded_layers(model: Any) -> None:
    """Called with `padding`, the backbone then returns [positions, 1, hidden size]: to a head, rows of one token."""
    backbone = model.base_model
    stack = getattr(backbone, "encoder", None) or backbone.transformer
    attention = custom_attention(backbone, "shardtune_unpadded", _attention, lambda **_: None)
    unpadded = Overrides(backbone, [*attention, (stack, "forward", partial(_stack, stack))])
    add_capability(backbone, "unpadded_layers", [(backbone, "forward", partial(_backbone, backbone, unpadded))])


def _backbone(module: Any, unpadded: Overrides, *arguments: Any, **keywords: Any) -> Any:
    with unpadded.applied() if "padding" in keywords else nullcontext():
        return type(module).forward(module, *arguments, **keywords)


def _stack(module: Any, hidden_states: Tensor, *arguments: Any, padding: Padding, **keywords: Any) -> Any:
    tokens = hidden_states.flatten(0, 1).index_select(0, padding.places)[None]
    output = type(module).forward(module, tokens, *arguments, padding=padding, **keywords)
    output.last_hidden_state = output.last_hidden_state.squeeze(0).index_select(0, padding.read)[:, None]
    return output


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    padding: Padding,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    mask = padding.present[:, None, None] if query.shape[2] < padding.present.numel() else None
    q, k, v = (padding.restored(tensor.to(value.dtype)) for tensor in (query, key, value))
    output = functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
    return torch.index_select(output.transpose(1, 2).flatten(0, 1), 0, padding.places)[None], None
