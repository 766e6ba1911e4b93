"""Each kind of block in a decoder's layers, as counts for one token. They come from the configuration alone."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from shardtune.model.fast.fused_blocks import Fused
from shardtune.model.fast.scan import CHUNK
from shardtune.pretrained import reads_both_ways


@dataclass(frozen=True)
class Block:
    products: float  # multiplications of its forward pass, apart from attention's
    kept: float  # activations that it saves for the backward pass, in elements of the model's dtype
    passing: float  # more of them, while its own backward pass runs
    queries: float = 0  # the total size of attention's heads
    window: int | None = None


class _Sizes:
    """A layer's settings. Called with names, it gives the first that is set, or 0. Gemma 3n has lists of them."""

    def __init__(self, config: Any, itemsize: int, fused: Fused) -> None:
        self.config, self.fused, self.in_fp32 = config, fused, 4 // itemsize
        self.hidden, self.heads = self("hidden_size"), self("num_attention_heads") or 1
        self.head_size = self("head_dim") or self.hidden // self.heads

    def __call__(self, *names: str) -> float:
        size = next(filter(None, (getattr(self.config, name, None) for name in names)), 0)
        return fmean(size) if isinstance(size, list | tuple) else size

    @property
    def norm(self) -> float:
        """What a block's norm keeps: its input and output, and unless it is fused, what it computes on the way."""
        return self.hidden * (2 if self.fused.norms else 4)


def blocks_by_layer(model: Any, itemsize: int, fused: Fused, in_a_tile: float = 1) -> list[list[Block]]:
    """A kind of layer that is unknown counts as attention. A fused MLP works on the share `in_a_tile` of the tokens."""
    config = model.config.get_text_config()
    depth, layers = config.num_hidden_layers, []
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [None] * depth
    has_one_block = bool({"moe", "mlp"} & {*kinds})
    for number, kind in enumerate(kinds[:depth]):
        size = _Sizes(config.per_layer_config[number] if config.is_heterogeneous else config, itemsize, fused)
        is_gated = not (reads_both_ways(model.config) or config.model_type in _UNGATED)
        mlp = _mlp(size, number, kind, is_gated, in_a_tile)
        layers.append([mlp] if kind in ("moe", "mlp") else [_mixer(size, kind), *[mlp] * (not has_one_block)])
    return layers


_UNGATED = ("gpt_neox", "nemotron_h", "phi", "starcoder2")


def _mixer(size: _Sizes, kind: str | None) -> Block:
    if kind == "conv":
        return Block(4 * size.hidden**2, size.norm + 6 * size.hidden, 6 * size.hidden)
    if kind in ("linear_attention", "mamba") and size("linear_num_value_heads"):
        heads, key, value = map(size, ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"))
        return _recurrent(size, heads, size("linear_num_key_heads"), key, value, corrects=True)
    if kind in ("linear_attention", "mamba") and (heads := size("mamba_num_heads", "mamba_n_heads", "num_heads")):
        key, value = size("ssm_state_size", "mamba_d_state", "state_size"), size("mamba_head_dim", "mamba_d_head")
        return _recurrent(size, heads, size("n_groups", "mamba_n_groups"), key, value or size.head_size, corrects=False)
    return _attention(size, kind)


def _recurrent(size: _Sizes, heads: float, key_heads: float, key: float, value: float, corrects: bool) -> Block:
    """A convolution, the scan, and a gated norm. The last two compute in fp32."""
    keys, values, states = key_heads * key, heads * value, heads * key * value / CHUNK
    products = size.hidden * (2 * keys + 3 * values) + heads * (3 * key * value + 2 * CHUNK * (key + value))
    of_scan = values + states + heads * CHUNK * corrects
    kept = size.norm + 4 * keys + (3 if corrects else 6) * values + size.in_fp32 * (of_scan + 4 * values)
    return Block(products, kept, size.in_fp32 * (states + heads * (5 * key + 2 * value + 3 * CHUNK)))


def _attention(size: _Sizes, kind: str | None) -> Block:
    hidden, family = size.hidden, size.config.model_type
    queries, keys = size.heads * size.head_size, (size("num_key_value_heads") or size.heads) * size.head_size
    products, kept = hidden * (2 * queries + 2 * keys), 0.0
    if latent := size("kv_lora_rank"):  # every head has keys of its own, and the values are padded to their size
        queries = keys = size.heads * (size("qk_nope_head_dim") + size("qk_rope_head_dim"))
        low = size("q_lora_rank")
        products = hidden * (low + latent) + queries * ((low or hidden) + 2 * latent + hidden)
        kept += 3 * (low + latent) + queries
    elif size("linear_num_value_heads"):  # beside the delta rule, attention has normed heads and an output gate
        products, kept = products + hidden * queries, size.in_fp32 * (queries + keys) + 4 * queries
    # Gemma's norms keep their inputs in fp32.
    kept += {
        "gemma": 2 * hidden * (size.in_fp32 - 1),
        "gemma3_text": (4 * hidden + queries + keys) * size.in_fp32 - 2 * hidden,
        "gemma4_text": (5 * hidden + queries + 2 * keys) * size.in_fp32 + 4 * size("hidden_size_per_layer_input"),
        "qwen3": queries + keys,
    }.get(family, 0)
    window = {"full_attention": 0, "chunked_attention": size("attention_chunk_size")}.get(kind or "")
    window = size("sliding_window") if window is None else window
    return Block(products, size.norm + kept + 2 * queries + 2 * keys, 4 * queries, queries, int(window) or None)


def _mlp(size: _Sizes, number: int, kind: str | None, is_gated: bool, in_a_tile: float) -> Block:
    chosen, dense = size("num_experts_per_tok", "top_k_experts"), size("intermediate_size") or 4 * size.hidden
    if kind == "mlp" or number < size("first_k_dense_replace", "num_dense_layers"):
        chosen = 0
    if size("use_double_wide_mlp") and number >= size("num_hidden_layers") - size("num_kv_shared_layers"):
        dense *= 2
    wide, expert = dense, size("moe_intermediate_size") or dense
    if chosen:
        shared = size("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
        wide = chosen * expert + (shared or size("n_shared_experts") * expert or size("enable_moe_block") * dense)
    is_fused = size.fused.mlps and not chosen
    held = wide * (in_a_tile if is_fused else 1)
    # Unless it is fused, autograd also keeps the activation's output and the product.
    kept = size.norm + 2 * held + 2 * held * (is_gated and not is_fused)
    # Each chosen expert gets a copy of the token, and gives an output.
    return Block(3 * size.hidden * wide, kept + 2 * chosen * size.hidden, 6 * held + 8 * size.hidden)
