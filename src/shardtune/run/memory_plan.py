"""The estimated half of a dry run: the memory in each ZeRO stage, and which to choose."""

from collections.abc import Iterator
from dataclasses import asdict, astuple, fields, replace
from typing import Any

from shardtune.console import number_table
from shardtune.distributed.host_memory import HostMemory, Loading, host_memory
from shardtune.distributed.memory import GIB, Fit, Memory, Workload, fit, on_the_host
from shardtune.engine.budget import ON_A_CPU
from shardtune.errors import counted
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding


class MemoryPlan:
    def __init__(self, options: RecipeOptions, sharding: Sharding) -> None:
        self._options, self._sharding, self._room = options, sharding, options.gpu_memory * GIB

    def _fits(self, work: Workload, tokens: int | None = None) -> list[Fit]:
        tokens = tokens or (None if self._options.gpus_per_node else ON_A_CPU)
        return [fit(work, stage, self._sharding.ranks, self._room, tokens) for stage in range(4)]

    def _lowest(self, work: Workload) -> Fit | None:
        needs = 3 if work.offloads_weights else int(work.offloads_optimizer)
        return next((found for found in self._fits(work)[needs:] if found.fits), None)

    def estimates(self, work: Workload, is_rough: bool) -> Iterator[Any]:
        options, chosen = self._options, self._sharding.stage
        nodes, gpus = options.nodes, options.gpus_per_node or 0
        devices = f"{counted(nodes, 'node')} with {counted(gpus, 'GPU')}"
        devices = devices if gpus else f"{counted(nodes, 'CPU rank')}"
        yield f"GiB on each device, for {devices} of {options.gpu_memory:g} GiB, in {options.dtype}:"
        shown = self._fits(work, options.micro_batch_tokens)
        table = number_table(
            "zero_stage", *(f"{found.stage}{' (chosen)' * (found.stage == chosen)}" for found in shown)
        )
        for part, *sizes in zip(fields(Memory), *(astuple(found.memory) for found in shown), strict=True):
            table.add_row(part.name, *map(_gib, sizes))
        table.add_row("total", *(_gib(found.memory.total) for found in shown))
        table.add_row("micro_batch_tokens", *(f"{found.micro_batch_tokens:,}" for found in shown))
        table.add_row("fits in 90%", *("yes" if found.fits else "no" for found in shown))
        hosted = [on_the_host(work, found.stage, self._sharding.ranks, found.micro_batch_tokens) for found in shown]
        if any(hosted):
            table.add_row("on the host", *map(_gib, hosted))
        yield table
        rough = ", and rough ones for this model and these options" * is_rough
        yield (
            "Weights, gradients, optimizer and average follow from the counts. "
            f"Buffers and activations are estimates{rough}."
        )
        if any(hosted):
            yield "On the host is what each rank offloads, and its snapshots."
        if (size := 4 * sum(work.trained)) >= GIB:
            yield f"At each save, the first rank's host also holds the trained weights whole: {_gib(size)} GiB or more."

    def host(self, work: Workload, loading: Loading, rows: int) -> HostMemory:
        """In the chosen stage."""
        options, sharding = self._options, self._sharding
        tokens = self._fits(work, options.micro_batch_tokens)[sharding.stage].micro_batch_tokens
        return host_memory(work, loading, sharding.stage, sharding.ranks, options.gpus_per_node or 0, tokens, rows)

    def describe_host(self, host: HostMemory) -> str:
        parts = ", ".join(f"{name} {_gib(size)}" for name, size in asdict(host).items())
        return (
            f"Host memory of a node in stage {self._sharding.stage}: {host.gib_to_ask:,} GiB with a margin ({parts}). "
            "`shardtune submit` asks SLURM for that."
        )

    def advice(self, work: Workload, lighter: dict[str, Workload], has_experts: bool) -> Iterator[str]:
        """`lighter` has the same run with each of some flags, from the cheapest to the lightest."""
        if best := self._lowest(work):
            yield self._recommended(best)
        elif found := [(best, flags) for flags, other in lighter.items() if (best := self._lowest(other))]:
            yield "No stage fits as the options stand."
            yield f"{self._recommended(found[0][0])} {found[0][1]}"
        else:
            ways = ", or ".join(self._other_ways(next(iter(lighter.values())), has_experts))
            yield f"No stage fits, even with gradient_checkpointing. Try {ways}."

    def _recommended(self, best: Fit) -> str:
        """A DeepSpeed file's stage cannot be overridden."""
        how, file, sharding = "", self._options.deepspeed, self._sharding
        if file and best.stage != sharding.stage:
            is_needed = sharding.offloads("optimizer") or (best.stage == 3 and sharding.node_size > 1)
            how = f", with a copy of {file} that names this stage" if is_needed else ", without --deepspeed"
        return f"Recommended{how}: --zero_stage {best.stage} --micro_batch_tokens {best.micro_batch_tokens}"

    def _other_ways(self, work: Workload, has_experts: bool) -> Iterator[str]:
        options = self._options
        more = (count * self._sharding.ranks for count in (2, 4, 8, 16, 32, 64))
        if enough := next((count for count in more if fit(work, 3, count, self._room).fits), None):
            yield f"{enough} devices with zero_stage 3 and gradient_checkpointing"
        yield "a lower cutoff_len"
        if options.finetuning_type == "full":
            yield "finetuning_type lora"
        else:
            yield "a larger device" if options.quantization_bit == 4 or has_experts else "quantization_bit 4"
        if options.gpus_per_node and self._lowest(replace(work, offloads_optimizer=True, offloads_weights=True)):
            yield "deepspeed zero3_offload"


def _gib(size: float) -> str:
    if size >= GIB / 10 or not size:
        return f"{size / GIB:,.2f}"
    return f"{size / GIB:.3f}" if size >= GIB / 1000 else "<0.001"
