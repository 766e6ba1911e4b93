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
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from shardtune.distributed.backend import Pass, Piece, Rows, SummedLoss, replace_data
from shardtune.distributed.cluster import Cluster
from shardtune.distributed.gather_turns import GatherTurns
from shardtune.distributed.gradient_order import GradientOrder
from shardtune.distributed.memory import LARGEST_BUCKET, RESIDENT_TENSOR, RESIDENT_TOTAL
from shardtune.distributed.traffic import Traffic
from shardtune.errors import UserError
from shardtune.options.sharding import Sharding
from shardtune.shapes import count_elements, whole_shape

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


def _import_muon_uncompiled() -> None:
    """DeepSpeed imports it whatever the optimizer, and its `torch.compile` would take seconds to load Inductor."""
    if "TORCHDYNAMO_DISABLE" not in os.environ:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        try:
            import_module("deepspeed.runtime.zero.muon.original_muon")
        finally:
            del os.environ["TORCHDYNAMO_DISABLE"]


def _config(sharding: Sharding, **settings: Any) -> dict[str, Any]:
    """Also connects DeepSpeed to the process group, which it needs before it can check a config."""
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    # DeepSpeed would probe all its extensions, only to learn that it can compile one for shared memory, in 40 s.
    deepspeed.ops.__compatible_ops__ = {}
    _import_muon_uncompiled()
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
def partitioning(sharding: Sharding, dtype: str, on_arrival: Callable[[nn.Parameter], bool] | None) -> Iterator[None]:
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # an earlier model's, which DeepSpeed would refuse
    config = _config(sharding, **({} if dtype == "fp32" else {dtype: {"enabled": True}}))
    announcement = HfDeepSpeedConfig(config)  # Transformers and PEFT look for this object through a weak reference
    try:
        with _partitioning_on_arrival(config, on_arrival) if on_arrival else nullcontext():
            yield
    finally:
        unset_hf_deepspeed_config()
        del announcement


@contextmanager
def _partitioning_on_arrival(config: dict[str, Any], is_wanted: Callable[[nn.Parameter], bool]) -> Iterator[None]:
    partitioner = deepspeed.zero.Init(nn.Module(), config_dict_or_path=config)

    def partition(_: nn.Module, __: str, parameter: Any) -> None:
        if is_deepspeed_zero3_enabled() and not parameter.is_meta and is_wanted(parameter):
            partitioner._convert_to_zero_parameters([parameter])
            if hasattr(parameter, "CB"):  # bitsandbytes' second reference to 8-bit weights
                parameter.CB = None

    # Transformers' threads would read all the tensors ahead.
    with register_module_parameter_registration_hook(partition), patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        yield


class _MeteredWork:
    def __init__(self, work: Any, traffic: Traffic) -> None:
        self._work, self._traffic = work, traffic

    def wait(self) -> Any:
        with self._traffic.waiting():
            return self._work.wait()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _route(cluster: Cluster) -> None:
    """Send DeepSpeed's collectives through the cluster's ledger, which lets all ranks leave a step that failed on one.

    A process has one DeepSpeed backend but may have several clusters, so each pass checks whose ledger it uses.
    """
    backend, groups, ledger = deepspeed.comm.comm.cdb, deepspeed.utils.groups, cluster.ledger
    known = deepspeed.comm.get_world_group(), groups._WORLD_GROUP, groups._ZERO_PARAM_INTRA_PARALLEL_GROUP
    ledger.constants = [*known, *deepspeed.comm.ReduceOp]  # DeepSpeed creates its groups on first use
    if getattr(backend, "shardtune_ledger", None) is ledger:
        return

    def metered(name: str, *arguments: Any, **keywords: Any) -> Any:
        tensors = [*arguments, *keywords.values()][_COLLECTIVES[name]]
        with cluster.traffic.waiting(sum(t.nbytes for t in ([tensors] if isinstance(tensors, Tensor) else tensors))):
            work = ledger.call(name, *arguments, **keywords)
        return work and _MeteredWork(work, cluster.traffic)

    backend.shardtune_ledger = ledger
    for name in _COLLECTIVES:
        ledger.operations[name] = partial(getattr(type(backend), name), backend)
        setattr(backend, name, partial(metered if cluster.traffic.is_enabled else ledger.call, name))


