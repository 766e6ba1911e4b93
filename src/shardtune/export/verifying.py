"""Comparing what an export has written, as stock Transformers loads it, with what it was made from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn

from shardtune.console import say, warn
from shardtune.errors import TrainingError
from shardtune.export.fp32_forward import in_fp32
from shardtune.export.inputs import Inputs
from shardtune.export.mapped import load_mapped
from shardtune.export.weights import Maker, Weights
from shardtune.model.dtypes import dtype_name
from shardtune.model.fast.image_features import as_tensors
from shardtune.options.losses import MULTI_LABEL, REGRESSION

_PROBES = (
    "The ferry leaves at 7:40, so we should pack tonight. Did you find the tickets?",
    "def mean(values):\n    return sum(values) / len(values)",
    "Wie spät ist es? 现在几点了？",
)
_MOST_TOKENS = 32
_WRAPPER = re.compile(r"\.((token_adapter\.)?base_layer|original_module)\.")  # PEFT's
# Of the logits' size. In half precision the files' own rounding adds so many of its epsilons.
_TOLERANCE, _EPSILONS = 1e-3, 8


def verified_files(weights: Weights, inputs: Inputs, folder: Path, scratch: Path) -> Any:
    """The written model, each of whose tensors is the one that was made, in the precision that it loads in."""
    source = {"model_name_or_path": str(folder), "model_revision": None}
    written = load_mapped(inputs.options.model_copy(update=source), scratch / "written")
    if lacking := getattr(written, "new_modules", None):
        raise TrainingError(f"The exported model has no weights for {lacking[0]}, so nothing was saved.")
    state = written.state_dict()
    for name, make in weights.makers.items():
        if not torch.equal(state[name], make().to(state[name].dtype)):
            raise TrainingError(f"The exported {name} does not load as it was made, so nothing was saved.")
    return written


def verify_logits(
    adapted: Any, weights: Weights, written: Any, tokenizer: Any, processor: Any = None
) -> dict[str, float]:
    """Both models compute in fp32, so that the difference is that of their weights. It leaves `adapted` turned off.

    Rounding to half precision could hide a wrong merge, so the weights are also checked as they were before it.
    With a `processor`, an image is among the probes.
    """
    texts = (tokenizer(text, truncation=True, max_length=_MOST_TOKENS)["input_ids"] for text in _PROBES)
    rows = [{"input_ids": torch.tensor([ids])} for ids in texts]
    rows += [as_tensors(processor.sample(_PROBES[0]), torch.device("cpu"))] if processor else []
    expected = _logits(adapted, rows, {})

    def distances(model: Any, instead: Mapping[Tensor, Maker]) -> Tensor:
        found: Tensor = (_logits(model, rows, instead) - expected).norm(dim=1)
        return found / expected.square().sum(1).mean().sqrt()

    _share_constants(weights.model, written)
    unrounded = {tensor: weights.makers[name] for name, tensor in written.named_parameters() if name in weights.makers}
    merge_error = float(distances(written, unrounded).max())
    if not merge_error <= _TOLERANCE:
        raise TrainingError(
            f"The merged model's logits are {merge_error:.1%} off the unmerged one's, so nothing was saved."
        )
    for layer in adapted.modules():  # a trained head stays, or a new one's effect would hide all else
        if isinstance(layer, LoraLayer):
            layer.enable_adapters(False)

    if written.dtype == torch.float32:
        error, effect, rounded = merge_error, float(distances(adapted, {}).max()), ""
    else:  # rounding sends a few tokens to other experts, and their logits then differ by much
        error, effect = (float(distances(model, {}).median()) for model in (written, adapted))
        _judge_rounding(written.dtype, error, effect)
        rounded = f" before rounding, and {error:.1e} in {dtype_name(written.dtype)}"
    say(
        f"Verified: the logits are within {merge_error:.1e} of the unmerged model's{rounded}. "
        f"The adapter moves them by {effect:.1e}."
    )
    return {"merge_error": merge_error, "logit_error": error, "adapter_effect": effect}


def _judge_rounding(dtype: torch.dtype, error: float, effect: float) -> None:
    moves = f"Rounding to {dtype_name(dtype)} moves the logits"
    if not error <= _TOLERANCE + _EPSILONS * torch.finfo(dtype).eps:
        raise TrainingError(f"{moves} by {error:.1%}, so nothing was saved. Give --dtype fp32.")
    if error > max(effect / 2, _TOLERANCE) and effect:
        warn(f"{moves} about as far as the adapter does. Consider --dtype fp32.")


def _share_constants(base: nn.Module, written: nn.Module) -> None:
    """Some, such as the scale of Gemma's embeddings, are rounded to whichever precision a model is loaded in."""
    constants = {_WRAPPER.sub(".", name): buffer for name, buffer in base.named_buffers()}
    for name, buffer in written.named_buffers():
        own = constants.get(name, buffer)
        is_alike = buffer.is_floating_point() and buffer.shape == own.shape
        if is_alike and torch.allclose(buffer.float(), own.float(), rtol=torch.finfo(torch.bfloat16).eps):
            buffer.data = own


@torch.no_grad()
def _logits(model: Any, rows: list[dict[str, Tensor]], instead: Mapping[Tensor, Maker]) -> Tensor:
    """[positions or rows, words or classes], less their mean, which changes no prediction and can be most of them.

    Not so of a head whose outputs each stand on their own.
    """
    with in_fp32(model, instead):
        logits = torch.cat([model(**row).logits.float().flatten(0, -2)[-_MOST_TOKENS:] for row in rows])
    are_apart = logits.shape[1] == 1 or getattr(model.config, "problem_type", None) in (MULTI_LABEL, REGRESSION)
    return logits if are_apart else logits - logits.mean(1, keepdim=True)
