"""The dry run's search for the fastest flags with which a job fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from shardtune.distributed.memory import ADVISED, GIB, Fit, Workload, fit
from shardtune.errors import UserError
from shardtune.model.stored_quantisation import foreign_bits, held_bits
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.output.checkpoint_directory import CheckpointDirectory

# What each adds to a step's time. These are rules of thumb, which only put the candidates in order.
_SLOWER = {"gradient_checkpointing": 0.4, "activation_offload": 0.25, "quantization_bit": 0.25}
_STAGE_3, _EACH_DOUBLED_SPLIT, _BETWEEN_MACHINES = 0.15, 0.06, 3
_OFFLOAD_FILES = {"zero2_offload": (2, 1.0), "zero3_offload": (3, 2.0)}  # with the stage, and what they add
Changes = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Candidate:
    stage: int
    changes: Changes = ()  # to the options
    offload_file: str | None = None

    def flags(self) -> str:
        named = [*self.changes, *[("deepspeed", self.offload_file)] * bool(self.offload_file)]
        return "".join(f" --{name} {str(value).lower()}" for name, value in named)

    @property
    def keeps_the_result(self) -> bool:
        return "quantization_bit" not in dict(self.changes)


def _has_a_checkpoint(options: RecipeOptions) -> bool:
    if options.resume_from_checkpoint == "auto":
        return bool(CheckpointDirectory(Path(options.output_dir).expanduser()).steps())
    return bool(options.resume_from_checkpoint)


class FlagSearch:
    """It only adds to the options that were given. `workload_of` is slow, so candidates are tried from the fastest."""

    def __init__(
        self,
        options: RecipeOptions,
        sharding: Sharding,
        workload_of: Callable[[RecipeOptions], Workload],
        can_split: Callable[[], bool],
        can_quantise: bool,
    ) -> None:
        self._options, self._sharding, self._can_split = options, sharding, can_split
        self._workload = cache(lambda changes: workload_of(options.replace(**dict(changes))))
        lowest = 3 if sharding.offloads("param") else int(sharding.offloads("optimizer"))
        self._stages = range(lowest, 3 if foreign_bits(options) else 4)
        resumes = _has_a_checkpoint(options)
        self._can_quantise = can_quantise and not resumes
        if resumes and options.has_8bit_state:  # whose state fits only its own shards
            self._stages = range(sharding.stage, sharding.stage + 1)

    def workload(self, candidate: Candidate) -> Workload:
        work = self._workload(candidate.changes)
        if candidate.offload_file:
            return replace(work, offloads_optimizer=True, offloads_weights=candidate.stage == 3, node_size=1)
        return work

    def fit(self, candidate: Candidate, ranks: int | None = None) -> Fit:
        work, options = self.workload(candidate), self._options
        tokens = None if options.gpus_per_node else work.tokens_on_a_cpu
        return fit(work, candidate.stage, ranks or self._sharding.ranks, options.gpu_memory * GIB, tokens, ADVISED)

    def as_given(self) -> Candidate | None:
        """The lowest stage that fits with no other change."""
        return next((one for one in map(Candidate, self._stages) if self.fit(one).fits), None)

    def candidates(self) -> list[Candidate]:
        """From the fastest."""
        options, on_gpus = self._options, bool(self._options.gpus_per_node)
        checkpoints = [{}, {"gradient_checkpointing": True}]
        checkpoints += [{"gradient_checkpointing": True, "activation_offload": True}] * on_gpus
        least, ranks = options.sequence_parallel_size, self._sharding.ranks
        sizes = [size for size in range(least + 1, ranks + 1) if ranks % size == 0]
        splits = [{"sequence_parallel_size": size} for size in (sizes if sizes and self._can_split() else ())]
        places: list[tuple[int, str | None]] = [(stage, None) for stage in self._stages]
        places += [(stage, name) for name, (stage, _) in _OFFLOAD_FILES.items() if on_gpus and stage in self._stages]
        found = []
        for kept, split, bits, (stage, file) in product(checkpoints, [{}, *splits], [{}, *self._bits()], places):
            changes = (item for item in (kept | split | bits).items() if item[1] != getattr(options, item[0]))
            found.append(Candidate(stage, (*changes,), file))
        return sorted(dict.fromkeys(found), key=self._time)

    def _bits(self) -> Iterator[dict[str, Any]]:
        """Fewer than now, where the run could be given them."""
        for bits in (8, 4) * self._can_quantise:
            with suppress(UserError):
                if held_bits(self._options.replace(quantization_bit=bits)) and bits < (
                    self._options.quantization_bit or 16
                ):
                    yield {"quantization_bit": bits}

    def _time(self, candidate: Candidate) -> float:
        options, changes = self._options, dict(candidate.changes)
        split, local = changes.get("sequence_parallel_size", options.sequence_parallel_size), options.gpus_per_node or 1
        added = sum(_SLOWER.get(name, 0) for name in changes)
        added += _STAGE_3 * (candidate.stage == 3) * (_BETWEEN_MACHINES if options.nodes > 1 else 1)
        added += _EACH_DOUBLED_SPLIT * math.log2(split) * (_BETWEEN_MACHINES if local % split else 1)
        added += _OFFLOAD_FILES[candidate.offload_file][1] if candidate.offload_file else 0
        groups, rows = self._sharding.ranks // split, options.global_batch_size or 1
        return (1 + added) * max(1, groups / rows)  # with fewer rows than groups, some idle

    def longest_row(self, candidate: Candidate) -> int:
        """The highest `cutoff_len` that fits, in steps of 128 tokens. 0 if none does."""

        def is_too_long(tokens: int) -> bool:
            return not self.fit(replace(candidate, changes=(*candidate.changes, ("cutoff_len", tokens)))).fits

        return 128 * bisect_left(range(128, self._options.cutoff_len, 128), True, key=is_too_long)
