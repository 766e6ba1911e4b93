"""Models with random weights, which need no download.

`SHAPES` are those of current models, small enough for a CPU. Each has half the width, half the heads and a third or
less of the layers of its original, whose kinds of layers and sizes of heads it keeps. The output head is then about
the same share of the work as in the original. `ORIGINALS` are at full size.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from workloads import DEVICE, DTYPE

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5": {  # Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 8,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma4": {  # Gemma 4 E2B
        "model_type": "gemma4_text",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 10,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
        "sliding_window": 512,
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 128,
        "vocab_size_per_layer_input": 49152,
        "final_logit_softcapping": 30.0,
    },
}
# For one long row. Attention is most of its work.
NARROW = {
    "model_type": "mistral",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_LLAMA = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
ORIGINALS = {
    name: {"model_type": "llama", "max_position_embeddings": 8192, **dict(zip(_LLAMA, sizes, strict=True))}
    for name, sizes in {
        "smollm2_135m": (576, 1536, 30, 9, 3, 49152),
        "tinyllama": (2048, 5632, 22, 32, 4, 32000),
        "llama_1b": (2048, 8192, 16, 32, 8, 128256),
        "llama_8b": (4096, 14336, 32, 32, 8, 128256),
    }.items()
}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def new_tokenizer(texts: Iterable[str]) -> Any:
    core, special = ByteLevelBPETokenizer(), ["<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(texts, vocab_size=16384, special_tokens=special, show_progress=False)
    tokens = {"bos_token": special[0], "eos_token": special[1], "pad_token": special[1]}
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, chat_template=_CHATML, **tokens)


def save(settings: dict[str, Any], tokenizer: Any, folder: Path) -> str:
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**{"vocab_size": len(tokenizer), "tie_word_embeddings": True} | settings, **tokens)
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype or DTYPE)
    # Gemma 4 scales its scores by its norms' weights alone. At 1, attention is so sharp that rounding decides a loss.
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data.mul_(module.head_dim**-0.5)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return str(folder / "model")
