"""Which rows make each step, and how a step is dealt to ranks and packed into micro-batches."""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from shardtune.packing.prefixes import Prefix

# How many tokens' worth of memory rows of these lengths take in one forward pass.
Footprint = Callable[[Sequence[int]], float]
# How long a row takes, in any unit, when so many of its first tokens have been computed already.
Work = Callable[[int, int], float]
Batches = list[list[int]]
_Timed = tuple[float, list[int]]  # a micro-batch, after its estimated time

_MANY_ROWS = 32  # in a micro-batch with fewer, measuring it again for every row is cheaper than a search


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

    def __init__(self, lengths: Sequence[int], prefixes: Sequence[Prefix], work: Work, footprint: Footprint) -> None:
        self._footprint = footprint
        self._prefix_of: list[int | None] = [None] * len(lengths)
        shared = [0] * len(lengths)
        for number, prefix in enumerate(prefixes):
            for row in prefix.rows:
                self._prefix_of[row], shared[row] = number, prefix.length
        self._own_length = [length - start for length, start in zip(lengths, shared, strict=True)]
        self._own_work = [work(row, start) for row, start in enumerate(shared)]
        self._prefix_length = [prefix.length for prefix in prefixes]
        self._prefix_work = [work(prefix.rows[0], 0) - self._own_work[prefix.rows[0]] for prefix in prefixes]

    def _pieces(self, rows: Sequence[int], held: int | None = None) -> tuple[list[int], float]:
        """The lengths that rows add to a micro-batch that has the `held` prefix, and their work.

        Like every list of rows here, they must be `in_order`.
        """
        pieces, work = [], 0.0
        for row in rows:
            if (prefix := self._prefix_of[row]) is not None and prefix != held:
                pieces.append(self._prefix_length[prefix])
                work, held = work + self._prefix_work[prefix], prefix
            pieces.append(self._own_length[row])
            work += self._own_work[row]
        return pieces, work

    def fit(self, batch: Sequence[int], budget: int) -> bool:
        return len(batch) < 2 or self._footprint(self._pieces(batch)[0]) <= budget

    def time(self, batch: Sequence[int]) -> float:
        """Of one forward pass, with its padding."""
        pieces, work = self._pieces(batch)
        return work * (self._footprint(pieces) / tokens) if len(batch) > 1 and (tokens := sum(pieces)) else work

    def in_order(self, rows: Sequence[int]) -> list[int]:
        """The largest first, and those with a prefix in common together."""
        ordered = sorted(rows, key=self._own_work.__getitem__, reverse=True)
        if not self._prefix_length:
            return ordered
        groups: dict[int, list[int]] = {}
        works: dict[int, float] = {}
        for row in ordered:
            prefix = self._prefix_of[row]
            if (key := -1 - row if prefix is None else prefix) in groups:
                groups[key].append(row)
                works[key] += self._own_work[row]
            else:
                groups[key], works[key] = [row], self._own_work[row] + (0 if key < 0 else self._prefix_work[key])
        return [row for key in sorted(works, key=works.__getitem__, reverse=True) for row in groups[key]]

    def deal(self, rows: Sequence[int], parts: int) -> Batches:
        """All the step's rows, into parts of about equal work."""
        shares: Batches = [[] for _ in range(parts)]
        fair = (sum(self._own_work) + sum(self._prefix_work)) / parts
        # Heaps of (load, part): the parts that have the current prefix, and the rest.
        holders, others, current = list[tuple[float, int]](), [(0.0, part) for part in range(parts)], None
        for row in rows:
            own, prefix = self._own_work[row], self._prefix_of[row]
            if prefix != current:
                current = prefix
                _move(holders, others)
            if prefix is None:
                load, part = others[0]
                heapreplace(others, (load + own, part))
            else:
                extra = self._prefix_work[prefix]
                staying = (holders[0][0] + own, holders[0][1]) if holders else (math.inf, parts)
                moving = (others[0][0] + own + extra, others[0][1]) if others else (math.inf, parts)
                # A row stays with a prefix that costs more than it does, up to the load that each part would have if
                # all computed that prefix.
                if staying < moving or (extra > own and staying[0] <= fair + extra * (1 - 1 / parts)):
                    part = heapreplace(holders, staying)[1]
                else:
                    part = heappop(others)[1]
                    heappush(holders, moving)
            shares[part].append(row)
        return shares

    def pack(self, rows: Sequence[int], budget: int) -> Batches:
        """Into few micro-batches. A row tries the emptiest that has its prefix, then the emptiest, then a new one."""
        batches: Batches = []
        contents: list[list[int]] = []  # each micro-batch's pieces
        # Heaps of (size, micro-batch): those that have the current prefix, and the rest.
        holders, others, current = list[tuple[float, int]](), list[tuple[float, int]](), None
        footprint, at = self._footprint, 0
        while at < len(rows):
            row, at = rows[at], at + 1
            if (prefix := self._prefix_of[row]) != current:
                current = prefix
                _move(holders, others)
            own = [self._own_length[row]]
            whole = own if prefix is None else [self._prefix_length[prefix], *own]
            if holders and (size := footprint(grown := contents[holders[0][1]] + own)) <= budget:
                number = heappop(holders)[1]
            elif (
                others
                and not (holders and holders[0] < others[0])
                and (size := footprint(grown := contents[others[0][1]] + whole)) <= budget
            ):
                number = heappop(others)[1]
            else:
                number, grown, size = len(batches), whole, footprint(whole)
                batches.append([])
                contents.append([])
            batch, contents[number] = batches[number], grown
            batch.append(row)
            # The next rows all come here for as long as this one is the emptiest. Up to a doubling, they come at once.
            if len(batch) > _MANY_ROWS and size < (rival := min([*holders[:1], *others[:1], (math.inf, 0)])[0]):
                joining = self._joining(rows[at : at + len(batch)], grown, prefix, budget, rival)
                batch += joining
                grown += self._pieces(joining, prefix)[0]
                at, size, current = at + len(joining), footprint(grown), self._prefix_of[batch[-1]]
                if current != prefix:
                    _move(holders, others)
            heappush(others if current is None else holders, (size, number))
        return batches

    def _joining(
        self, rows: Sequence[int], pieces: list[int], held: int | None, budget: int, rival: float
    ) -> Sequence[int]:
        """The first rows that keep a micro-batch within the budget and smaller than its `rival`.

        A footprint reads every piece, so measuring after each row would take the square of their number.
        """

        def is_too_many(number: int) -> bool:
            size = self._footprint(pieces + self._pieces(rows[:number], held)[0])
            return size > budget or size >= rival

        if not is_too_many(len(rows)):
            return rows
        return rows[: bisect_left(range(1, len(rows)), True, key=is_too_many)]


