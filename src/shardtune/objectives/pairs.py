"""What the objectives on preference pairs share. A pair's common start is computed once."""

from collections.abc import Sequence
from typing import Any

from shardtune.data.table import Example
from shardtune.model.fast.costs import TokenCosts
from shardtune.objectives.interface import Statistics
from shardtune.objectives.tokens import TokenObjective
from shardtune.packing.prefixes import common_start, saved_tokens


def sides_of(rows: Sequence[Example]) -> list[Example]:
    """Each pair's chosen conversation, and then its rejected one."""
    return [side for row in rows for side in row.sides()]


class Pairs(TokenObjective):
    """It comes first among an objective's bases. The loss is a mean over pairs, and gives each side a reward."""

    _costs: TokenCosts

    def count(self, rows: Sequence[Example]) -> float:
        self.check(rows)
        return len(rows)

    def step_metrics(self, statistics: Statistics, is_evaluation: bool) -> dict[str, float]:
        chosen, rejected = statistics["chosen_reward"], statistics["rejected_reward"]
        metrics = {"margin": chosen - rejected, "accuracy": chosen > rejected, "chosen": chosen, "rejected": rejected}
        return {f"reward_{name}": float(values.mean()) for name, values in metrics.items()}

    def _shared(self, row: Example) -> int:
        can_share = self._shares_prefixes and max(row.split, len(row.ids) - row.split) <= self._longest_shared
        keys: Any = row.keys if row.images else row.ids
        return common_start(keys[: row.split], keys[row.split :]) if can_share else 0

    def computed_together(self, rows: Sequence[Example]) -> int:
        sides = sides_of(rows)
        return sum(len(side.ids) for side in sides) - saved_tokens(len(sides), self.shared_prefixes(sides))

    def computed_tokens(self, row: Example) -> int:
        return len(row.ids) - self._shared(row) if self.is_fast else 2 * max(row.split, len(row.ids) - row.split)

    def row_cost(self, row: Example, tokens: int, shared: int) -> float:
        if not self.is_fast:
            return tokens
        work, length, trained = self._costs.work, len(row.ids), row.trained.tobytes()
        chosen = work(shared, row.split, trained.count(1, 0, row.split)) + self._tower_work(row, shared)
        return chosen + work(length - tokens, length - row.split, trained.count(1, row.split))
