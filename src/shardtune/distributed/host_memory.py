"""The host memory that a job's fullest machine needs. Imports no torch.

A job that takes more than it asked for is killed, so each part is counted high, and as if all were held at once.
"""

import math
from dataclasses import astuple, dataclass, replace

from shardtune.distributed.memory import GIB, Workload, memory_of, on_the_host

_LAUNCHER = GIB
_CPU_RANK, _GPU_RANK = 2 * GIB, 6 * GIB  # Python and the libraries. On a GPU, also CUDA's kernels and NCCL's buffers.
_ROW = 200  # bytes in each rank, for a row's length and its place in the order
_MARGIN = 1.25


@dataclass(frozen=True)
class Loading:
    """The bytes on the host while the model loads."""

    files: float  # the ranks of a machine map the same pages. 0 where they read a tensor at a time.
    whole: float  # the model, unquantised, in the precision that it loads in
    goes_to_the_device: bool = False  # each tensor as it is read: of a quantised model, or of one that is all trained
    largest: float = 0  # of one tensor as it is read
    kept: float = 0  # by the first rank, for the result: the frozen weights of a model that is saved whole


@dataclass(frozen=True)
class HostMemory:
    """Bytes on the machine of the first rank."""

    processes: float
    training: float = 0
    loading: float = 0
    saving: float = 0

    @property
    def gib_to_ask(self) -> int:
        return math.ceil(sum(astuple(self)) * _MARGIN / GIB)


def of_processes(gpus: int) -> HostMemory:
    """With no GPU, a machine has one rank."""
    return HostMemory(_LAUNCHER + (gpus * _GPU_RANK or _CPU_RANK))


def host_memory(
    work: Workload, loading: Loading, stage: int, ranks: int, gpus: int, micro_batch_tokens: int, rows: int
) -> HostMemory:
    """`ranks` are the job's, and `gpus` one machine's."""
    local = max(gpus, 1)
    held = on_the_host(work, stage, ranks, micro_batch_tokens)
    if not gpus:  # at a full micro-batch, since a resumed run may have a larger batch than was planned for
        held += memory_of(replace(work, step_tokens=micro_batch_tokens * ranks), stage, ranks, micro_batch_tokens).total
    # Below stage 3, a frozen base is whole on each rank's host until it moves to the GPU.
    own = loading.whole * bool(gpus) * (stage < 3 and not loading.goes_to_the_device)
    in_transit = 4 * max(work.largest_bytes, loading.largest)  # a tensor as stored, converted and gathered
    # Without a shared file system, the first rank gathers the trained weights, and converts them for the file.
    saving = 2 * (4 * sum(work.trained) + work.grown_bytes + loading.kept)
    processes = of_processes(gpus).processes + local * rows * _ROW
    return HostMemory(processes, local * held, loading.files + local * (own + in_transit), saving)
