"""Weighted means of adapted weights, kept in low-rank form. No function here builds an [out, in] matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class LowRank:
    """The weight diag(scales) W + left @ right, for a frozen W. Such weights are closed under weighted means.

    The leading dimension counts a layer's stacked experts, and is 1 for any other layer.
    """

    left: Tensor  # [experts, out, rank]
    right: Tensor  # [experts, rank, in]
    scales: Tensor  # [out]; ones, except under DoRA
    error: float = 0.0  # a bound on the Frobenius norm of what compression has discarded

    @property
    def rank(self) -> int:
        return self.right.shape[1]

    def to(self, device: torch.device | str) -> "LowRank":
        return LowRank(self.left.to(device), self.right.to(device), self.scales.to(device), self.error)


def weighted_sum(terms: Sequence[LowRank], weights: Sequence[float]) -> LowRank:
    """Exact: the factors are stacked, so the ranks add up."""
    pairs = list(zip(terms, weights, strict=True))
    return LowRank(
        torch.cat([term.left * weight for term, weight in pairs], dim=2),
        torch.cat([term.right for term in terms], dim=1),
        torch.stack([term.scales.double() * weight for term, weight in pairs]).sum(0).float(),
        sum(term.error * weight for term, weight in pairs),
    )


def compress(term: LowRank, rank: int) -> LowRank:
    """The nearest weight of at most this rank, from the QR factors of both sides and the SVD of their small core."""
    if term.rank <= rank:
        return term
    left_basis, left_core = torch.linalg.qr(term.left.double())
    right_basis, right_core = torch.linalg.qr(term.right.double().mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    root = values[:, :rank].sqrt()
    left = left_basis @ (u[:, :, :rank] * root[:, None, :])
    right = (root[:, :, None] * vh[:, :rank]) @ right_basis.mT
    missing = rank - root.shape[1]  # a layer narrower than the rank
    return replace(
        term,
        left=functional.pad(left, (0, missing)).float(),
        right=functional.pad(right, (0, 0, 0, missing)).float(),
        error=term.error + torch.linalg.vector_norm(values[:, rank:]).item(),
    )


def product_norm(left: Tensor, right: Tensor) -> float:
    """The Frobenius norm of left @ right."""
    left, right = left.double(), right.double()
    return float(((left.mT @ left) * (right @ right.mT)).sum().clamp_min(0).sqrt())
