"""Running out of memory, as a message that names the options that would help."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardtune.distributed.out_of_memory import PassTooLarge, is_out_of_memory
from shardtune.errors import RankFault, StepFailed
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding


def remedies(options: RecipeOptions, sharding: Sharding, on_cpu: bool, in_a_pass: bool, trained: int) -> list[str]:
    """Those that are not yet used up. The ones that leave the result as it is come first.

    `trained` is the length of the longest row that has been trained, below which a resumed run cannot cut.
    """
    is_full, offloads = options.finetuning_type == "full", sharding.offloads("optimizer") or on_cpu
    floor = f", and at least {trained:,} to resume" if trained else ""
    can_offload = options.gradient_checkpointing and not (options.activation_offload or on_cpu)
    can_split = options.fast_path and sharding.sequence_size < sharding.ranks
    same_run = {
        "gradient_checkpointing true": in_a_pass and not options.gradient_checkpointing,
        "activation_offload true": in_a_pass and can_offload,
        f"a higher sequence_parallel_size (now {sharding.sequence_size})": in_a_pass and can_split,
        "fast_path true": in_a_pass and not options.fast_path,
        f"zero_stage 3 (now {sharding.stage})": sharding.stage < 3 and sharding.ranks > 1,
        "more ranks, with zero_stage 3": sharding.stage == 3 or sharding.ranks == 1,
        "deepspeed zero3_offload": not offloads,
        f"a lower cutoff_len (now {options.cutoff_len:,}{floor})": in_a_pass and trained < options.cutoff_len,
    }
    new_run = {
        "dtype bf16": options.dtype == "fp32" and not is_full,
        "quantization_bit 4": not is_full and options.quantization_bit != 4,
        f"a lower lora_rank (now {options.lora_rank:,})": not is_full and options.lora_rank > 16,
        "optim adamw_8bit": is_full and options.optim == "adamw",
        "finetuning_type lora": is_full,
    }
    first, later = ([remedy for remedy, applies in found.items() if applies] for found in (same_run, new_run))
    return first + [f"in a new run, {remedy}" if trained else remedy for remedy in later]


@contextmanager
def naming_remedies(
    options: RecipeOptions, sharding: Sharding, on_cpu: bool, longest_trained: Callable[[], int] = lambda: 0
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (in_a_pass := isinstance(error, PassTooLarge)) and not is_out_of_memory(error):
            raise
        ways = "; ".join(remedies(options, sharding, on_cpu, in_a_pass, longest_trained()))
        ways += ". --dry_run true estimates what fits."
        if in_a_pass:
            raise StepFailed(f"{error} What else helps: {ways}") from None
        what = "The device ran out of memory for the weights or the optimizer's state."
        raise RankFault(f"{what} What helps: {ways}") from None
