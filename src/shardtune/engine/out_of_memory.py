"""Running out of memory, as a message that names the options that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardtune.engine.cluster import Cluster
from shardtune.errors import RankFault
from shardtune.options.recipes import RecipeOptions

_OTHER_WORDS = ("can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class PassTooLarge(RankFault):
    """Memory ran out in a forward or backward pass."""


def is_out_of_memory(error: BaseException) -> bool:
    """A CPU's allocator, cuBLAS and NCCL raise plain errors."""
    is_named = isinstance(error, RuntimeError) and any(words in str(error) for words in _OTHER_WORDS)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (is_named and not isinstance(error, RankFault))


def remedies(options: RecipeOptions, cluster: Cluster, in_a_pass: bool) -> list[str]:
    """Those that are not yet used up. The ones that leave the result as it is come first."""
    sharding, is_full = cluster.sharding, options.finetuning_type == "full"
    offloads = sharding.offloads("optimizer") or cluster.device.type == "cpu"
    found = {
        "gradient_checkpointing true": in_a_pass and not options.gradient_checkpointing,
        "fast_path true": in_a_pass and not options.fast_path,
        f"zero_stage 3 (now {sharding.stage})": sharding.stage < 3 and cluster.world_size > 1,
        "more ranks, with zero_stage 3": sharding.stage == 3 or cluster.world_size == 1,
        "deepspeed zero3_offload": not offloads,
        f"a lower cutoff_len (now {options.cutoff_len:,})": in_a_pass,
        "dtype bf16": options.dtype == "fp32" and not is_full,
        "quantization_bit 4": not is_full and options.quantization_bit != 4,
        f"a lower lora_rank (now {options.lora_rank:,})": not is_full and options.lora_rank > 16,
        "optim adamw_8bit": is_full and options.optim == "adamw",
        "finetuning_type lora": is_full,
    }
    return [remedy for remedy, applies in found.items() if applies]


@contextmanager
def naming_remedies(options: RecipeOptions, cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (in_a_pass := isinstance(error, PassTooLarge)) and not is_out_of_memory(error):
            raise
        what = (
            f"{error} What else helps"
            if in_a_pass
            else "The device ran out of memory for the weights or the optimizer's state. What helps"
        )
        raise RankFault(
            f"{what}: {'; '.join(remedies(options, cluster, in_a_pass))}. --dry_run true estimates what fits."
        ) from None
