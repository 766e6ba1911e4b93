"""Which models the fast path computes exactly, and what each does to its logits.

A family is listed only if `test_fast_path.py` or `test_objectives.py` compares it with stock Transformers.
"""

from typing import Any

import torch
from torch import Tensor

from shardtune.pretrained import reads_both_ways

FAST_FAMILIES = (
    *("cohere", "cohere2", "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama"),
    *("mistral", "mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    "starcoder2",
)
FAST_ENCODERS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
# Padding changes their output in spite of the attention mask.
_SEE_PADDING = ("convbert", "fnet", "funnel", "mobilebert", "nystromformer", "xlnet", "yoso")


def why_not_fast(model: Any) -> str | None:
    if not type(model).__module__.startswith("transformers.models."):
        return "it runs its repository's own code"
    if model.config.model_type not in (FAST_ENCODERS if reads_both_ways(model.config) else FAST_FAMILIES):
        return f"the fast path is not verified for {model.config.model_type} models"
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", False):
        return "its attention is bidirectional"
    return None


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """What the model's own forward pass does after its head."""
    if config.model_type in ("cohere", "cohere2"):
        return logits * config.logit_scale
    if config.model_type == "granite":
        return logits / config.logits_scaling
    if config.model_type in ("gemma2", "gemma3_text") and (cap := config.final_logit_softcapping) is not None:
        return torch.tanh(logits / cap) * cap
    return logits


def longest_shared_row(config: Any) -> float:
    """Rows longer than this must have a forward pass to themselves.

    LongRoPE (Phi-3) switches every row's frequencies once the longest row of the pass exceeds the original context.
    """
    config = config.get_text_config()
    if config.model_type in _SEE_PADDING:
        return 0
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return float("inf")
    return float(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
