"""What a token costs on the fast path, in time and memory, from the model's shape alone."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Self

from shardtune.model.lora.layers import dropout_of, fused_variant, has_dora, is_linear_adapter
from shardtune.pretrained import reads_both_ways

# Attention has 7 matmuls in its two passes, where a frozen layer has 2, and reaches about half their throughput.
_ATTENTION_WEIGHT = 7.0


def _kept_by(layer: Any, itemsize: int) -> float:
    """The activations that an unfused adapter saves for each token, in elements of the base's dtype."""
    variant = fused_variant(layer)
    is_cast = bool(variant and variant.dtype and variant.dtype.itemsize != itemsize)
    # Dropout keeps its mask and its output, another precision a copy of the input, and DoRA the two terms it scales.
    inputs = 2 * bool(dropout_of(layer)) + is_cast * 4 / itemsize
    return float(inputs * layer.in_features + 2 * has_dora(layer) * layer.out_features)


def _mean_size(config: Any, name: str) -> float:
    """A size averaged over the layers, or 0. Gemma 3n lists one for each layer, and Gemma 4 has per-layer configs."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    sizes = (getattr(layer, name, None) or 0 for layer in layers)
    return fmean(fmean(size) if isinstance(size, list | tuple) else size for size in sizes)


@dataclass(frozen=True)
class TokenCosts:
    """Times are in multiplications of a forward pass. They only balance ranks, so estimates are good enough."""

    layers: float
    per_key: float  # for each token that this one attends to
    head: float  # if it is trained
    held_bytes: float | None  # until the backward pass has used them; known only where every layer is fused
    rough_bytes: float  # the same estimate for any model, but less reliable
    bytes_per_key: float  # on top of that, where attention stores its scores

    @classmethod
    def of(cls, model: Any, is_fused: bool, itemsize: int | None = None, checkpoints: bool | None = None) -> Self:
        """`itemsize` and `checkpoints` default to the model's own dtype and gradient checkpointing."""
        itemsize = itemsize or model.dtype.itemsize
        checkpoints = model.is_activation_checkpointing if checkpoints is None else checkpoints
        config = model.config.get_text_config()
        size = partial(_mean_size, config)
        depth, hidden, heads = config.num_hidden_layers, size("hidden_size"), size("num_attention_heads") or 1
        head_size = size("head_dim") or hidden // heads
        queries, keys = heads * head_size, (size("num_key_value_heads") or heads) * head_size
        wide = (size("moe_intermediate_size") or size("intermediate_size") or 4 * hidden) * (
            size("num_experts_per_tok") or 1
        )
        is_gated = not (reads_both_ways(model.config) or config.model_type in ("gpt_neox", "phi", "starcoder2"))
        layers = depth * hidden * (2 * queries + 2 * keys + 3 * wide)

        # Activations that a layer saves: its norms' inputs and outputs, attention's inputs and output, gate and up.
        kept = 4 * hidden + 2 * queries + 2 * keys + 2 * wide
        in_fp32 = 4 // itemsize  # Gemma's norms keep their inputs so
        kept += {
            "gemma": 2 * hidden * (in_fp32 - 1),
            "gemma3_text": (4 * hidden + queries + keys) * in_fp32 - 2 * hidden,
            "qwen3": queries + keys,
        }.get(config.model_type, 0)
        adapters = [layer for layer in model.modules() if is_linear_adapter(layer)]
        kept += sum(sum(layer.r.values()) for layer in adapters) / depth
        if is_fused and any(map(has_dora, adapters)):
            kept += 2 * hidden + queries + 2 * keys
        if not is_fused:  # autograd also keeps the activation's output, the product, and what the norms compute
            kept += 2 * wide * is_gated + 4 * hidden + sum(_kept_by(layer, itemsize) for layer in adapters) / depth
        passing = 6 * wide + 8 * hidden  # while one layer's backward pass runs
        numbers = passing + (depth * hidden + kept if checkpoints else depth * kept)
        # Trained embeddings are fp32, and so then is all that flows between the layers.
        is_wide = any(parameter.requires_grad for parameter in model.get_input_embeddings().parameters())
        # Capped attention stores its scores, which grow with the row.
        is_capped = bool(getattr(config, "attn_logit_softcapping", None))
        # A score's tanh, its fp32 softmax and that rounded. The backward pass needs a layer's worth more.
        score_bytes = is_capped * heads * (4 + 2 * itemsize if itemsize < 4 else 8) * (2 if checkpoints else depth + 1)
        held = numbers * (4 if is_wide else itemsize)
        per_key, head = _ATTENTION_WEIGHT * depth * queries, config.vocab_size * hidden
        return cls(layers, per_key, head, held if is_fused and not is_capped else None, held, score_bytes)

    def work(self, start: int, end: int, trained: int) -> float:
        """The time for a row's tokens from `start` to `end`, and for the head on its `trained` tokens."""
        return (end - start) * (self.layers + self.per_key * (start + end) / 2) + self.head * trained
