"""Comparing what an export has written, as stock Transformers loads it, with what it was made from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn
from torch.nn import functional

from shardtune.console import say, warn
from shardtune.errors import TrainingError
from shardtune.export.inputs import Inputs
from shardtune.export.mapped import load_mapped
from shardtune.export.weights import Weights
from shardtune.model.dtypes import dtype_name

_PROBES = (
    "The ferry leaves at 7:40, so we should pack tonight. Did you find the tickets?",
    "def mean(values):\n    return sum(values) / len(values)",
    "Wie spät ist es? 现在几点了？",
)
_MOST_TOKENS = 32
# Of the logits' size. In half precision the files' own rounding adds so many of its epsilons.
_TOLERANCE, _EPSILONS = 1e-3, 8
_ROWS_AT_A_TIME = 4096


def _reloaded(inputs: Inputs, folder: Path, scratch: Path) -> Any:
    source = {"model_name_or_path": str(folder), "model_revision": None}
    model = load_mapped(inputs.options.model_copy(update=source), scratch / "written")
    if lacking := getattr(model, "new_modules", None):
        raise TrainingError(f"The exported model has no weights for {lacking[0]}, so nothing was saved.")
    return model


def verify_weights(weights: Weights, inputs: Inputs, folder: Path, scratch: Path) -> None:
    state = _reloaded(inputs, folder, scratch).state_dict()
    for name, make in weights.makers.items():
        if not torch.equal(state[name], make().to(state[name].dtype)):
            raise TrainingError(f"The exported {name} is not the average, so nothing was saved.")
    say("Verified: as Transformers loads them, the weights are the average.")


def verify_logits(adapted: Any, inputs: Inputs, tokenizer: Any, folder: Path, scratch: Path) -> dict[str, float]:
    """Both models compute in fp32, so that the difference is that of their weights. It leaves `adapted` turned off."""
    rows = [torch.tensor([tokenizer(text)["input_ids"][:_MOST_TOKENS]]) for text in _PROBES]
    expected = _logits(adapted, rows)
    for layer in adapted.modules():  # a trained head stays, or a new one's effect would hide all else
        if isinstance(layer, LoraLayer):
            layer.enable_adapters(False)
    untrained = _logits(adapted, rows)
    written = _reloaded(inputs, folder, scratch)
    is_rounded = written.dtype != torch.float32

    def distance(logits: Tensor) -> float:
        # Rounding sends a few tokens to other experts, and their logits then differ by much.
        distances = (logits - expected).norm(dim=1) / expected.square().sum(1).mean().sqrt()
        return float(distances.median() if is_rounded else distances.max())

    error, effect = distance(_logits(written, rows)), distance(untrained)
    precision = dtype_name(written.dtype)
    if not error <= _TOLERANCE + _EPSILONS * torch.finfo(written.dtype).eps:
        raise TrainingError(f"The merged model's logits are {error:.1%} off the unmerged one's, so nothing was saved.")
    if error > max(effect / 2, _TOLERANCE) and effect:
        warn(f"Rounding to {precision} moves the logits about as far as the adapter does. Consider --dtype fp32.")
    say(
        f"Verified: in {precision}, the logits are within {error:.1e} of the unmerged model's. "
        f"The adapter moves them by {effect:.1e}."
    )
    return {"logit_error": error, "adapter_effect": effect}


@torch.no_grad()
def _logits(model: Any, rows: list[Tensor]) -> Tensor:
    """[positions or rows, words or classes], less their mean, which changes no prediction and can be most of them."""
    with _in_fp32(model):
        logits = torch.cat([model(input_ids=ids).logits.float().flatten(0, -2) for ids in rows])
    return logits - logits.mean(1, keepdim=True)


@contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Each layer's weights are widened while it runs, and so never all at once."""
    with ExitStack() as stack:

        def visit(module: nn.Module, is_layer: bool) -> None:
            if type(module) is nn.Linear and not is_layer:  # the head can be a third of the model
                vars(module)["forward"] = partial(_linear_in_pieces, module)
                stack.callback(vars(module).pop, "forward")
            elif isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _, __, output: output.float()))
            elif is_layer or isinstance(module, LoraLayer) or [*module.parameters(recurse=False)]:
                stack.enter_context(module.register_forward_pre_hook(_widen))
                stack.enter_context(module.register_forward_hook(_narrow))
            else:
                for child in module.children():
                    visit(child, isinstance(module, nn.ModuleList))

        visit(model, False)
        yield


def _linear_in_pieces(layer: nn.Linear, x: Tensor) -> Tensor:
    output = torch.cat([functional.linear(x.float(), part.float()) for part in layer.weight.split(_ROWS_AT_A_TIME)], -1)
    return output if layer.bias is None else output + layer.bias


def _widen(module: nn.Module, _: Any) -> None:
    narrow = [(p, p.data) for p in module.parameters() if p.dtype in (torch.float16, torch.bfloat16)]
    vars(module)["narrow"] = narrow
    for parameter, data in narrow:
        parameter.data = data.float()


def _narrow(module: nn.Module, *_: Any) -> None:
    for parameter, data in vars(module).pop("narrow"):
        parameter.data = data
