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
    """Ends a recipe early and well: its run has finished already, or was only to be checked or planned."""


_current = ContextVar[Submission | None]("submission", default=None)
current_submission = _current.get


@contextmanager
def standing_in(submission: Submission) -> Iterator[Submission]:
    """A recipe that is called in here ends before it would load its model."""
    token = _current.set(submission)
    try:
        with suppress(NothingToTrain):
            yield submission
    finally:
        _current.reset(token)
