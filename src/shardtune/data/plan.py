"""Which rows make each step, and how a step is dealt to ranks and packed into micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from shardtune.data.prefixes import Prefix

# How many tokens' worth of memory rows of these lengths take in one forward pass.
Footprint = Callable[[Sequence[int]], float]
# How long a row takes, in any unit, when so many of its first tokens have been computed already.
Work = Callable[[int, int], float]
Batches = list[list[int]]


@dataclass(frozen=True)
class StepOrder:
    """The rows of every step. They depend on these values alone, and never on the cluster."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    first_epoch: NDArray[np.int64] | None = None  # of a resumed run whose data has gained or lost rows

    def numbers(self, epoch: int) -> NDArray[np.int64]:
        """The rows in this epoch, which counts from 0."""
        if not epoch and self.first_epoch is not None:
            return self.first_epoch
        # RandomState, because NumPy keeps its stream the same in every version.
        return (
            np.random.RandomState([self.seed, epoch]).permutation(self.rows) if self.shuffle else np.arange(self.rows)
        )

    def epoch(self, number: int) -> list[list[int]]:
        """Each step's row numbers. The last step may be short."""
        order = self.numbers(number)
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
        for row in sorted(rows, key=lambda row: -self._own[row]):
            groups.setdefault(self._prefix_of.get(row, -1 - row), []).append(row)
        return [row for group in sorted(groups.values(), key=lambda group: -self.work(group)) for row in group]

    def deal(self, rows: Sequence[int], parts: int) -> Batches:
        """Into parts of about equal work."""
        shares: Batches = [[] for _ in range(parts)]
        loads, fair = np.zeros(parts), self.work(rows) / parts
        for prefix, group in groupby(self.in_order(rows), self._prefix_of.get):
            extra, holds = 0.0 if prefix is None else self._prefix_work[prefix], np.zeros(parts, bool)
            for row in group:
                after = loads + self._own[row] + extra * ~holds
                # A row stays with a prefix that costs more than it does, up to the load that each part would have if
                # all computed that prefix.
                stays = holds & (after <= fair + extra * (1 - 1 / parts)) & (extra > self._own[row])
                part = int(np.where(stays, after, np.inf).argmin() if stays.any() else after.argmin())
                shares[part].append(row)
                loads[part], holds[part] = after[part], True
        return shares

    def pack(self, rows: Sequence[int], size: Callable[[Sequence[int]], float], budget: int) -> Batches:
        """Into few micro-batches. A row tries the emptiest that has its prefix, then the emptiest, then a new one."""
        batches: Batches = []
        sizes = np.full(len(rows) + 1, np.inf)
        for prefix, group in groupby(self.in_order(rows), self._prefix_of.get):
            holders: set[int] = set()
            for row in group:
                tried = [min(holders, key=sizes.__getitem__)] if holders and prefix is not None else []
                for number in (*tried, int(sizes.argmin()), len(batches)):
                    if number == len(batches):
                        batches.append([])
                    if (grown := size([*batches[number], row])) <= budget or not batches[number]:
                        break
                batches[number].append(row)
                sizes[number] = grown
                holders.add(number)
        return batches


def plan_step(
    lengths: Sequence[int],
    ranks: int,
    budget: int,
    footprint: Footprint = sum,
    prefixes: Sequence[Prefix] = (),
    work: Work | None = None,
) -> list[Batches]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch stays within `budget` unless it is a single row, and a prefix counts once in it. ZeRO keeps the ranks
    in lockstep, so all get the same number. If there are too few rows for that, some are empty.
    """
    rows, every = _Rows(lengths, prefixes, work or (lambda row, start: lengths[row] - start)), range(len(lengths))

    def size(batch: Sequence[int]) -> float:
        return footprint(rows.pieces(batch))

    def time(batch: Sequence[int]) -> float:
        tokens = sum(rows.pieces(batch))
        return rows.work(batch) * (size(batch) / tokens if batch[1:] and tokens else 1)  # with its padding

    def duration(plan: list[Batches]) -> float:
        """That of ranks which meet in every round, plus that of ranks which meet only at the end."""
        times = np.array([[time(batch) for batch in own] for own in plan])
        return float(times.max(0).sum() + times.sum(1).max())

    packed = rows.pack(every, size, budget)
    if ranks == 1:
        return [packed]
    # Three ways, of which each is best for some steps: full micro-batches, equal ones, and equal ranks.
    rounds = math.ceil(len(packed) / ranks)
    plans = [_in_rounds(_split(packed, rounds * ranks, time), ranks, time)]
    equal = rows.deal(every, rounds * ranks)
    if all(len(batch) < 2 or size(batch) <= budget for batch in equal):
        plans.append(_in_rounds(_split(equal, len(equal), time), ranks, time))
    if rounds > 1:
        by_rank = [rows.pack(share, size, budget) for share in rows.deal(every, ranks)]
        plans.append([_split(own, max(map(len, by_rank)), time) for own in by_rank])
    return min(plans, key=lambda plan: (len(plan[0]), duration(plan)))


def _split(batches: Batches, count: int, time: Callable[[Sequence[int]], float]) -> Batches:
    """So many, by halving the slowest. They are sorted by time, so that the large ones meet in a round."""
    timed = [(time(batch), batch) for batch in batches] or [(0.0, [])]
    while len(timed) < count:
        slowest = max(range(len(timed)), key=lambda number: timed[number][0] * (len(timed[number][1]) > 1))
        whole = timed.pop(slowest)[1]
        timed += [(time(half), half) for half in (whole[::2], whole[1::2])]
    return [batch for _, batch in sorted(timed, key=lambda entry: (-entry[0], entry[1]))]


def _in_rounds(batches: Batches, ranks: int, time: Callable[[Sequence[int]], float]) -> list[Batches]:
    """In each round, the rank that has had least to do takes the first."""
    plan: list[Batches] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(batches), ranks):
        for rank, batch in zip(sorted(range(ranks), key=loads.__getitem__), batches[start:], strict=False):
            plan[rank].append(batch)
            loads[rank] += time(batch)
    return plan
