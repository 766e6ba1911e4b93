"""The matrix products of the fused layers and the head, by the library that is fastest on this device."""

from functools import cache

import torch
from torch import Tensor

_SMALLEST_FOR_ONEDNN = 2**22  # multiplications. Below that, setting it up for a new shape costs more than it gains.
_FP32_SLICE = 256  # rows of a half-precision weight that are converted at a time


@cache
def _prefers_onednn() -> bool:
    """PyTorch multiplies fp32 with Intel's MKL, which is the faster, unless it leaves an AMD's AVX-512 unused."""
    found = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in found["cpu_name"] and bool(found.get("avx512_f"))


def by_onednn(x: Tensor, weight: Tensor) -> bool:
    is_large = x.shape[0] * weight.numel() >= _SMALLEST_FOR_ONEDNN
    return x.is_cpu and x.dtype == torch.float32 and is_large and _prefers_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """x [tokens, in] times the transpose of weight [out, in]. Like `matmul`, it is not for autograd."""
    if by_onednn(x, weight):
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return product if out is None else out.copy_(product)
    return torch._C._nn.linear(x, weight, bias, out=out)  # type: ignore[call-arg]  # ZeRO-3 replaces the public name


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Their product, added in place to `total` if there is one."""
    if left.is_cpu and left.itemsize == 2 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return _in_fp32(left, right, total)
    if by_onednn(left, right):
        return linear(left, right.t()) if total is None else total.add_(linear(left, right.t()))
    return torch.mm(left, right) if total is None else total.addmm_(left, right)


def _in_fp32(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    """PyTorch's own half-precision product in this layout is over a hundred times slower on such a CPU."""
    sums = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    for columns, rows in zip(left.split(_FP32_SLICE, 1), right.split(_FP32_SLICE), strict=True):
        sums.addmm_(columns.float(), rows.float())
    return sums.to(left.dtype) if total is None else total.add_(sums)
