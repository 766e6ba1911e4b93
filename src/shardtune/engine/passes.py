"""Running a step's rows through the model: dealt to the ranks, in micro-batches. Every rank must make each call."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from operator import add
from typing import Any, Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardtune.averaging.batch_norm import BatchNorms
from shardtune.distributed.backend import Backend, Pass
from shardtune.distributed.cluster import Cluster
from shardtune.distributed.out_of_memory import PassTooLarge, is_out_of_memory
from shardtune.engine.batch_loader import Step
from shardtune.engine.budget import Budget
from shardtune.errors import StepFailed, some_of
from shardtune.job import watch
from shardtune.model.lora.dropout import KeyedDropout
from shardtune.model.lora.layers import DoraNorms
from shardtune.model.transfers import to_device
from shardtune.objectives.interface import Objective, Row
from shardtune.packing.plan import plan_step

_MOST_NAMED = 32
_SAME_LOSS = 1e-6  # relative
StatisticsTable = NDArray[np.float64]  # [rows, the objective's row_statistics]
Plan = list[list[list[int]]]  # for each rank its micro-batches
RunPass = Callable[[list[Row], bool, bool], Pass]  # a micro-batch, whether it counts, and whether it is the last


class NotFinite(StepFailed):
    """The loss is not, and the backend still holds its gradient."""


def _tokens_of(step: Step[Any]) -> list[int]:
    """Which arrays its examples hold."""
    return [id(row.ids) for row in step.rows]


class Passes(Generic[Row]):
    def __init__(
        self, model: nn.Module, objective: Objective[Row], backend: Backend, budget: Budget, cluster: Cluster
    ) -> None:
        self._model, self.objective, self._backend = model, objective, backend
        self.budget, self._cluster = budget, cluster
        self.had_a_graph = False  # whether a loss of this rank's in the last step depended on a trained weight
        self.spared_tokens = 0  # of the last step's tokens, those that shared prefixes kept out of the model
        self.batch_norms, self._dora_norms = BatchNorms(model, cluster), DoraNorms(model, cluster.sharding.stage == 3)
        self._dropout = KeyedDropout(model)
        self._ahead: Future[tuple[Step[Row], Plan]] | None = None

    def accumulate(
        self, step: Step[Row], count: float, scale: float, seed: int, when: str
    ) -> tuple[float, StatisticsTable]:
        """Leave the gradient of scale x the summed loss / count in the backend. Returns the sum and statistics.

        `seed` is that of the adapters' dropout, and the same on every rank.
        """
        self.batch_norms.train()
        weight = self._cluster.data_ranks / count  # the backends average over ranks, where a sum is wanted
        with self._dora_norms.held(), self._dropout.in_step(seed) as begin_micro_batch:

            def run(rows: list[Row], counts: bool, is_last: bool) -> Pass:
                begin_micro_batch()
                return self._backend.accumulate(rows, weight * counts, scale, is_last)

            return self._summed_loss(step, self._plan_looking_ahead(step), run, when)

    def measure(self, steps: Iterable[Step[Row]], when: str) -> Iterator[tuple[Step[Row], float, StatisticsTable]]:
        """Each step with its summed loss and its rows' statistics, without a gradient."""
        self._model.eval()
        self.batch_norms.pool()
        with self._dora_norms.held():
            for step in steps:
                plan = self._plan(step, self._cluster.data_ranks)
                yield step, *self._summed_loss(step, plan, lambda rows, *_: self._backend.loss(rows), when)

    def statistics_of(self, step: Step[Row], when: str, tolerates: bool) -> StatisticsTable:
        """If it `tolerates` a loss that is not finite, the rows that have one on their own get NaN."""
        try:
            ((*_, statistics),) = self.measure([step], when)
        except NotFinite:
            if not tolerates:
                raise
            if len(step.rows) == 1:
                return np.full((1, len(self.objective.row_statistics)), np.nan)
            each = (replace(step, rows=[row], numbers=[n]) for row, n in zip(step.rows, step.numbers, strict=True))
            return np.concatenate([self.statistics_of(one, when, True) for one in each])
        return statistics

    def recompute_statistics(self, steps: Iterable[Step[Row]]) -> None:
        """BatchNorm's statistics. The micro-batches are those of a single rank, so any number of ranks agrees."""
        rank, ranks = self._cluster.data_rank, self._cluster.data_ranks
        with self.batch_norms.recomputing():
            for step in steps:
                (batches,) = self._plan(step, 1)
                for start in range(0, len(batches), ranks):
                    idle = start + rank >= len(batches)
                    with self.batch_norms.unchanged() if idle else nullcontext():
                        self._backend.loss([step.rows[index] for index in batches[start if idle else start + rank]])

    def _plan(self, step: Step[Row], ranks: int) -> Plan:
        rows, cost = step.rows, self.objective.row_cost
        lengths = [*map(self.objective.computed_tokens, rows)]
        footprint = self.objective.footprint if self.budget.tokens else lambda _: 1
        prefixes = self.objective.shared_prefixes(rows)
        shared_of = {}  # where a prefix takes more room than its tokens: by that room, how many it has
        if any(extra := [*map(self.objective.extra_tokens, rows)]):
            rooms = [one.length + self.objective.extra_tokens(rows[one.rows[0]], one.length) for one in prefixes]
            shared_of = {(one.rows[0], room): one.length for one, room in zip(prefixes, rooms, strict=True)}
            prefixes = [replace(one, length=room) for one, room in zip(prefixes, rooms, strict=True)]
        budget = self.budget.beside(prefixes, self._cluster.sharding.sequence_size)

        def work(number: int, shared: int) -> float:
            return cost(rows[number], lengths[number], shared_of.get((number, shared), shared))

        return plan_step([*map(add, lengths, extra)], ranks, budget, footprint, prefixes, work)

    def _plan_looking_ahead(self, step: Step[Row]) -> Plan:
        """Meanwhile, a thread reads and plans the next step. A user's `prepare_row` might change its plan."""
        ranks, ahead, self._ahead = self._cluster.data_ranks, self._ahead, None
        planned, plan = ahead.result() if ahead else (None, [])
        if planned is None or _tokens_of(planned) != _tokens_of(step):
            plan = self._plan(step, ranks)
        if (read := step.following) and type(self.objective).prepare_row.__module__.startswith("shardtune."):
            pool = ThreadPoolExecutor(1)
            self._ahead = pool.submit(lambda: (following := read(), self._plan(following, ranks)))
            pool.shutdown(wait=False)
        return plan

    def _summed_loss(self, step: Step[Row], plan: Plan, run: RunPass[Row], when: str) -> tuple[float, StatisticsTable]:
        """Call `run` on this rank's share, and sum."""
        batches = plan[self._cluster.data_rank]
        reports = self._cluster.rank % self._cluster.sharding.sequence_size == 0  # neighbours have the same results
        self.had_a_graph = False
        with self._cluster.ledger.guarded():
            losses = torch.zeros(len(batches), dtype=torch.float64, device=self._cluster.device)
            statistics = losses.new_zeros(len(step.rows), len(self.objective.row_statistics))
            for number, batch in enumerate(batches):
                if self.objective.prefetches:
                    self._prefetch(step, batches[number:])
                loss, own = self._pass(step, batch, run, number == len(batches) - 1, when)
                if batch:
                    losses[number], self.had_a_graph = loss.detach(), self.had_a_graph or loss.requires_grad
                    if statistics.numel() and reports:
                        statistics[to_device(np.array(batch), self._cluster.device)] = own
            spared = sum(self._spared([step.rows[index] for index in batch]) for batch in batches)
            sums = torch.stack([losses.sum(), losses.new_tensor(spared), *self._disagreement(losses)])
            total, spared, *disagree = self._cluster.sum(sums if reports else sums.zero_()).tolist()
        if any(disagree):
            raise StepFailed(
                f"The ranks that split a row have different losses {when}. A term that reads a layer's activations "
                "sees only one rank's tokens, so it needs sequence_parallel_size 1."
            )
        self.spared_tokens = round(spared)
        if not math.isfinite(total):
            mine = [
                index for batch, loss in zip(batches, losses, strict=True) if not loss.isfinite() for index in batch
            ]
            suspects = sorted({index for found in self._cluster.gather(mine) for index in found})
            raise NotFinite(
                f"The loss is {total} {when}, from these rows:\n  {self.places(step, self._culprits(step, suspects))}"
            )
        return total, (self._cluster.sum(statistics) if statistics.numel() else statistics).cpu().numpy()

    def _prefetch(self, step: Step[Row], batches: list[list[int]]) -> None:
        """Up to the first micro-batch of the next step."""
        upcoming = [(step, batch) for batch in batches]
        is_due = len(batches) == 1  # until the last pass, the next step is not waited for
        if self._ahead and self._model.training and (is_due or self._ahead.done()) and not self._ahead.exception():
            following, plan = self._ahead.result()
            upcoming.append((following, plan[self._cluster.data_rank][0]))
        self.objective.prefetch([[own.rows[n] for n in batch or self._filler(own)] for own, batch in upcoming])

    def _filler(self, step: Step[Row]) -> list[int]:
        """A rank with an empty micro-batch must still take part in every collective, so it runs the shortest row."""
        return [min(range(len(step.rows)), key=lambda index: self.objective.length(step.rows[index]))]

    def _disagreement(self, losses: Tensor) -> list[Tensor]:
        """Under sequence parallelism: how many of these losses are not the same on the neighbours."""
        if not (group := self._cluster.neighbours):
            return []
        mean = group.sum(losses.clone()) / group.size
        return [((losses - mean).abs() > _SAME_LOSS * mean.abs()).sum(dtype=losses.dtype)]

    def _spared(self, rows: list[Row]) -> int:
        return max(0, sum(map(self.objective.length, rows)) - self.objective.computed_together(rows))

    def _pass(self, step: Step[Row], batch: list[int], run: RunPass[Row], is_last: bool, when: str) -> Pass:
        ledger, started = self._cluster.ledger, time.perf_counter()
        ledger.check()
        indices = batch or self._filler(step)
        try:
            with nullcontext() if batch else self.batch_norms.unchanged():
                result = run([step.rows[index] for index in indices], bool(batch), is_last)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            tokens = sum(self.objective.length(step.rows[index]) for index in indices)
            rows = f"{len(batch)} rows of {tokens:,} tokens together" if batch[1:] else f"one row of {tokens:,} tokens"
            advice = f" Lower micro_batch_tokens (now {self.budget.tokens:,})." if batch[1:] else ""
            text = f"The device ran out of memory {when}, on {rows}.{advice}"
            raise PassTooLarge(f"{text} See {self.places(step, indices, 4, '; ')}.", is_idle=not batch) from None
        ledger.longest_pass = max(ledger.longest_pass, time.perf_counter() - started)
        watch.current().passes += 1
        return result

    def _culprits(self, step: Step[Row], suspects: list[int]) -> list[int]:
        """The first that are to blame on their own, or else all. Every rank tries each."""
        self._model.eval()

        def is_to_blame(index: int) -> bool:
            return bool(self._cluster.max(self._backend.loss([step.rows[index]])[0].isfinite().logical_not().int()))

        return [*islice(filter(is_to_blame, suspects), _MOST_NAMED)] or suspects

    def places(self, step: Step[Row], indices: Sequence[int], most: int = _MOST_NAMED, separator: str = "\n  ") -> str:
        ordered = sorted(indices, key=step.numbers.__getitem__)
        places = (self.objective.place(step.rows[index]) or f"rows[{step.numbers[index]}]" for index in ordered)
        return some_of(dict.fromkeys(places), most, separator)
