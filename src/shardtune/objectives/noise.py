"""The noise that a model draws in training: its dropout, and its routers' jitter."""

import copy
import re
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardtune.console import say

_NOISE = re.compile(r"(?!summary|classifier|qa_).*(dropout|dropout_prob|pdrop|layerdrop|jitter_noise|jitter_eps)")


def _settings(config: Any) -> list[str]:
    return [name for name, value in config.to_dict().items() if _NOISE.fullmatch(name) and value]


def own_noise(model: Any) -> str:
    """Which kinds the model's config asks for, with their settings."""
    names = _settings(model.config.get_text_config())
    kinds = dict.fromkeys("router noise" if "jitter" in name else "dropout" for name in names)
    return f"{' and '.join(kinds)} ({', '.join(names)})" if names else ""


def announce_noise(model: Any) -> bool:
    """Returns whether training draws any, an adapter's dropout included."""
    if noise := own_noise(model):
        say(f"The model has {noise}, whose draws depend on the ranks and the packing.")
    return bool(noise) or any(isinstance(module, nn.Dropout) and module.p for module in model.modules())


def silence(model: Any) -> None:
    """Turn off the model's own. Its config, which is saved, stays as it is."""
    quiet: dict[int, Any] = {}

    def without_noise(config: Any) -> Any:
        if id(config) not in quiet:
            zeros = dict.fromkeys(_settings(config), 0.0)
            quiet[id(config)] = copy.copy(config) if zeros else config
            vars(quiet[id(config)]).update(zeros)
        return quiet[id(config)]

    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if key == "router_jitter_noise":  # Phi-MoE's is also a threshold at inference
                module.register_forward_pre_hook(_as_at_inference)
            elif isinstance(value, float) and _NOISE.fullmatch(key):
                setattr(module, key, 0.0)
            elif isinstance(value, PreTrainedConfig) and not isinstance(module, PreTrainedModel):
                setattr(module, key, without_noise(value))  # Falcon's layers read it in each pass


def _as_at_inference(module: nn.Module, _: Any) -> None:
    module.training = False
