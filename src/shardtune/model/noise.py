"""The noise that a model draws in training: its dropout, and its routers' jitter."""

import re
from typing import Any

from torch import nn

from shardtune.console import say
from shardtune.model.capabilities import Overrides
from shardtune.model.hf_compat import Override, configs_in
from shardtune.options.model import TOWER
from shardtune.shapes import PART

_NOISE = re.compile(r"(?!summary|classifier|qa_).*(dropout|dropout_prob|pdrop|layerdrop|jitter_noise|jitter_eps)")


def _settings(config: Any) -> list[str]:
    return [name for name, value in config.to_dict().items() if _NOISE.fullmatch(name) and value]


def own_noise(model: Any) -> str:
    """Which kinds the model's config asks for, with their settings."""
    names = [*_settings(model.config.get_text_config())]
    if any(vars(weight).get(PART) == TOWER for weight in model.parameters()):
        names += [f"vision_config.{name}" for name in _settings(model.config.vision_config)]
    kinds = dict.fromkeys("router noise" if "jitter" in name else "dropout" for name in names)
    return f"{' and '.join(kinds)} ({', '.join(names)})" if names else ""


def announce_noise(model: Any) -> bool:
    """Whether it has any of its own."""
    if noise := own_noise(model):
        say(f"The model has {noise}, whose draws depend on the ranks and the packing.")
    return bool(noise)


def silenced(model: Any) -> Overrides:
    """While these are `applied()`, the model draws none of its own noise. An adapter keeps its dropout."""
    # Falcon's layers read their dropout from the config in each pass.
    overrides: list[Override] = [(config, name, 0.0) for config in configs_in(model) for name in _settings(config)]
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            overrides.append((module, "p", 0.0))
        for key, value in vars(module).items():
            if key == "router_jitter_noise":  # Phi-MoE's is also a threshold at inference, so it must keep its value
                overrides.append((module, "training", False))
            elif isinstance(value, float) and _NOISE.fullmatch(key):
                overrides.append((module, key, 0.0))
    return Overrides(model, overrides)


def without_noise(model: Any) -> Overrides:
    """`silenced`, for a loss that is a difference of two outputs, which noise would swamp."""
    if noise := own_noise(model):
        say(f"The model trains without its {noise}, since the loss compares its outputs.")
    return silenced(model)
