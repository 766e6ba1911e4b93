"""A miniature of a model: its class, with all of its layers, but narrow, random, in fp32 and on the CPU.

Every large whole number in the configuration is made small, unless its name shows that it must stay. So windows,
chunks and other lengths fall within short rows, even under names that no model had when this was written.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from shardtune.model.towers import OTHER_MODALITY, set_aside, side_modules
from shardtune.shapes import count_elements

VOCABULARY, ORDINARY_TOKENS = 256, range(16, 224)  # special tokens are outside that range, as far as they were moved
_SMALL, _LARGEST_KEPT, _WIDTH, _HEADS = 16, 32, 64, 4
_MOST_WEIGHTS, _MOST_BESIDE = 200_000_000, 2_000_000
_HEAD_COUNT = re.compile(r"(^|_)heads(_per_layer)?$|^n_head$")
_HEAD_SIZE = re.compile(r"^(?!linear_).*head_dim|^(d_kv|kv_channels|rotary_dim)$")
_WIDTHS = re.compile(r"^(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_dim|word_embed_proj_dim)$")
# The first that matches a number's name gives its largest value. None keeps it.
_LARGEST: list[tuple[re.Pattern[str], int | None]] = [
    (re.compile(pattern), most)
    for pattern, most in (
        (r"vocab", VOCABULARY),
        (r"^original_max_position", 48),
        (r"^max_(position_emb|seq_len|target_pos)|^n_(positions|ctx)$|^model_max_length$|^context_length$", 256),
        (r"^topk_group$", 1),
        (r"top_?k|per_tok|^moe_k$|(^|_)n?groups?$|shared_experts$", 2),
        (r"experts$|expert_num$", 8),
        (r"_layers$|^n_layer$|^first_k|^num_blocks$|theta", None),
    )
]


class Sizes(NamedTuple):
    heads: int  # of attention, in the model itself
    depth: int  # its number of layers, which the miniature keeps
    width: int  # the miniature's hidden size
    narrowing: int  # what the size of each head is divided by


def miniatures(kind: Any, config: Any, seed: int) -> Iterator[Callable[[], Any]]:
    """Functions that build one, the smallest first. Some models derive the size of their heads from their width."""
    text = config.get_text_config(decoder=True)
    settings = text.to_dict()
    heads = settings.get(text.attribute_map.get("num_attention_heads", "num_attention_heads"))
    heads, hidden = heads if isinstance(heads, int) else _HEADS, getattr(text, "hidden_size", None) or _WIDTH
    sizes = [size for name, size in settings.items() if _HEAD_SIZE.search(name) and isinstance(size, int) and size]
    narrowing, whole = 4 if min(sizes or [hidden // heads]) >= _WIDTH else 1, hidden // heads * min(heads, _HEADS)
    depth = getattr(text, "num_hidden_layers", None) or 0
    for choice in dict.fromkeys([(min(hidden, _WIDTH), narrowing), (whole // narrowing, narrowing), (whole, 1)]):
        yield partial(_build, kind, config, Sizes(heads, depth, *choice), seed)


def _settings(config: Any, sizes: Sizes) -> dict[str, Any]:
    """Those of a vision or audio tower stay as they are, since it is never given weights."""
    text, settings = config.get_text_config(decoder=True), config.to_dict()
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    is_multimodal = any(part.get_text_config(decoder=True) is text for part in parts.values())
    settings.pop("quantization_config", None)
    for name, value in settings.items():
        if name not in parts:
            settings[name] = _shrink(name, value, sizes)
        elif parts[name].get_text_config(decoder=True) is text or not (is_multimodal or OTHER_MODALITY.search(name)):
            settings[name] = _settings(parts[name], sizes)
    _fit_mamba_heads(settings, sizes.width)
    return settings | {"dtype": "float32"}


def _shrink(name: str, value: Any, sizes: Sizes) -> Any:
    if isinstance(value, dict) and "label" not in name:
        return {key: _shrink(name if str(key).isdigit() else key, one, sizes) for key, one in value.items()}
    if isinstance(value, list | tuple):
        if name.endswith("_section"):  # of the rotary frequencies, which they must add up to
            ends = [0, *(end // sizes.narrowing for end in accumulate(value))]
            return [end - start for start, end in pairwise(ends)]
        step = sizes.narrowing if name in ("short_factor", "long_factor") else 1  # one for each frequency
        return type(value)(_shrink(name, one, sizes) for one in value[::step])
    if type(value) is not int:
        return value
    if re.search(r"token_(id|ids|index)$", name):
        return value if value < VOCABULARY else ORDINARY_TOKENS.stop + value % (VOCABULARY - ORDINARY_TOKENS.stop)
    if _HEAD_COUNT.search(name):  # so that a count which divides another still does
        return min(value, _HEADS if value >= sizes.heads else _HEADS // 2)
    if _HEAD_SIZE.search(name):
        return value // sizes.narrowing
    if _WIDTHS.search(name):
        return min(value, sizes.width)
    for pattern, most in _LARGEST:
        if pattern.search(name):
            return min(value, most or value)
    may_be_a_layer = value <= sizes.depth and re.search(r"layer|_idxs$", name)
    return value if may_be_a_layer or value <= _LARGEST_KEPT else _SMALL


def _fit_mamba_heads(settings: dict[str, Any], width: int) -> None:
    """Mamba-2's heads must add up to its inner width."""
    counts = [name for name in ("mamba_n_heads", "n_mamba_heads", "num_heads") if settings.get(name)]
    sizes = [name for name in ("mamba_d_head", "mamba_headdim", "head_dim") if settings.get(name)]
    if counts and sizes and (expand := settings.get("mamba_expand") or settings.get("expand")):
        settings[counts[0]], settings[sizes[0]] = _HEADS, (settings.get("mamba_d_ssm") or expand * width) // _HEADS


def _build(kind: Any, config: Any, sizes: Sizes, seed: int) -> Any:
    """As Transformers loads a model: first on the meta device, after which `initialize_weights` fills the buffers."""
    config = type(config).from_dict(_settings(config, sizes))
    with torch.device("meta"):
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    for side in side_modules(model):
        if count_elements(side.module.parameters()) > _MOST_BESIDE:
            set_aside(model, side)
    if count_elements(model.parameters()) > _MOST_WEIGHTS:
        raise NotImplementedError("its sizes have unknown names")
    model.to_empty(device="cpu")
    torch.manual_seed(seed)
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
        model.initialize_weights()
        # Weights of the usual small scale, and gates that start at zero, would hide what a layer does.
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if parameter.ndim < 2:
                    parameter.add_(torch.randn_like(parameter), alpha=0.1)
                elif parameter.is_floating_point():
                    fan_in = (
                        parameter.shape[-1] if isinstance(module, nn.Linear | nn.Conv1d) else max(parameter.shape[-2:])
                    )
                    parameter.normal_(std=0.5 if isinstance(module, nn.Embedding) else 0.5 * fan_in**-0.5)
    return model.train()
