"""An encoder on the fast path: its layers see the rows end to end, and its head only the positions that are read.

The embeddings and the head stay the model's own. Hooks on the stack of layers take the padding out, and attention puts
it back for its own call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardtune.model.fast.attention import use_attention

_NAME = "shardtune_unpadded"


@dataclass(frozen=True)
class Padding:
    """The keyword `padding` of the model's forward pass. Places count along the padded rows, end to end."""

    present: Tensor  # [rows, longest]
    places: Tensor  # [tokens]
    read: Tensor  # [positions], among the tokens

    def restored(self, packed: Tensor) -> Tensor:
        """From [1, heads, tokens, size] to [rows, heads, longest, size]."""
        tokens = packed.squeeze(0).transpose(0, 1)
        if len(tokens) < self.present.numel():
            tokens = tokens.new_zeros(self.present.numel(), *tokens.shape[1:]).index_copy_(0, self.places, tokens)
        return tokens.unflatten(0, self.present.shape).transpose(1, 2)


def use_unpadded_layers(model: Any) -> None:
    """The backbone then returns [positions, 1, hidden size], which a head takes for rows of one token."""
    use_attention(model, model, _NAME, _attention, lambda **_: None)
    stack: nn.Module = getattr(model.base_model, "encoder", None) or model.base_model.transformer
    stack.register_forward_pre_hook(_unpad, with_kwargs=True)
    stack.register_forward_hook(_select, with_kwargs=True)


def _unpad(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    hidden = arguments[0] if arguments else keywords.pop("hidden_states")
    return (hidden.flatten(0, 1).index_select(0, keywords["padding"].places)[None], *arguments[1:]), keywords


def _select(_: nn.Module, __: Any, keywords: dict[str, Any], output: Any) -> Any:
    output.last_hidden_state = output.last_hidden_state.squeeze(0).index_select(0, keywords["padding"].read)[:, None]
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
