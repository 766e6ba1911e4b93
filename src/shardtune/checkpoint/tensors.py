"""Tensors by name, in safetensors files of bounded size. Every rank must make each call.

A file has whole tensors, or flattened parts whose offsets and whole shapes are in its header.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardtune.checkpoint.staging import Staging, is_shared
from shardtune.distributed.by_name import Named, Spread
from shardtune.distributed.cluster import Cluster
from shardtune.engine.state import OTHER_BUFFERS
from shardtune.errors import TrainingError, UserError
from shardtune.output.atomic import writing

# The most that a rank holds at a time, unless one tensor is larger.
FILE_BYTES = 256 * 2**20
_PARTS = "parts"


def write_tensors(tensors: Named, staged: Staging, cluster: Cluster) -> None:
    """A rank whose write fails goes on to the end, since the others may be waiting for it to make a tensor whole."""
    files, non_finite = _Files(staged, cluster.rank), None
    for name, tensor in tensors:
        place, is_own = None, cluster.is_first
        if isinstance(tensor, Spread) and staged.is_sharded:
            is_own = len(tensor.values) > 0 or (is_own and 0 in tensor.shape)
            place, tensor = [tensor.offset, [*tensor.shape]], tensor.values
        elif isinstance(tensor, Spread):
            tensor = tensor.whole()
        if is_own:
            if not (name.startswith(OTHER_BUFFERS) or tensor.isfinite().all()):
                non_finite = non_finite or name
            files.add(name, tensor, place)
    if culprit := next(filter(None, cluster.gather(non_finite)), None):
        raise TrainingError(f"The last update made {culprit} non-finite, so no checkpoint was saved.")
    with cluster.together():
        files.write()
        if files.failure:
            raise files.failure


class _Files:
    """Those of one rank."""

    def __init__(self, staged: Staging, rank: int) -> None:
        self._staged, self._prefix = staged, f"tensors-rank{rank:05}-" if staged.is_sharded else "tensors-"
        self._held, self._places, self._bytes = dict[str, Tensor](), dict[str, object](), 0
        self.failure: UserError | None = None

    def add(self, name: str, tensor: Tensor, place: object) -> None:
        if self._bytes + tensor.nbytes > FILE_BYTES:
            self.write()
        self._held[name], self._bytes = tensor.detach().to("cpu", copy=True).contiguous(), self._bytes + tensor.nbytes
        self._places |= {name: place} if place else {}

    def write(self) -> None:
        path = self._staged.path / "state" / f"{self._prefix}{len(self._staged.own):05}.safetensors"
        try:
            if self._held and not self.failure:
                with writing(path.parent):
                    path.parent.mkdir(exist_ok=True)
                    save_file(self._held, path, {_PARTS: json.dumps(self._places)} if self._places else None)
                self._staged.own.append(path)
        except UserError as error:
            self.failure = error
        self._held, self._places, self._bytes = {}, {}, 0


class _Part(NamedTuple):
    file: int
    offset: int
    size: int


class TensorReader:
    """Each rank reads what it needs of sharded files, if all can. Otherwise the first rank reads for all."""

    def __init__(self, files: Sequence[Path], cluster: Cluster) -> None:
        self._files, self._cluster = files, cluster
        shapes, parts, is_sharded = dict[str, torch.Size](), dict[str, list[_Part]](), False
        for number, path in enumerate(files if cluster.is_first else ()):
            with safe_open(path, "pt") as file:
                places = json.loads((file.metadata() or {}).get(_PARTS, "{}"))
                is_sharded |= bool(places)
                for name in file.keys():  # noqa: SIM118
                    stored = torch.Size(file.get_slice(name).get_shape())
                    offset, shape = places.get(name, (0, stored))
                    shapes[name] = torch.Size(shape)
                    parts.setdefault(name, []).append(_Part(number, offset, stored.numel()))
        self._shapes, self._parts, is_sharded = cluster.broadcast((shapes, parts, is_sharded), 0)
        self.names, self._reads_its_own = set(self._shapes), is_sharded and is_shared(files[0], cluster)

    def shape(self, name: str) -> torch.Size:
        if name not in self.names:
            raise UserError(f"The checkpoint does not fit this run: it has no {name}.")
        return self._shapes[name]

    def __call__(self, name: str) -> Tensor:
        """The tensor, on every rank's device."""
        return self.part(name, 0, self.shape(name).numel()).view(self.shape(name))

    def part(self, name: str, offset: int, size: int) -> Tensor:
        if self._reads_its_own:
            return self._read(name, offset, size).to(self._cluster.device)
        whole = self._read(name, 0, self.shape(name).numel()) if self._cluster.is_first else None
        return self._cluster.broadcast_tensor(whole, 0)[offset : offset + size]

    def _read(self, name: str, offset: int, size: int) -> Tensor:
        parts = sorted(self._parts[name], key=lambda part: part.offset)
        needed = [part for part in parts if part.offset < offset + size and offset < part.offset + part.size]
        found = []
        for part in needed or parts[:1]:  # for the dtype
            with safe_open(self._files[part.file], "pt") as file:  # closed at once, or what was read would stay mapped
                start, end = (max(0, edge - part.offset) for edge in (offset, offset + size))
                found.append(file.get_tensor(name).reshape(-1)[start:end].clone())
        return torch.cat(found) if found[1:] else found[0]
