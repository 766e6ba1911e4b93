"""The callbacks' states in a checkpoint: one safetensors file, with their structure as JSON in its header.

JSON alone would return a tuple as a list and the key 1 as "1", so whatever it lacks is stored as {kind: content}.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardtune.console import warn
from shardtune.distributed.cluster import Cluster
from shardtune.engine.callback import Callback
from shardtune.errors import UserError
from shardtune.output.atomic import writing

FILE = "state/callbacks.safetensors"
_MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set)}


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        name = str(len(tensors))
        tensors[name] = torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    if isinstance(value, deque):
        return {"deque": _encoded([[*value], value.maxlen], tensors)}
    for name, kind in (_MAPPINGS | _COLLECTIONS).items():
        if isinstance(value, kind):
            return {name: [_encoded(item, tensors) for item in (value.items() if isinstance(value, dict) else value)]}
    if isinstance(value := value.item() if isinstance(value, np.generic) else value, int | float | str | None):
        return value
    raise TypeError(type(value).__name__)


def _decoded(value: Any, file: Any) -> Any:
    match [*value.items()] if isinstance(value, dict) else None:
        case [("tensor", name)]:
            return file.get_tensor(name).clone()
        case [("array", name)]:
            return file.get_tensor(name).numpy().copy()
        case [("deque", content)]:
            return deque(*_decoded(content, file))
        case [(kind, content)]:
            items = [_decoded(item, file) for item in content]
            return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)
    return value


def _named(callbacks: Sequence[Callback]) -> Iterator[tuple[str, Callback]]:
    seen = Counter[str]()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        yield name if seen[name] == 1 else f"{name} {seen[name]}", callback


def encoded_states(callbacks: Sequence[Callback]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and its header. Raises a `UserError` for a state that cannot be stored."""
    tensors, header = dict[str, Tensor](), dict[str, str]()
    for name, callback in _named(callbacks):
        if state := callback.state_dict():
            try:
                header[name] = json.dumps(_encoded(state, tensors))
            except TypeError as error:
                raise UserError(
                    f"The state of {name} holds a value that a checkpoint cannot store ({error}). It takes numbers, "
                    "text, tensors and arrays, in lists, tuples, sets and dicts."
                ) from None
    return tensors, header


def write_states(callbacks: Sequence[Callback], checkpoint: Path, cluster: Cluster) -> None:
    """Every rank must call this."""
    with cluster.together(), writing(checkpoint):
        tensors, header = encoded_states(callbacks)
        if header and cluster.is_first:
            save_file(tensors, checkpoint / FILE, header)


def load_states(callbacks: Sequence[Callback], checkpoint: Path, cluster: Cluster) -> None:
    """Every rank must call this. A callback that the checkpoint does not know keeps the state that it has."""
    states = {}
    if cluster.is_first and (checkpoint / FILE).exists():
        with safe_open(checkpoint / FILE, "pt") as file:
            states = {name: _decoded(json.loads(text), file) for name, text in file.metadata().items()}
    states = cluster.broadcast(states, 0)
    for name, callback in _named(callbacks):
        if name in states:
            callback.load_state_dict(states.pop(name))
    if states:
        warn(f"{checkpoint} has the state of {', '.join(states)}, and this run has no such callback.")
