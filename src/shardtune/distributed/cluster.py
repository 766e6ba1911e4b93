"""The ranks of a job: joining them, and the few collectives that the loop needs. Every rank must make each call."""

import atexit
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor, distributed

from shardtune.distributed.launch import check_launch, launcher_pid
from shardtune.distributed.ledger import Ledger, has_lost_a_rank
from shardtune.distributed.sequence_group import Neighbours
from shardtune.distributed.traffic import Traffic
from shardtune.errors import RankFault, UserError, counted
from shardtune.job import watch
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.sharding import Sharding
from shardtune.options.training import TrainOptions

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound=TrainOptions)

# Ranks wait for the first while it downloads or saves a large model. The watch notices a rank that is dead or stalled.
_TIMEOUT = timedelta(hours=2)
_SECONDS_TO_LEAVE = 30


@dataclass(frozen=True)
class Cluster:
    rank: int
    world_size: int
    device: torch.device
    sharding: Sharding
    dtype: str
    launcher: int | None  # the process that started this rank
    traffic: Traffic
    is_launched: bool = True
    ledger: Ledger = field(init=False)
    neighbours: Neighbours | None = field(default=None, init=False)  # under sequence parallelism

    def __post_init__(self) -> None:
        object.__setattr__(self, "ledger", Ledger(self.device, self.world_size > 1))
        self.ledger.operations["sum"] = distributed.all_reduce
        self.ledger.operations["max"] = partial(distributed.all_reduce, op=distributed.ReduceOp.MAX)
        if self.is_launched and self.world_size > 1 and (size := self.sharding.sequence_size) > 1:
            object.__setattr__(self, "neighbours", Neighbours(size, self.ledger, self.traffic, _TIMEOUT))

    @property
    def data_rank(self) -> int:
        """Which share of a step's rows this rank gets. Neighbours that split their tokens get the same."""
        return self.rank // self.sharding.sequence_size

    @property
    def data_ranks(self) -> int:
        return max(1, self.world_size // self.sharding.sequence_size)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def describe(self) -> str:
        stage = self.sharding.stage
        mode = f"ZeRO stage {stage}" if stage else "DDP" if self.world_size > 1 else "no sharding"
        mode += f", and sequence parallelism in groups of {self.neighbours.size}" if self.neighbours else ""
        return f"Running {counted(self.world_size, 'rank')} on {self.device.type} in {self.dtype}, with {mode}."

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduced("sum", tensor)

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduced("max", tensor)

    def any(self, is_true: bool) -> bool:
        return bool(self.sum(torch.tensor(int(is_true), device=self.device))) if self.world_size > 1 else is_true

    def _reduced(self, operation: str, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            with self.traffic.waiting(tensor.nbytes):
                self.ledger.call(operation, tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        watch.current().collectives += 1
        distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T | None, source: int) -> T:
        """The source rank's value."""
        box: list[Any] = [value]
        if self.world_size > 1:
            watch.current().collectives += 1
            distributed.broadcast_object_list(box, source)
        received: T = box[0]
        return received

    def broadcast_tensor(self, tensor: Tensor | None, source: int) -> Tensor:
        """The source rank's tensor, on the device."""
        shape, dtype = self.broadcast(None if tensor is None else (tensor.shape, tensor.dtype), source)
        if tensor is None or self.rank != source:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        tensor = tensor.to(self.device).contiguous()
        if self.world_size > 1:
            distributed.broadcast(tensor, source)
        return tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """A user's error on any rank is raised on all. The block itself must make no collective call."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error) if self.is_first else f"On rank {self.rank}: {error}"
        if failures := [text for text in self.gather(message) if text]:
            raise UserError(failures[0])

    def require_same(self, value: object, what: str) -> None:
        values = self.gather(value)
        if odd := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise UserError(f"Ranks 0 and {odd[0]} have different {what}. Check that all machines see the same files.")

    def peak_memory(self) -> int:
        """The most bytes that any rank has held: on its accelerator, or resident on a CPU."""
        if self.device.type == "cpu":
            return max(self.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        return max(self.gather(torch.accelerator.max_memory_allocated()))


def lone_cluster(sharding: Sharding | None = None, dtype: str = "fp32") -> Cluster:
    """One process on the CPU, whatever launched it. It joins no other, and partitions nothing."""
    device, sharding = torch.device("cpu"), sharding or Sharding(0, {}, {}, 1, None, False)
    return Cluster(0, 1, device, sharding, dtype, None, Traffic(device, is_enabled=False), is_launched=False)


def join_cluster(options: OptionsT, sharding: Sharding) -> tuple[OptionsT, Cluster]:
    """Join the other ranks. Returns the cluster, and the options with `dtype` decided for its devices."""
    if isinstance(options, DryRunOptions) and options.dry_run:
        dtype = options.dtype if options.dtype != "auto" else "bf16" if options.gpus_per_node else "fp32"
        return options.replace(dtype=dtype), lone_cluster(sharding, dtype)
    check_launch()
    launcher = launcher_pid()
    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    if on_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    elif (local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
        raise UserError(f"The launch has {local_ranks} ranks on a machine with {torch.cuda.device_count()} GPUs.")

    was_joined = distributed.is_initialized()
    # On a CPU, Accelerate joins the ranks only if it is told `cpu`; otherwise each believes itself rank 0 of 1.
    state = PartialState(cpu=on_cpu, timeout=max(_TIMEOUT, 2 * timedelta(seconds=options.ddp_timeout)))
    if sharding.stage and not distributed.is_initialized():  # DeepSpeed needs a group even for one process
        distributed.init_process_group(
            "gloo" if on_cpu else "nccl", store=distributed.HashStore(), rank=0, world_size=1
        )
    if distributed.is_initialized() and not was_joined:
        atexit.register(_leave)
    rank, world_size = (
        (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    )
    if world_size != int(os.environ.get("WORLD_SIZE", 1)):
        raise UserError(
            f"WORLD_SIZE is {os.environ.get('WORLD_SIZE', 'not set')}, but {world_size} ranks have joined. "
            "Launch through `accelerate launch`, which also sets RANK and LOCAL_RANK."
        )

    if options.dtype == "auto" and not sharding.only_checks:
        options = options.replace(dtype="bf16" if not on_cpu and torch.cuda.is_bf16_supported(False) else "fp32")
    device = torch.device("cpu") if on_cpu else state.device
    traffic = Traffic(device, options.measure_communication)
    return options, Cluster(rank, world_size, device, sharding, options.dtype, launcher, traffic)


@contextmanager
def noticing_lost_ranks() -> Iterator[None]:
    """Replace the traceback that a collective raises when another rank has died with a one-line error."""
    try:
        yield
    except RuntimeError as error:
        if not has_lost_a_rank(error):
            raise
        raise RankFault(
            watch.current().explain("Another rank has died. Its launcher's report has the cause.")
        ) from None


def _leave() -> None:
    """Destroying an NCCL group waits for the other ranks, which after an error may never come."""
    if not distributed.is_initialized():
        return
    # Gloo's worker thread needs the interpreter to free the last collective's tensors, and aborts the process if
    # it finds it shutting down. A barrier would not do: after an error, the other ranks never reach it.
    time.sleep(0.1)
    if distributed.get_world_size() == 1 or not (watch.has_failed() or hasattr(sys, "last_value")):
        distributed.destroy_process_group()
    else:  # the group's destructor may wait as well
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_LEAVE)
