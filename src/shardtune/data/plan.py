"""Which rows make each step, and how a step is dealt to ranks and packed into micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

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


def plan_step(lengths: Sequence[int], ranks: int, budget: int, footprint: Footprint = sum) -> list[list[list[int]]]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch stays within `budget` unless it is a single row. All ranks get the same number of micro-batches,
    since ZeRO needs them in lockstep; a rank with too few rows for that gets empty ones.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        lightest = loads.index(min(loads))
        shares[lightest].append(row)
        loads[lightest] += lengths[row]

    plan = [_pack(share, lengths, budget, footprint) for share in shares]
    count = max(len(batches) for batches in plan)
    for batches in plan:
        while len(batches) < count:
            fullest = max(batches, key=len, default=[])
            batches.append(fullest[1::2])
            del fullest[1::2]
        # Ranks wait for each other in every round, so their large micro-batches should meet.
        batches.sort(key=lambda batch: -sum(lengths[row] for row in batch))
    return plan


def _pack(rows: list[int], lengths: Sequence[int], budget: int, footprint: Footprint) -> list[list[int]]:
    """First fit, for rows that come longest first."""
    batches: list[list[int]] = []
    for row in rows:
        for batch in batches:
            if footprint([lengths[member] for member in (*batch, row)]) <= budget:
                batch.append(row)
                break
        else:
            batches.append([row])
    return batches
