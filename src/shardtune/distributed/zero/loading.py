"""Partitioning a Transformers model for ZeRO-3 as it loads."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import deepspeed
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled, unset_hf_deepspeed_config

from shardtune.distributed.zero.config import deepspeed_config
from shardtune.options.sharding import Sharding


@contextmanager
def partitioning(sharding: Sharding, dtype: str, on_arrival: Callable[[nn.Parameter], bool] | None) -> Iterator[None]:
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # an earlier model's, which DeepSpeed would refuse
    config = deepspeed_config(sharding, **({} if dtype == "fp32" else {dtype: {"enabled": True}}))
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
