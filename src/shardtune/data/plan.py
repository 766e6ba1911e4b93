"""Which rows make each step, and how a step is dealt to ranks and packed into micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shardtune.data.prefixes import Prefix

# How many tokens' worth of memory rows of these lengths take in one forward pass.
Footprint = Callable[[Sequence[int]], float]


@dataclass(frozen=True)
class StepOrder:
    """The rows of every step. They depend on these four values alone, and never on the cluster."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool

    def epoch(self, number: int) -> list[list[int]]:
        """Each step's row numbers in this epoch, which counts from 0. The last step may be short."""
        # RandomState, because NumPy keeps its stream the same in every version.
        order = (
            np.random.RandomState([self.seed, number]).permutation(self.rows) if self.shuffle else np.arange(self.rows)
        )
        return [order[start : start + self.batch_size].tolist() for start in range(0, self.rows, self.batch_size)]


def steps_in(epochs: float, steps_per_epoch: int) -> int:
    return max(1, math.ceil(round(epochs * steps_per_epoch, 9)))


def plan_step(
    lengths: Sequence[int], ranks: int, budget: int, footprint: Footprint = sum, prefixes: Sequence[Prefix] = ()
) -> list[list[list[int]]]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch stays within `budget` unless it is a single row, and a prefix counts once in it. All ranks get the
    same number of micro-batches, since ZeRO needs them in lockstep; a rank with too few rows for that gets empty ones.
    """
    prefix_of = {row: number for number, prefix in enumerate(prefixes) for row in prefix.rows}
    shared = [prefixes[prefix_of[row]].length if row in prefix_of else 0 for row in range(len(lengths))]

    def pieces(rows: Sequence[int]) -> list[int]:
        held = {prefix_of[row] for row in rows if row in prefix_of}
        return [*(lengths[row] - shared[row] for row in rows), *(prefixes[number].length for number in held)]

    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads, held_by = [0] * ranks, [set[int | None]() for _ in range(ranks)]
    fair = sum(pieces(range(len(lengths)))) / ranks
    groups = [*(prefix.rows for prefix in prefixes), *((row,) for row in range(len(lengths)) if row not in prefix_of)]
    groups.sort(key=lambda group: -sum(pieces(group)))
    for row in (row for group in groups for row in sorted(group, key=lambda row: -lengths[row])):
        prefix = prefix_of.get(row)
        after = [
            load + lengths[row] - shared[row] * (prefix in held) for load, held in zip(loads, held_by, strict=True)
        ]
        # A row stays with its prefix up to the load that each rank would have if all computed that prefix.
        most = fair + shared[row] * (1 - 1 / ranks)
        holders = [rank for rank in range(ranks) if shared[row] and prefix in held_by[rank] and after[rank] <= most]
        rank = min(holders or range(ranks), key=after.__getitem__)
        shares[rank].append(row)
        held_by[rank].add(prefix)
        loads[rank] = after[rank]

    plan = [_pack(share, lambda rows: footprint(pieces(rows)) <= budget) for share in shares]
    count = max(len(batches) for batches in plan)
    for batches in plan:
        while len(batches) < count:
            fullest = max(batches, key=len, default=[])
            batches.append(fullest[1::2])
            del fullest[1::2]
        # Ranks wait for each other in every round, so their large micro-batches should meet.
        batches.sort(key=lambda batch: -sum(pieces(batch)))
    return plan


def _pack(rows: list[int], fits: Callable[[Sequence[int]], bool]) -> list[list[int]]:
    """First fit."""
    batches: list[list[int]] = []
    for row in rows:
        for batch in batches:
            if fits([*batch, row]):
                batch.append(row)
                break
        else:
            batches.append([row])
    return batches
