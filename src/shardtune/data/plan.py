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

    def in_order(self) -> list[int]:
        """The largest first, and those with a prefix in common together."""
        groups: dict[int, list[int]] = {}
        for row in sorted(range(len(self._own)), key=lambda row: -self._own[row]):
            groups.setdefault(self._prefix_of.get(row, -1 - row), []).append(row)
        return [row for group in sorted(groups.values(), key=lambda group: -self.work(group)) for row in group]

    def deal(self, parts: int) -> list[list[int]]:
        """Into parts of about equal work."""
        shares: list[list[int]] = [[] for _ in range(parts)]
        loads, held_by = [0.0] * parts, [set[int | None]() for _ in range(parts)]
        fair = self.work(range(len(self._own))) / parts
        for row in self.in_order():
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

    A micro-batch stays within `budget` unless it is a single row, and a prefix counts once in it. ZeRO keeps the ranks
    in lockstep, so all get the same number, which is as small as first fit allows. If there are too few rows for that,
    some are empty.
    """
    rows = _Rows(lengths, prefixes, work or (lambda row, start: lengths[row] - start))

    def fits(batch: Sequence[int]) -> bool:
        return len(batch) < 2 or footprint(rows.pieces(batch)) <= budget

    def time(batch: Sequence[int]) -> float:
        pieces = rows.pieces(batch)
        return rows.work(batch) * (footprint(pieces) / sum(pieces) if batch[1:] and sum(pieces) else 1)  # with padding

    filled = _pack(rows.in_order(), fits)
    if ranks == 1:
        return [filled]
    count = math.ceil(len(filled) / ranks) * ranks
    while len(filled) < count:
        fullest = max(filled, key=lambda batch: time(batch) * (len(batch) > 1))
        filled.append(fullest[1::2])
        del fullest[1::2]
    # A round lasts as long as its slowest micro-batch, so the large ones should meet.
    choices = [sorted(choice, key=lambda batch: -time(batch)) for choice in (rows.deal(count), filled)]
    batches = min((c for c in choices if all(map(fits, c))), key=lambda choice: sum(map(time, choice[::ranks])))
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    for start in range(0, count, ranks):
        least_busy = sorted(plan, key=lambda own: sum(map(time, own)))
        for own, batch in zip(least_busy, batches[start : start + ranks], strict=True):
            own.append(batch)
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
