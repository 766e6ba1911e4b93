"""How many tokens a micro-batch takes, where `micro_batch_tokens` does not say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardtune.distributed.cluster import Cluster
from shardtune.distributed.memory import FEWEST_TOKENS, tokens_within
from shardtune.model.vision import vision_of
from shardtune.objectives.interface import Objective
from shardtune.packing.prefixes import Prefix
from shardtune.shapes import count_elements

_ON_A_CPU = 1024  # enough for efficient products, and little memory
_BESIDE_A_TOWER = 256  # which is most of the work, so that larger passes gain little
_WHERE_UNKNOWN = 2048
_STATE_BYTES = 16  # of a trained weight, and not yet allocated: its gradient, two moments and an average


@dataclass(frozen=True)
class Budget:
    tokens: int  # at 0, every row goes alone
    is_exact: bool = True  # or it stretches, so that rows can share a prefix which nearly fills it
    is_roomy: bool = False  # it stretches until a prefix takes no more than half

    def beside(self, prefixes: Sequence[Prefix], ranks: int = 1) -> int:
        """The budget of a step with these prefixes, for a micro-batch that so many ranks split."""
        longest, tokens = max((prefix.length for prefix in prefixes), default=0), self.tokens * ranks
        room = max(min(FEWEST_TOKENS, self.tokens), longest * self.is_roomy)
        return tokens if self.is_exact else max(tokens, longest + room)


def tokens_on_a_cpu(model: nn.Module) -> int:
    return _BESIDE_A_TOWER if any(map(vision_of, model.modules())) else _ON_A_CPU


def choose_budget(asked: int | None, model: nn.Module, objective: Objective[Any], cluster: Cluster) -> Budget:
    """Every rank must call this, once the model is on its device."""
    if asked:
        return Budget(asked)
    if cluster.device.type == "cpu":
        return Budget(tokens_on_a_cpu(model), is_exact=False, is_roomy=True)
    if not (per_token := objective.bytes_per_token()):
        return Budget(_WHERE_UNKNOWN, is_exact=False)
    torch.accelerator.empty_cache()
    trained = count_elements(parameter for parameter in model.parameters() if parameter.requires_grad)
    free = min(cluster.gather(torch.accelerator.get_memory_info()[0])) - _STATE_BYTES * trained
    return Budget(tokens_within(free, per_token), is_exact=False)
