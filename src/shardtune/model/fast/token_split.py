"""Sequence parallelism: the ranks of a group each take some of a micro-batch's tokens.

Only attention reads other tokens. For it the ranks trade tokens for heads, as in DeepSpeed Ulysses (Jacobs et al.,
2023). Tokens are dealt in turn and not in runs, so that each rank gets as many of the trained ones.

Every rank of the group ends up with the whole loss, and the trainer averages their gradients. So code around the split
pass, such as a user's own term of the loss, needs to know nothing of it. A hook inside it sees one rank's tokens.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.transfers import to_device


class SequenceGroup(Protocol):
    """Every rank of it must make each call."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def exchange(self, parts: Tensor) -> Tensor:
        """All-to-all: each rank gets one of the parts [size, ...] from every rank."""

    def sum(self, tensor: Tensor) -> Tensor: ...


class Alone(NamedTuple):
    """The group of the proof. Its rank takes all tokens, but as several ranks would hold them side by side."""

    rank: int = 0
    size: int = 1

    def exchange(self, parts: Tensor) -> Tensor:
        return parts.clone()

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor


_HANDS_OF_THE_PROOF = 3


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: SequenceGroup, parts: Tensor) -> Tensor:
        ctx.group = group
        return group.exchange(parts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, ctx.group.exchange(upstream)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: SequenceGroup, own: Tensor) -> Tensor:
        ctx.size = group.size
        return group.sum(own.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream * ctx.size  # the sum of the ranks' gradients, which are all alike


def heads_sent(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """The query heads that the ranks get together, and how many of them share a key head there.

    Heads that do not divide among the ranks are filled up with copies, and a key head goes to all that need it.
    """
    each = math.ceil(heads / ranks)
    return each * ranks, math.gcd(each, heads // key_heads)


class TokenSplit:
    """Of a pass of so many tokens. Each rank's share ends in padding, and is a `multiple` of tokens long."""

    def __init__(self, group: SequenceGroup, tokens: int, multiple: int, device: torch.device) -> None:
        self._group, self._tokens, self._device = group, tokens, device
        self._hands = _HANDS_OF_THE_PROOF if isinstance(group, Alone) else group.size
        self._padded = self._hands * multiple * math.ceil((tokens + self._hands) / (self._hands * multiple))
        dealt = np.arange(self._padded).reshape(-1, self._hands).T
        self._mine = dealt.reshape(group.size, -1)[group.rank]

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        """This rank's share. Padding has the largest, which as a position can decide the rotary tables."""
        return np.append(values, np.full(self._padded - self._tokens, values.max()))[self._mine]

    def own_rows(self, tensor: Tensor) -> Tensor:
        return tensor[to_device(self.own(np.arange(self._tokens)), self._device)]

    def locate(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these of the pass's tokens stand on this rank, or -1."""
        found = np.full(self._padded, -1)
        found[self._mine] = np.arange(len(self._mine))
        return found[places]

    def summed(self, own: Tensor) -> Tensor:
        total: Tensor = _Summed.apply(self._group, own)
        return total

    def joined(self, own: Tensor, is_own: NDArray[np.bool_]) -> Tensor:
        """The values of all ranks, from this rank's and where they stand among all."""
        places = to_device(np.flatnonzero(is_own), self._device)
        return self.summed(own.new_zeros(len(is_own), *own.shape[1:]).index_copy(0, places, own))

    @contextmanager
    def own_noise(self) -> Iterator[None]:
        """The ranks draw alike, to agree on the loss. A model's own dropout should not repeat its masks on each."""
        before, after = torch.randint(2**62, [2], device="cpu").tolist()
        torch.manual_seed(before + self._group.rank)
        yield
        torch.manual_seed(after)

    def by_heads(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """Run `attend` on all tokens and this rank's heads. All are [this rank's tokens, heads, head size]."""
        ranks, heads = self._group.size, q.shape[1]
        sent, per_key = heads_sent(heads, k.shape[1], ranks)
        queries = torch.arange(sent, device=q.device).clamp_max(heads - 1)
        keys = queries[::per_key] // (heads // k.shape[1])
        sinks = None if sinks is None else sinks[queries.view(ranks, -1)[self._group.rank]]
        output = attend(self._all_tokens(q, queries), self._all_tokens(k, keys), self._all_tokens(v, keys), sinks=sinks)
        dealt = functional.pad(output, (0, 0, 0, 0, 0, self._padded - self._tokens)).unflatten(0, (-1, self._hands))
        parts: Tensor = _Exchanged.apply(self._group, dealt.transpose(0, 1).reshape(ranks, -1, *output.shape[1:]))
        return parts.transpose(0, 1).flatten(1, 2)[:, :heads].contiguous()

    def _all_tokens(self, x: Tensor, heads: Tensor) -> Tensor:
        x = x if len(heads) == x.shape[1] else x.index_select(1, heads)
        parts: Tensor = _Exchanged.apply(self._group, x.unflatten(1, (self._group.size, -1)).transpose(0, 1))
        return parts.reshape(self._hands, -1, *parts.shape[2:]).transpose(0, 1).flatten(0, 1)[: self._tokens]
