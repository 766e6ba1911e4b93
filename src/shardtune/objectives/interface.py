"""All that the loop knows of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor, nn

from shardtune.data.prefixes import Prefix

Row = TypeVar("Row")


class Objective(ABC, Generic[Row]):
    """A step's loss is the sum of `loss` over its micro-batches, divided by the `count` of all its rows.

    The methods with an underscore serve the recipes' objectives, and are not a part of the Python API.
    """

    @abstractmethod
    def loss(self, model: nn.Module, rows: Sequence[Row]) -> Tensor:
        """The loss summed over one or more rows.

        Under ZeRO, every call must run the same modules in the same order, whatever the rows.
        """

    def count(self, rows: Sequence[Row]) -> float:
        """How many terms the summed loss of these rows has: trained tokens, rows or pairs."""
        return len(rows)

    def length(self, row: Row) -> int:
        """The row's size in tokens, for balancing ranks and filling micro-batches."""
        return 1

    def footprint(self, lengths: Sequence[int]) -> float:
        """How much of `micro_batch_tokens` rows of these lengths take in one forward pass."""
        return sum(lengths)

    def _prefixes(self, rows: Sequence[Row]) -> list[Prefix]:
        """The starts that `loss` computes once for all their rows in a micro-batch."""
        return []

    def _work(self, row: Row, start: int) -> float:
        """How long the row takes, if its first `start` tokens are a prefix that is computed already."""
        return self.length(row) - start

    def _bytes_per_token(self) -> float | None:
        """The most that a token of a micro-batch holds until its backward pass, where that is known."""
        return None

    def place(self, row: Row) -> str | None:
        """Where the row came from, for error messages. Without it they give the row's index."""
        return None