def _move(source: list[tuple[float, int]], heap: list[tuple[float, int]]) -> None:
    while source:
        heappush(heap, source.pop())


@contextmanager
def _without_collections() -> Iterator[None]:
    """A large step's many lists hold no cycle, but would set off a collection of every object in the process."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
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
    rows = _Rows(lengths, prefixes, work or (lambda row, start: lengths[row] - start), footprint)
    ordered = rows.in_order(range(len(lengths)))
    packed = rows.pack(ordered, budget)
    if ranks == 1:
        return [packed]
    # Three ways, of which each is best for some steps: full micro-batches, equal ones, and equal ranks.
    rounds = math.ceil(len(packed) / ranks)
    plans = [_in_rounds(_split(packed, rounds * ranks, rows.time), ranks)]
    equal = rows.deal(ordered, rounds * ranks)
    if all(rows.fit(batch, budget) for batch in equal):
        plans.append(_in_rounds(_split(equal, len(equal), rows.time), ranks))
    if rounds > 1:
        packs = (rows.pack(rows.in_order(share), budget) for share in rows.deal(ordered, ranks))
        # One rank that needs more rounds than the other ways rules this one out.
        if len(by_rank := [*takewhile(lambda own: len(own) <= rounds, packs)]) == ranks:
            most = max(map(len, by_rank))
            plans.append([_split(own, most, rows.time) for own in by_rank])
    best = min(plans, key=lambda plan: (len(plan[0]), _duration(plan)))
    return [[batch for _, batch in own] for own in best]


def _duration(plan: list[list[_Timed]]) -> float:
    """That of ranks which meet in every round, plus that of ranks which meet only at the end."""
    times = np.array([[time for time, _ in own] for own in plan])
    return float(times.max(0).sum() + times.sum(1).max())


def _split(batches: Batches, wanted: int, time: Callable[[Sequence[int]], float]) -> list[_Timed]:
    """So many, by halving the slowest. They are sorted by time, so that the large ones meet in a round."""
    timed = [(time(batch), batch) for batch in batches or [[]]]
    if len(timed) < wanted:
        ages = count()  # of equally slow ones the oldest is halved, and a single row only when nothing else is left
        heap = [(-taken * (len(batch) > 1), next(ages), taken, batch) for taken, batch in timed]
        heapify(heap)
        while len(heap) < wanted:
            whole = heappop(heap)[3]
            for half in (whole[::2], whole[1::2]):
                taken = time(half)
                heappush(heap, (-taken * (len(half) > 1), next(ages), taken, half))
        timed = [entry[2:] for entry in heap]
    return sorted(timed, key=lambda entry: (-entry[0], entry[1]))


def _in_rounds(batches: list[_Timed], ranks: int) -> list[list[_Timed]]:
    """In each round, the rank that has had least to do takes the first."""
    plan: list[list[_Timed]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(batches), ranks):
        for rank, batch in zip(
            sorted(range(ranks), key=loads.__getitem__), batches[start : start + ranks], strict=True
        ):
            plan[rank].append(batch)
            loads[rank] += batch[0]
    return plan
