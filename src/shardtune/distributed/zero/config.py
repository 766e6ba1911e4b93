"""DeepSpeed's settings for a run."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig

from shardtune.errors import UserError
from shardtune.options.sharding import Sharding


def _import_muon_uncompiled() -> None:
    """DeepSpeed imports it whatever the optimizer, and its `torch.compile` would take seconds to load Inductor."""
    if "TORCHDYNAMO_DISABLE" not in os.environ:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        try:
            import_module("deepspeed.runtime.zero.muon.original_muon")
        finally:
            del os.environ["TORCHDYNAMO_DISABLE"]


def deepspeed_config(sharding: Sharding, **settings: Any) -> dict[str, Any]:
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
    with refusals(ValueError, TypeError, AssertionError):
        DeepSpeedConfig(copy.deepcopy(config))
    return config


@contextmanager
def refusals(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UserError(f"DeepSpeed refuses its config: {' '.join(str(error).split())[:400]}") from None
