"""The estimated half of a dry run: the memory in each ZeRO stage, and which to choose."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, astuple, fields
from typing import Any

from shardtune.console import number_table
from shardtune.distributed.host_memory import HostMemory, Loading, host_memory
from shardtune.distributed.memory import ADVISED, GIB, Fit, Memory, Workload, fit, on_the_host
from shardtune.errors import counted
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.run.flag_search import Candidate, FlagSearch


class MemoryPlan:
    def __init__(self, options: RecipeOptions, sharding: Sharding) -> None:
        self._options, self._sharding, self._room = options, sharding, options.gpu_memory * GIB

    def _fits(self, work: Workload, tokens: int | None = None) -> list[Fit]:
        tokens = tokens or (None if self._options.gpus_per_node else work.tokens_on_a_cpu)
        return [fit(work, stage, self._sharding.ranks, self._room, tokens) for stage in range(4)]

    def estimates(self, work: Workload, is_rough: bool) -> Iterator[Any]:
        options, own = self._options, self._sharding.stage
        origin = "given" if self._sharding.is_stage_given else "default"
        nodes, gpus = options.nodes, options.gpus_per_node or 0
        devices = f"{counted(nodes, 'node')} with {counted(gpus, 'GPU')}"
        devices = devices if gpus else f"{counted(nodes, 'CPU rank')}"
        yield f"GiB on each device, for {devices} of {options.gpu_memory:g} GiB, in {options.dtype}:"
        shown = self._fits(work, options.micro_batch_tokens)
        table = number_table(
            "zero_stage", *(f"{found.stage}{f' ({origin})' * (found.stage == own)}" for found in shown)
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

    def host(self, work: Workload, loading: Loading, rows: int) -> HostMemory:
        """In the run's own stage."""
        options, sharding = self._options, self._sharding
        tokens = self._fits(work, options.micro_batch_tokens)[sharding.stage].micro_batch_tokens
        return host_memory(work, loading, sharding.stage, sharding.ranks, options.gpus_per_node or 0, tokens, rows)

    def describe_host(self, host: HostMemory) -> str:
        parts = ", ".join(f"{name} {_gib(size)}" for name, size in asdict(host).items())
        return (
            f"Host memory of a node in stage {self._sharding.stage}: {host.gib_to_ask:,} GiB with a margin ({parts}). "
            "`shardtune submit` asks SLURM for that."
        )

    def advice(self, search: FlagSearch) -> Iterator[str]:
        if best := search.as_given():
            yield from self._recommended("Recommended", best, search)
            return
        yield f"No stage fits in {ADVISED:.0%} of a device as the options stand."
        candidates = search.candidates()
        fitting = (one for one in candidates if search.fit(one).fits)
        if not (best := next(fitting, None)):
            yield from self._nearest_miss(min(candidates, key=lambda one: search.fit(one).memory.total), search)
            return
        yield from self._recommended("Recommended", best, search)
        if not best.keeps_the_result and (exact := next((one for one in fitting if one.keeps_the_result), None)):
            yield from self._recommended("Slower, but unquantised", exact, search)

    def _recommended(self, title: str, candidate: Candidate, search: FlagSearch) -> Iterator[str]:
        """A DeepSpeed file's stage cannot be overridden."""
        how, file, sharding, found = "", self._options.deepspeed, self._sharding, search.fit(candidate)
        if file and found.stage != sharding.stage and not candidate.offload_file:
            is_needed = sharding.offloads("optimizer") or (found.stage == 3 and sharding.node_size > 1)
            how = f", with a copy of {file} that names this stage" if is_needed else ", without --deepspeed"
        flags = f"--zero_stage {found.stage} --micro_batch_tokens {found.micro_batch_tokens}{candidate.flags()}"
        if file and not (how or candidate.offload_file):  # zero_stage alone would replace a YAML file's
            flags += f" --deepspeed {shlex.quote(file)}"
        yield f"{title}{how}: {flags}"
        hosted = on_the_host(search.workload(candidate), found.stage, sharding.ranks, found.micro_batch_tokens)
        more = f", and {_gib(hosted)} GiB on the host for each rank" * bool(hosted)
        yield f"That takes {_gib(found.memory.total)} of {self._options.gpu_memory:g} GiB{more}."
        if not candidate.keeps_the_result:
            yield "Quantising the base changes the result a little."
        if sharding.batch_per_rank and "sequence_parallel_size" in flags:
            yield f"Replace the per-device batch sizes with --global_batch_size {self._options.global_batch_size}."

    def _nearest_miss(self, nearest: Candidate, search: FlagSearch) -> Iterator[str]:
        yield from self._recommended("Nor do any flags. The nearest miss", nearest, search)
        if tokens := search.longest_row(nearest):
            yield f"With those flags, rows of up to {tokens:,} tokens fit: --cutoff_len {tokens}"
        else:
            lora = " Try finetuning_type lora." * (self._options.finetuning_type == "full")
            yield f"Shorter rows would not fit either.{lora}"
        more = (count * self._sharding.ranks for count in (2, 4, 8, 16, 32, 64))
        if enough := next((count for count in more if search.fit(nearest, count).fits), None):
            yield f"With {enough:,} devices, those flags fit."


def _gib(size: float) -> str:
    if size >= GIB / 10 or not size:
        return f"{size / GIB:,.2f}"
    return f"{size / GIB:.3f}" if size >= GIB / 1000 else "<0.001"
