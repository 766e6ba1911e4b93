"""ZeRO stages 1 to 3. This is the one module that knows DeepSpeed, and it is imported only when a run shards.

DeepSpeed always runs in its fp32 mode with an accumulation of 1. Its bf16 and fp16 modes would round the trained
weights and sum their gradients in half precision, differently for each stage and number of ranks; and the loop marks
the last micro-batch of a step itself, so their number may change from step to step.
"""

import copy
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import z3_leaf_module
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from shardtune.cluster.memory import LARGEST_BUCKET, RESIDENT_TENSOR, RESIDENT_TOTAL
from shardtune.engine.backend import Piece, Rows, SummedLoss, replace_data
from shardtune.engine.cluster import Cluster
from shardtune.engine.traffic import Traffic
from shardtune.errors import UserError
from shardtune.optim.groups import count_elements
from shardtune.options.sharding import Sharding

# DeepSpeed's collectives, with the argument that holds the whole tensor, or all its parts.
_COLLECTIVES = {
    "all_reduce": 0,
    "all_reduce_coalesced": 0,
    "reduce": 0,
    "broadcast": 0,
    "all_gather": 0,
    "all_gather_base": 0,
    "all_gather_into_tensor": 0,
    "reduce_scatter": 1,
    "reduce_scatter_tensor": 1,
}


def _config(sharding: Sharding, **settings: Any) -> dict[str, Any]:
    """Also connects DeepSpeed to the process group, which it needs before it can check a config."""
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # would compile for 40 s on first use
    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)

    config = copy.deepcopy(sharding.config) | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # offloading keeps our optimizer, and compiles nothing
        **settings,
    }
    with _refusals(ValueError, TypeError, AssertionError):
        DeepSpeedConfig(copy.deepcopy(config))
    return config


