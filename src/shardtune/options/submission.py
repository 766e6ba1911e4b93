"""How `shardtune submit` asks a recipe for its checks: it calls the recipe, as one process that stands in for a job."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Submission:
    """The job that is planned, and what the recipe has found out about it."""

    nodes: int
    gpus_per_node: int
    is_finished: bool = False
    host_gib: int | None = None  # of a node, from a dry run

    @property
    def ranks(self) -> int:
        return self.nodes * max(self.gpus_per_node, 1)


class NothingToTrain(BaseException):
    """Ends a script early and well: its run was only to be checked or planned."""


class AlreadyFinished(BaseException):
    """Ends a recipe's `with start_run` block. The result is there, so the script goes on."""


_has_catcher = ContextVar("has_catcher", default=False)


@contextmanager
def ending_early() -> Iterator[None]:
    """Only the outermost catches `NothingToTrain`, so that the rest of a script does not run without a result."""
    caught = () if _has_catcher.get() else (NothingToTrain,)
    token = _has_catcher.set(True)
    try:
        with suppress(*caught):
            yield
    finally:
        _has_catcher.reset(token)


_current = ContextVar[Submission | None]("submission", default=None)
current_submission = _current.get


@contextmanager
def standing_in(submission: Submission) -> Iterator[Submission]:
    """A recipe that is called in here ends before it would load its model."""
    token = _current.set(submission)
    try:
        with ending_early():
            yield submission
    finally:
        _current.reset(token)
