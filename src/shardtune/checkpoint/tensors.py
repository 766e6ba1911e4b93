"""Whole tensors by name, in safetensors files of bounded size. Only the first rank touches the disk.

Every rank must make each call.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardtune.distributed.cluster import Cluster
from shardtune.engine.state import OTHER_BUFFERS
from shardtune.errors import TrainingError, UserError
from shardtune.output.atomic import writing

# The most that the first rank holds at a time, unless one tensor is larger.
FILE_BYTES = 256 * 2**20


def write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path, cluster: Cluster) -> None:
    """All ranks must give the same tensors."""
    held: dict[str, Tensor] = {}
    files = size = 0

    def write() -> None:
        with cluster.together(), writing(folder):
            if cluster.is_first:
                save_file(held, folder / f"tensors-{files:05}.safetensors")
        held.clear()

    for name, tensor in tensors:
        if not (name.startswith(OTHER_BUFFERS) or tensor.isfinite().all()):
            raise TrainingError(f"The last update made {name} non-finite, so no checkpoint was saved.")
        if size and size + tensor.nbytes > FILE_BYTES:
            write()
            files, size = files + 1, 0
        size += tensor.nbytes
        if cluster.is_first:
            held[name] = tensor.detach().to("cpu", copy=True).contiguous()
    write()


class TensorReader:
    def __init__(self, files: Sequence[Path], cluster: Cluster) -> None:
        self._cluster = cluster
        self._files: dict[str, Path] = {}
        for path in files if cluster.is_first else ():
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names: set[str] = cluster.broadcast(set(self._files), 0)

    def __call__(self, name: str) -> Tensor:
        """The tensor, on every rank's device."""
        if name not in self.names:
            raise UserError(f"The checkpoint does not fit this run: it has no {name}.")
        tensor = None
        if self._cluster.is_first:
            with safe_open(self._files[name], "pt") as file:  # closed at once, or what was read would stay mapped
                tensor = file.get_tensor(name).clone()
        return self._cluster.broadcast_tensor(tensor, 0)