class ZeroBackend:
    """Stages 1 and 2: the weights are whole on every rank, and the masters are a slice of each group's."""

    _NORM = "scaled_global_norm"

    def __init__(self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> None:
        self._module, self._cluster, sharding = module, cluster, cluster.sharding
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
        # Stage 1 keeps whole gradients, and by default reduces them only after the step's last backward pass.
        self._is_eager = sharding.stage == 2
        for hook in (*self._zero._grad_acc_hooks, *getattr(self._zero, "_leaf_module_hooks", ())):
            hook.remove()
        self._gradients = GradientOrder(module.model.named_parameters(), self._reducer())
        self._engine.allreduce_gradients = partial(self._end_backward, self._engine.allreduce_gradients)

    def _reducer(self) -> Callable[[nn.Parameter], None]:
        groups = {parameter: number for number, group in enumerate(self._zero.bit16_groups) for parameter in group}
        return lambda parameter: self._zero.process_gradients(parameter, groups[parameter])

    def _end_backward(self, reduce_the_rest: Callable[[], None]) -> None:
        self._gradients.finish()
        reduce_the_rest()

    def _pass(self) -> AbstractContextManager[None]:
        if self._cluster.world_size > 1:
            _route(self._cluster)
        return nullcontext()

    @torch.no_grad()
    def loss(self, rows: Sequence[Any]) -> Pass:
        with self._pass():
            result: Pass = self._engine(rows=Rows(rows))
        return result

    def accumulate(self, rows: Sequence[Any], weight: float, scale: float, is_last: bool) -> Pass:
        self._zero.override_loss_scale(scale)
        self._engine.set_gradient_accumulation_boundary(is_last)
        with self._pass():
            loss, statistics = self._engine(rows=Rows(rows))
            looks_ahead = self._cluster.sharding.stage > 1 and not self._module.runs_same_modules
            self._gradients.begin(self._is_eager, loss if looks_ahead else None)
            self._engine.backward(loss * weight)
        return loss.detach().requires_grad_(self._module.had_a_graph), statistics

    def step(self, scale: float) -> float:
        self._engine.step()
        return math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def discard(self) -> None:
        """DeepSpeed drops a gradient only on finding that its norm is not finite."""
        infinite = torch.tensor(math.inf, device=self._cluster.device)
        setattr(self._zero, self._NORM, lambda: [infinite] if self._cluster.sharding.stage == 3 else infinite)
        try:
            self._engine.step()
        finally:
            delattr(self._zero, self._NORM)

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
        shape, piece = whole_shape(parameter), self.piece(parameter)
        whole = torch.zeros(len(pieces), shape.numel(), dtype=pieces.dtype, device=self._cluster.device)
        whole[:, piece.offset : piece.offset + piece.size] = pieces
        self._cluster.sum(whole.view(torch.int32))  # as integers, a sum with zeros keeps every bit
        return whole.reshape(len(pieces), *shape)

    def publish(self) -> None:
        self._zero.update_lp_params()

    def substitute(self, values: Iterable[tuple[nn.Parameter, Tensor]]) -> Callable[[], None]:
        return replace_data(values)


class _Served:
    """DeepSpeed's handle of a gather, for weights that a turn has gathered."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = parameters

    def wait(self, **_: Any) -> None:
        for parameter in self._parameters:
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        self._parameters = []


class Stage3Backend(ZeroBackend):
    """Each weight is cut into equal pieces, and is whole only while a module uses it."""

    _LAYOUT = ("ds_tensor", "ds_shape", "ds_numel", "ds_numel_aligned")
    _NORM = "_get_norm_groups"

    def __init__(self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> None:
        super().__init__(module, optimizer, max_norm, cluster)
        for layer in module.modules():
            for parameter in getattr(layer, "borrowed_parameters", ()):
                deepspeed.zero.register_external_parameter(layer, parameter)
        if not any("persistence_threshold" in key for key in cluster.sharding.config["zero_optimization"]):
            self._keep_resident(module)
        self._coordinator, self._turns, self._is_in_pass = self._zero._get_param_coordinator(), None, False
        if cluster.world_size > 1 and not self._module.runs_same_modules:
            self._turns = GatherTurns([*module.parameters()], self._gradients, self._serve, self._computing, cluster)
            for parameter in module.parameters():
                self._gather_in_turns(parameter, self._turns)
        self._is_eager, self._in_flight = self._turns is None, self._engine.module.ds_inflight_param_registry

    def _reducer(self) -> Callable[[nn.Parameter], None]:
        reduce: Callable[[nn.Parameter], None] = self._zero.reduce_ready_partitions_and_remove_grads
        return reduce

    def _computing(self) -> AbstractContextManager[Any]:
        """A turn is taken on the stream of the gathers, and gradients belong on that of the pass."""
        context: AbstractContextManager[Any] = get_accelerator().stream(self._stream)
        return context

    def _gather_in_turns(self, parameter: Any, turns: GatherTurns) -> None:
        """DeepSpeed's hooks use the first of these two ways, and reading a weight outside its module the second."""
        coalesced, single = parameter.all_gather_coalesced, parameter.all_gather

        def all_gather_coalesced(parameters: Sequence[Any], **keywords: Any) -> Any:
            if not self._is_in_pass or turns.ask(parameters, [parameters[0].ds_secondary_tensor is not None]):
                return coalesced(parameters, **keywords)
            return _Served(parameters)

        def all_gather(param_list: Sequence[Any] | None = None, **keywords: Any) -> Any:
            absent = [one for one in param_list or [parameter] if one.ds_status == ZeroParamStatus.NOT_AVAILABLE]
            if not (self._is_in_pass and absent) or turns.ask(absent, [-1]):
                return single(param_list, **keywords)
            return _Served(absent).wait()

        parameter.all_gather_coalesced, parameter.all_gather = all_gather_coalesced, all_gather

    def _serve(self, parameter: Any, is_wanted: bool) -> None:
        if self._cluster.sharding.setting("offload_param") and parameter.nvme_swapper is not None:
            raise UserError(
                "The ranks' rows use different modules of this model, and weights on NVMe cannot be gathered for some "
                "ranks alone. Offload them to the cpu, or use zero_stage 2."
            )
        shard = parameter.ds_tensor.to(self._cluster.device)
        whole = shard.new_empty(len(shard) * self._cluster.world_size)
        deepspeed.comm.all_gather_into_tensor(whole, shard)
        if is_wanted:
            parameter.data = whole[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = ZeroParamStatus.INFLIGHT

    @contextmanager
    def _pass(self) -> Iterator[None]:
        with super()._pass():
            self._stream, self._is_in_pass = get_accelerator().current_stream(), True
            try:
                yield
                if self._turns and not torch.is_grad_enabled():
                    self._end_turns(self._turns)
            finally:
                self._is_in_pass = False
        if self._turns and self._coordinator.is_invalid_trace():  # the ranks may then hold different weights whole
            self._zero._partition_all_parameters()

    def _end_backward(self, reduce_the_rest: Callable[[], None]) -> None:
        if self._turns:
            self._gradients.close()
            self._end_turns(self._turns)
        super()._end_backward(reduce_the_rest)

    def _end_turns(self, turns: GatherTurns) -> None:
        """DeepSpeed prefetches by a trace of the last pass. That must be the same on all ranks, or be given up."""
        mode, steps, modules = (
            getattr(self._coordinator, f"_PartitionedParameterCoordinator__{name}")
            for name in ("trace_mode", "step_id", "submodule_order")
        )
        turns.finish([mode.value, steps, *(module.ds_id for module in modules)])
        if turns.have_differed:
            if not self._coordinator.is_invalid_trace():
                self._coordinator._invalidate_trace()
            self._coordinator.reset_step = lambda: None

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
        get_accelerator().synchronize()  # gathers run on a stream of their own, which would not wait for these copies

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
        get_accelerator().synchronize()

        def undo() -> None:
            for parameter in self._engine.parameters():  # a pass may have been left as it began to gather these
                if parameter.ds_status == ZeroParamStatus.INFLIGHT and parameter not in self._in_flight:
                    parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
            self._zero._partition_all_parameters()
            for parameter, layout in before:
                vars(parameter).update(layout, ds_secondary_tensor=None)

        return undo
