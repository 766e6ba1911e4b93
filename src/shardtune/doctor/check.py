"""What a check is, and what it gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from shardtune.distributed.cluster import Cluster
from shardtune.errors import some_of

Status = Literal["ok", "warning", "failed", "not run"]


@dataclass(frozen=True)
class Result:
    status: Status
    text: str  # what was found. For a failure, the cause.
    facts: dict[str, Any] = field(default_factory=dict)  # for the JSON file


@dataclass(frozen=True)
class Target:
    """What is examined."""

    cluster: Cluster
    hosts: list[str]  # of each rank
    scratch: Path  # a new folder in output_dir, of the same name on all ranks

    def name(self, ranks: Iterable[int]) -> str:
        return some_of((f"rank {rank} on {self.hosts[rank]}" for rank in ranks), 4)


class Check(Protocol):
    name: str
    needs: tuple[str, ...]  # the checks that must not have failed

    def run(self, target: Target) -> Result:
        """Every rank must call this, and all get the same result."""
