"""Running a model in fp32, whatever its precision, without ever holding all its weights so."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HALF = (torch.float16, torch.bfloat16)
_ROWS_AT_A_TIME = 4096


class _WideTables(TorchFunctionMode):
    """Of the embeddings and the head, which can each be a third of the model, only some rows are widened at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and any(tensor is not None and tensor.dtype in _HALF for tensor in args):
            return _linear_in_pieces(*args, **kwargs or {})
        output = func(*args, **kwargs or {})
        if func in (Tensor.to, Tensor.type_as) and output.dtype in _HALF:  # as Mamba does, to suit its head
            return args[0].float()
        return output.float() if func is functional.embedding else output


def _linear_in_pieces(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = torch.cat([x.float() @ part.float().T for part in weight.split(_ROWS_AT_A_TIME)], -1)
    return output if bias is None else output + bias.float()


def _parts(module: nn.Module, is_layer: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """The modules that hold all the weights between them, each with whether it is small enough to be widened whole."""
    if isinstance(module, nn.Embedding) or (type(module) is nn.Linear and not is_layer):
        yield module, False
    elif is_layer or isinstance(module, LoraLayer) or [*module.parameters(recurse=False)]:
        yield module, True
    else:
        for child in module.children():
            yield from _parts(child, isinstance(module, nn.ModuleList))


@contextmanager
def in_fp32(model: nn.Module, instead: Mapping[Tensor, Callable[[], Tensor]]) -> Iterator[None]:
    """While a part runs, its parameters in `instead` have the values that those functions make."""
    widened, before = dict(_parts(model)), dict[nn.Module, list[tuple[Tensor, Tensor]]]()

    def enter(part: nn.Module, _: Any) -> None:
        before[part] = [(parameter, parameter.data) for parameter in part.parameters()]
        for parameter in part.parameters():
            value = instead.get(parameter, parameter.detach)()
            parameter.data = value.float() if widened[part] and value.dtype in _HALF else value

    def leave(part: nn.Module, *_: Any) -> None:
        for parameter, data in before.pop(part):
            parameter.data = data

    with ExitStack() as stack, _WideTables():
        for part in widened:
            stack.enter_context(part.register_forward_pre_hook(enter))
            stack.enter_context(part.register_forward_hook(leave))
        yield
