"""Which rows make each step, and how a step is dealt to ranks and packed into micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shardtune.data.prefixes import Prefix

# How many tokens' worth of memory rows of these lengths take in one forward pass.
Footprint = Callable[[Sequence[int]], float]
# How long a row takes, in any unit, when so many of its first tokens have been computed already.
Work = Callable[[int, int], float]
_TOLERATED_GROWTH = 1.02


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


class _Rows:
    """What any set of a step's rows takes together. A prefix counts once."""

    def __init__(self, lengths: Sequence[int], prefixes: Sequence[Prefix], work: Work) -> None:
        self._lengths, self._prefixes = lengths, prefixes
        self._prefix_of = {row: number for number, prefix in enumerate(prefixes) for row in prefix.rows}
        self._shared = [0] * len(lengths)
        for row, number in self._prefix_of.items():
            self._shared[row] = prefixes[number].length
        self._own = [work(row, shared) for row, shared in enumerate(self._shared)]
        self._prefix_work = [work(prefix.rows[0], 0) - self._own[prefix.rows[0]] for prefix in prefixes]

    def _held(self, rows: Sequence[int]) -> set[int]:
        return {self._prefix_of[row] for row in rows if row in self._prefix_of}

    def pieces(self, rows: Sequence[int]) -> list[int]:
        own = (self._lengths[row] - self._shared[row] for row in rows)
        return [*own, *(self._prefixes[number].length for number in self._held(rows))]

    def work(self, rows: Sequence[int]) -> float:
        return sum(self._own[row] for row in rows) + sum(self._prefix_work[number] for number in self._held(rows))

    def in_order(self, rows: Sequence[int]) -> list[int]:
        """The largest first, and those with a prefix in common together."""
        groups: dict[int, list[int]] = {}
        for row in sorted(rows, key=lambda row: (-self._own[row], row)):
            groups.setdefault(self._prefix_of.get(row, -1 - row), []).append(row)
        return [row for group in sorted(groups.values(), key=lambda group: -self.work(group)) for row in group]

    def deal(self, rows: Sequence[int], parts: int) -> list[list[int]]:
        """Into parts of about equal work."""
        shares: list[list[int]] = [[] for _ in range(parts)]
        loads, held_by = [0.0] * parts, [set[int | None]() for _ in range(parts)]
        fair = self.work(rows) / parts
        for row in self.in_order(rows):
            prefix = self._prefix_of.get(row)
            extra = 0.0 if prefix is None else self._prefix_work[prefix]
            after = [
                load + self._own[row] + extra * (prefix not in held) for load, held in zip(loads, held_by, strict=True)
            ]
            # A row stays with a prefix that costs more than it does, up to the load that each part would have if all
            # computed that prefix.
            most = fair + extra * (1 - 1 / parts) if extra > self._own[row] else 0
            holders = [part for part in range(parts) if prefix in held_by[part] and after[part] <= most]
            part = min(holders or range(parts), key=after.__getitem__)
            shares[part].append(row)
            held_by[part].add(prefix)
            loads[part] = after[part]
        return shares


def plan_step(
    lengths: Sequence[int],
    ranks: int,
    budget: int,
    footprint: Footprint = sum,
    prefixes: Sequence[Prefix] = (),
    work: Work | None = None,
) -> list[list[list[int]]]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch stays within `budget` unless it is a single row, and a prefix counts once in it. All ranks get the
    same number of micro-batches, since ZeRO needs them in lockstep; a rank with too few rows for that gets empty ones.
    """
    rows = _Rows(lengths, prefixes, work or (lambda row, start: lengths[row] - start))

    def size(batch: Sequence[int]) -> float:
        return footprint(rows.pieces(batch)) if batch else 0

    shares = rows.deal(range(len(lengths)), ranks)
    plan = [_pack(rows.in_order(share), lambda batch: size(batch) <= budget) for share in shares]
    count = max(len(batches) for batches in plan)
    for share, batches in zip(shares, plan, strict=True):
        while len(batches) < count:
            fullest = max(batches, key=len, default=[])
            batches.append(fullest[1::2])
            del fullest[1::2]
        # Ranks wait for each other in every round. Equal micro-batches wait least, unless they add padding or prefixes.
        equal = rows.deal(share, count) if ranks > 1 else batches
        fits = all(len(batch) < 2 or size(batch) <= budget for batch in equal)
        if fits and sum(map(size, equal)) <= _TOLERATED_GROWTH * sum(map(size, batches)):
            batches[:] = equal
        batches.sort(key=lambda batch: -rows.work(batch))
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