@contextmanager
def _refusals(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UserError(f"DeepSpeed refuses its config: {' '.join(str(error).split())[:400]}") from None


@contextmanager
def partitioning(sharding: Sharding, dtype: str) -> Iterator[None]:
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # an earlier model's, which DeepSpeed would refuse
    # Transformers and PEFT look for this object through a weak reference.
    announcement = HfDeepSpeedConfig(_config(sharding, **({} if dtype == "fp32" else {dtype: {"enabled": True}})))
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del announcement


class _MeteredWork:
    def __init__(self, work: Any, traffic: Traffic) -> None:
        self._work, self._traffic = work, traffic

    def wait(self) -> Any:
        with self._traffic.waiting():
            return self._work.wait()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _meter(traffic: Traffic) -> None:
    """Count what goes through DeepSpeed's communication backend, an object of which a process has one."""
    backend = deepspeed.comm.comm.cdb

    def metered(name: str, whole: int) -> Callable[..., Any]:
        call = getattr(type(backend), name)

        def collective(*arguments: Any, **keywords: Any) -> Any:
            tensors = [*arguments, *keywords.values()][whole]
            with traffic.waiting(sum(t.nbytes for t in ([tensors] if isinstance(tensors, Tensor) else tensors))):
                work = call(backend, *arguments, **keywords)
            return work and _MeteredWork(work, traffic)

        return collective

    for name, whole in _COLLECTIVES.items():
        setattr(backend, name, metered(name, whole))


class ZeroBackend:
    """Stages 1 and 2: the weights are whole on every rank, and the masters are a slice of each group's."""

    def __init__(self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> None:
        self._cluster, sharding = cluster, cluster.sharding
        config = _config(sharding, gradient_clipping=max_norm)
        zero = config["zero_optimization"]
        trained = count_elements(parameter for parameter in module.parameters() if parameter.requires_grad)
        zero.setdefault("reduce_bucket_size", min(trained, LARGEST_BUCKET))
        if sharding.stage == 3 and "param_persistence_threshold" not in zero and hasattr(module.model, "config"):
            text_config: Any = getattr(module.model.config, "get_text_config", dict)()
            if hidden_size := getattr(text_config, "hidden_size", None):  # as Transformers fills in "auto"
                zero.setdefault("stage3_param_persistence_threshold", 10 * hidden_size)

        with _refusals(AssertionError):
            self._engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        self._zero = self._engine.optimizer
        if cluster.world_size > 1:
            _meter(cluster.traffic)

    @torch.no_grad()
    def loss(self, rows: Sequence[Any]) -> Tensor:
        loss: Tensor = self._engine(rows=Rows(rows))
        return loss

    def accumulate(self, rows: Sequence[Any], weight: float, scale: float, is_last: bool) -> Tensor:
        self._zero.override_loss_scale(scale)
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss: Tensor = self._engine(rows=Rows(rows))
        self._engine.backward(loss * weight)
        return loss.detach()

    def step(self, scale: float) -> float:
        self._engine.step()
        return math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def whole(self, parameter: nn.Parameter) -> Tensor:
        with self.gathered([parameter]):
            return parameter.detach().clone()

    def gathered(self, parameters: Sequence[nn.Parameter]) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(parameters)
        return context

    def _masters(self) -> Sequence[Tensor]:
        return list(self._zero.single_partition_of_fp32_groups)

    def masters(self) -> list[Tensor]:
        return [master.detach() for master in self._masters()]

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [self._zero.optimizer.state[master] for master in self._masters()]

    def piece(self, parameter: Any) -> Piece:
        if (mapping := parameter._hp_mapping) is None:
            return Piece()
        here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
        return Piece(mapping.param_group_index, here.start, there.start, here.numel)

    def assemble(self, parameter: nn.Parameter, pieces: Tensor) -> Tensor:
        shape, piece = getattr(parameter, "ds_shape", parameter.shape), self.piece(parameter)
        whole = torch.zeros(len(pieces), shape.numel(), dtype=pieces.dtype, device=self._cluster.device)
        whole[:, piece.offset : piece.offset + piece.size] = pieces
        self._cluster.sum(whole.view(torch.int32))  # as integers, a sum with zeros keeps every bit
        return whole.reshape(len(pieces), *shape)

    def publish(self) -> None:
        self._zero.update_lp_params()

    def substitute(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> Callable[[], None]:
        return replace_data(values)


def _with_input_gradient(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed collects the gradients of a block of experts once its input has one. Without that, it is too soon."""
    if not (arguments and torch.is_grad_enabled()) or arguments[0].requires_grad:
        return arguments
    return arguments[0].detach().requires_grad_(), *arguments[1:]


class Stage3Backend(ZeroBackend):
    """Each weight is cut into equal pieces, and is whole only while a module uses it."""

    _LAYOUT = ("ds_tensor", "ds_shape", "ds_numel", "ds_numel_aligned")

    def __init__(self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> None:
        super().__init__(module, optimizer, max_norm, cluster)
        for layer in module.modules():
            for parameter in getattr(layer, "borrowed_parameters", ()):
                deepspeed.zero.register_external_parameter(layer, parameter)
            if z3_leaf_module(layer) and any(parameter.requires_grad for parameter in layer.parameters()):
                layer.register_forward_pre_hook(_with_input_gradient, prepend=True)
        if not any("persistence_threshold" in key for key in cluster.sharding.config["zero_optimization"]):
            self._keep_resident(module)

    def _keep_resident(self, module: nn.Module) -> None:
        """An adapter's tensors are then gathered once in a step, and not in every pass of every micro-batch."""
        room = RESIDENT_TOTAL
        parameters: Iterable[Any] = module.parameters()
        for parameter in parameters:
            if parameter.requires_grad and parameter.ds_numel <= min(RESIDENT_TENSOR, room):
                parameter.ds_persist = True
                room -= parameter.ds_numel
        # After a step, DeepSpeed gathers those on this list one by one. Off it, they come with their layer's weights.
        self._zero.persistent_parameters[:] = [p for p in self._zero.persistent_parameters if not p.requires_grad]

    def _masters(self) -> Sequence[Tensor]:
        return list(self._zero.fp32_partitioned_groups_flat)

    def piece(self, parameter: Any) -> Piece:
        master, start, padded = self._zero.grad_position[self._zero.get_param_id(parameter)]
        offset = min(padded * self._cluster.rank, parameter.ds_numel)
        return Piece(master, start, offset, min(padded, parameter.ds_numel - offset))

    def publish(self) -> None:
        self._zero._partition_all_parameters()  # small weights stay gathered between steps, and would go stale
        for index in range(len(self._zero.fp32_partitioned_groups_flat)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        self._zero.invalidate_secondary_tensor()

    def substitute(self, values: Iterable[tuple[Any, Tensor]]) -> Callable[[], None]:
        """Each parameter is partitioned anew in place, so DeepSpeed's hooks and its prefetch order stay valid."""
        self._zero._partition_all_parameters()
        before = []
        for parameter, value in values:
            before.append((parameter, {name: getattr(parameter, name) for name in self._LAYOUT}))
            parameter.data, parameter.ds_shape, parameter.ds_numel = value, value.shape, value.numel()
            parameter.ds_tensor = parameter.ds_secondary_tensor = None
            parameter.ds_status = ZeroParamStatus.AVAILABLE
            parameter.partition()

        def undo() -> None:
            self._zero._partition_all_parameters()
            for parameter, layout in before:
                vars(parameter).update(layout, ds_secondary_tensor=None)

        return undo
