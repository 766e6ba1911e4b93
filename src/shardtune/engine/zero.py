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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from shardtune.engine.backend import Rows, SummedLoss
from shardtune.errors import UserError
from shardtune.optim.groups import count_elements
from shardtune.options.sharding import Sharding

# DeepSpeed's default of 5e8 elements allocates 2 GB, mostly for an adapter that is a thousandth of that.
_LARGEST_BUCKET = 50_000_000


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
    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except (ValueError, TypeError, AssertionError) as error:
        raise UserError(f"DeepSpeed refuses its config: {' '.join(str(error).split())[:400]}") from None
    return config


@contextmanager
def partitioning(sharding: Sharding, dtype: str) -> Iterator[None]:
    # Transformers and PEFT look for this object through a weak reference.
    announcement = HfDeepSpeedConfig(_config(sharding, **({} if dtype == "fp32" else {dtype: {"enabled": True}})))
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del announcement


class ZeroBackend:
    def __init__(
        self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, sharding: Sharding
    ) -> None:
        config = _config(sharding, gradient_clipping=max_norm)
        zero = config["zero_optimization"]
        trained = count_elements(parameter for parameter in module.parameters() if parameter.requires_grad)
        zero.setdefault("reduce_bucket_size", min(trained, _LARGEST_BUCKET))
        if sharding.stage == 3 and "param_persistence_threshold" not in zero and hasattr(module.model, "config"):
            text_config: Any = getattr(module.model.config, "get_text_config", dict)()
            if hidden_size := getattr(text_config, "hidden_size", None):  # as Transformers fills in "auto"
                zero.setdefault("stage3_param_persistence_threshold", 10 * hidden_size)

        self._engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        if sharding.stage == 3:
            for layer in module.modules():
                for parameter in getattr(layer, "borrowed_parameters", ()):
                    deepspeed.zero.register_external_parameter(layer, parameter)

    @torch.no_grad()
    def loss(self, rows: Sequence[Any]) -> Tensor:
        loss: Tensor = self._engine(rows=Rows(rows))
        return loss

    def accumulate(self, rows: Sequence[Any], weight: float, scale: float, is_last: bool) -> Tensor:
        self._engine.optimizer.override_loss_scale(scale)
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss: Tensor = self._engine(rows=Rows(rows))
        self._engine.backward(loss * weight)
        return loss.detach()

    def step(self, scale: float) -> float:
        self._engine.step()
        return math.inf if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def whole(self, parameter: nn.Parameter) -> Tensor:
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
