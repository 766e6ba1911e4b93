"""Getting all ranks out of a step that one of them cannot finish, with their process groups still fit for a save.

The others are by then waiting for that rank in a collective, which neither Gloo nor NCCL can take back. So each rank
lists the collectives that it starts. After a failure all stop starting any, and those whose list is shorter make the
missing calls on scratch tensors. That spoils the step's activations and gradients, and never a master weight.
"""

import gc
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtune.distributed.out_of_memory import PassTooLarge
from shardtune.errors import RankFault, StepFailed, TrainingError
from shardtune.job import watch

_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")  # Gloo's words, NCCL's
_APART = "The ranks could not meet again to save the run."
_PATIENCE = 40  # seconds, for the other ranks' answers


def has_lost_a_rank(error: BaseException) -> bool:
    """Whether this is what a collective raises when another rank has died."""
    is_of_a_library = isinstance(error, RuntimeError) and not isinstance(error, TrainingError)
    return is_of_a_library and _LOST.search(str(error)) is not None


class _Abandoned(Exception):
    """Another rank has failed."""


class _Scratch(NamedTuple):
    size: int
    dtype: torch.dtype


Call = tuple[str, Sequence[Any], dict[str, Any]]


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Scratch(value.numel(), value.dtype)
    return [*map(_outline, value)] if isinstance(value, list | tuple) else value


class Ledger:
    """`operations` and `constants` (process groups, reductions) must be registered in the same order on all ranks."""

    def __init__(self, device: torch.device, is_shared: bool) -> None:
        self.operations: dict[str, Callable[..., Any]] = {}
        self.constants: list[Any] = []
        self.has_recovered = False  # all ranks have left a failed step, and can make collective calls again
        self.longest_pass = 0.0  # in seconds: so long may a rank need to reach its next collective
        self._device, self._is_shared, self._lock = device, is_shared, threading.Lock()
        self._round, self._is_open, self._is_halted, self._is_broken = -1, False, False, False
        self._calls: list[Call] = []
        self._missing: Future[list[Any]] = Future()
        self._peers, self._of_the_group = range(0), set[str]()

    def add_group(self, peers: range, operations: Mapping[str, Callable[..., Any]]) -> None:
        """Collectives among this rank's peers alone. Other groups make them with other sizes, or not as often."""
        self._peers, self._of_the_group = peers, {*operations}
        self.operations |= operations

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Make a collective call."""
        with self._lock:
            self.check()
            if self._is_open:
                self._calls.append((name, _outline(arguments), {key: _outline(v) for key, v in keywords.items()}))
        watch.current().collectives += 1
        try:
            return self.operations[name](*arguments, **keywords)
        except Exception:
            self._is_broken = True  # whether the others have seen this call is not known
            raise

    def check(self) -> None:
        """Leave the step if another rank has failed. What a collective gave counts only once this has passed."""
        if self._is_open and self._is_halted:
            raise _Abandoned

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error on one rank is raised on all. Every rank must enter, and end on a collective that it waits for."""
        watcher = watch.current()
        with self._lock:
            self._calls, self._missing, self.has_recovered = [], Future(), False
            self._is_open, self._is_halted, self._is_broken = self._is_shared and watcher.is_started, False, False
            if self._is_open:
                self._round = watcher.next_round(self._on_halt)
        try:
            yield
            self.check()
        except Exception as error:
            if isinstance(error, PassTooLarge | _Abandoned):
                _release(error)
            if not self._is_open or self._is_broken or watcher.fault or has_lost_a_rank(error):
                if self._is_shared and isinstance(error, StepFailed | _Abandoned):  # the others know nothing of it
                    raise RankFault(watcher.fault.text if watcher.fault else f"{error} {_APART}".strip()) from None
                raise
            if common := self._recover(watcher, error):
                raise common from None
            raise
        finally:
            self._is_open = False

    def _on_halt(self, round_: int) -> None:
        """In a thread of its own, since the main one may be waiting for the rank that failed."""
        watcher = watch.current()
        with self._lock:
            if self._round != round_ or not self._is_open:
                return
            self._is_halted, calls, missing = True, self._calls, self._missing
        try:
            # A rank first catches up with its group, and then, in the calls that all ranks make, with the job.
            common = [call for call in calls if call[0] not in self._of_the_group]
            counts = watcher.exchange(f"{round_}/counts", [len(calls), len(common)], _PATIENCE)
            ranks = self._peers or [watcher.rank], range(len(counts))
            leaders = [max(among, key=lambda rank: counts[rank][n]) for n, among in enumerate(ranks)]
            fewest = [min(counts[rank][n] for rank in among) for n, among in enumerate(ranks)]
            own = [
                [[name, *map(self._encoded, parts)] for name, *parts in made[start:] * (leader == watcher.rank)]
                for made, start, leader in zip((calls, common), fewest, leaders, strict=True)
            ]
            near, far = map(watcher.exchange(f"{round_}/calls", own, _PATIENCE).__getitem__, leaders)
            missing.set_result(near[0][len(calls) - fewest[0] :] + far[1][counts[leaders[0]][1] - fewest[1] :])
        except (TimeoutError, ValueError) as error:
            missing.set_exception(error)

    def _recover(self, watcher: watch.Watch, error: Exception) -> Exception | None:
        """Returns the error of the rank that failed first, unless this rank should raise its own."""
        own = None
        if not isinstance(error, _Abandoned):
            is_memory = isinstance(error, PassTooLarge)
            text = f"Rank {watcher.rank} on {watcher.host} has failed: {watch.describe(error)}"
            # An idle rank only copies another's row, and an error after the halt may come from scratch values.
            doubt = 2 * (self._is_halted and not is_memory) + getattr(error, "is_idle", False)
            own = [doubt, watcher.rank, is_memory, str(error) if is_memory else text]
            watcher.halt()
        try:
            for name, arguments, keywords in self._missing.result(2 * _PATIENCE):
                if work := self.operations[name](*self._decoded(arguments), **self._decoded(keywords)):
                    work.wait()
            causes = watcher.exchange(f"{self._round}/causes", own, _PATIENCE + 2 * self.longest_pass)
        except Exception:
            return RankFault(f"{own[-1] if own else 'Another rank has failed.'} {_APART}")
        self.has_recovered = True
        _, rank, is_memory, text = min(filter(None, causes))
        return PassTooLarge(text) if is_memory else None if rank == watcher.rank else StepFailed(text)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, _Scratch):
            return {"tensor": [value.size, str(value.dtype).removeprefix("torch.")]}
        if isinstance(value, dict):
            return {"keywords": {key: self._encoded(item) for key, item in value.items()}}
        if isinstance(value, list):
            return [*map(self._encoded, value)]
        if value is None or isinstance(value, int):
            return value
        return {"constant": [known is value for known in self.constants].index(True)}

    def _decoded(self, value: Any) -> Any:
        match value:
            case {"tensor": [size, dtype]}:
                return torch.zeros(size, dtype=getattr(torch, dtype), device=self._device)
            case {"keywords": keywords}:
                return {key: self._decoded(item) for key, item in keywords.items()}
            case {"constant": number}:
                return self.constants[number]
            case list():
                return [*map(self._decoded, value)]
        return value


def _release(error: BaseException | None) -> None:
    """A traceback keeps the failed pass's activations, and a save may need their memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
