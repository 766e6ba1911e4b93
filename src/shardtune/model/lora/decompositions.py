"""The factors that PiSSA, OLoRA and LoftQ take from a matrix [out, in], the same on any device but for rounding.

A row of A and its column of B can change sign together. Which sign a solver returns depends on the library, and even
on the last bit of its input, so each pair is given a sign by rule. Neither the product nor its training depends on it.
"""

import torch
from torch import Tensor
from torch.nn import functional

Factors = tuple[Tensor, Tensor]  # A [rank, in] and B [out, rank]


def principal(matrix: Tensor, rank: int, scaling: float) -> Factors:
    """Such that sBA is the best approximation of this rank, with each singular value split evenly.

    The vectors come from the Gram matrix of the shorter side in fp64. That is less work than a whole SVD, and unlike
    one in fp32 it tells close singular values apart, so devices agree on their vectors.
    """
    tall = _tall(matrix).double()
    right = torch.linalg.eigh(tall.T @ tall).eigenvectors[:, -rank:].flip(1)
    left = tall @ right
    return _factors(matrix, functional.normalize(left, dim=0), left.norm(dim=0), right, scaling)


def draw_sketch(shape: tuple[int, int], rank: int) -> Tensor:
    """From the CPU's generator, since each kind of device has another."""
    return torch.randn(min(shape), rank, dtype=torch.float32, device="cpu")


def sketched_principal(matrix: Tensor, sketch: Tensor, iterations: int, scaling: float) -> Factors:
    """Nearly `principal`, by subspace iteration: what `torch.svd_lowrank` gives if it draws this sketch."""
    tall = _tall(matrix)
    basis = torch.linalg.qr(tall @ sketch.to(matrix.device)).Q
    for _ in range(iterations):
        basis = torch.linalg.qr(tall @ torch.linalg.qr(tall.T @ basis).Q).Q
    left, values, right = torch.linalg.svd(basis.T @ tall, full_matrices=False)
    return _factors(matrix, basis @ left, values, right.T, scaling)


def orthonormal(matrix: Tensor, rank: int) -> Factors:
    """The first rows of R and columns of Q in the matrix's QR decomposition. Those of Q depend on its first alone."""
    # So few columns take no time on the CPU, where Householder's rule for the signs is that of stock PEFT.
    b = torch.linalg.qr(matrix[:, :rank].cpu()).Q.to(matrix.device)
    return b.T @ matrix, b


def _tall(matrix: Tensor) -> Tensor:
    return matrix.T if len(matrix) < matrix.shape[1] else matrix


def _factors(matrix: Tensor, left: Tensor, values: Tensor, right: Tensor, scaling: float) -> Factors:
    """From the singular vectors of the matrix's tall form. The largest entry in each row of A is positive."""
    if len(left) != len(matrix):
        left, right = right, left
    root = (values / scaling).sqrt() * right.gather(0, right.abs().argmax(0, keepdim=True)).sign()
    return (right * root).T.float(), (left * root).float()
