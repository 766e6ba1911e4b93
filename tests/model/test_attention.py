"""Packed attention against each row alone, in fp64 with explicit scores."""

import pytest
import torch
from allocations import bytes_held

from shardtune.model.fast.attention import _flash_works, attend, attend_with_masks
from shardtune.model.fast.row_layout import RowLayout, calls_across
from shardtune.model.fast.tiles import Window

ALONE = [(0, 200), (0, 2), (0, 98)]
# Two trees. The first has branches at five points of its trunk, two of them with branches of their own.
SHARING = [(0, 70), (70, 140), (100, 5), (80, 3), (70, 5), (65, 1), (40, 9), (44, 2), (9, 7), (1, 3), (0, 21), (17, 34)]


def each_row_alone(q, k, v, pieces, window, sinks=None):
    rows = [(torch.arange(0), 0)]
    for (position, _), own in zip(pieces, torch.arange(len(q)).split([n for _, n in pieces]), strict=True):
        rows.append((torch.cat([rows[-1][0][:position], own]), len(own)))
    outputs = []
    for row, own in rows[1:]:
        keys, values = (tensor[row].repeat_interleave(4, dim=1) for tensor in (k, v))
        distance = torch.arange(len(row))[:, None] - torch.arange(len(row))
        scores = torch.einsum("qhd,khd->hqk", q[row], keys) * 0.2
        hidden = (distance < 0) | (distance >= (window.size if window else len(row)))
        if window and window.is_chunked:
            hidden |= distance > torch.arange(len(row))[:, None] % window.size
        weights = scores.masked_fill(hidden, -torch.inf).exp()
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values)[-own:])
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, Window(7), Window(209), Window(210), Window(60, is_chunked=True)])
@pytest.mark.parametrize("rows", [ALONE, SHARING], ids=["alone", "sharing"])
@pytest.mark.parametrize("function", [attend, attend_with_masks])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 2e-6),
        ("cpu", torch.bfloat16, 2**-7),
        pytest.param("cuda", torch.float32, 2e-6, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 2**-7, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, 2**-10, marks=pytest.mark.gpu),
    ],
)
def test_output_and_gradients(device, dtype, tolerance, function, rows, window):
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(300, heads, 64).to(dtype) for heads in (8, 2, 2, 8))
    ours, exact = ([t.to(*place, copy=True).requires_grad_() for t in inputs] for place in ([device], [torch.float64]))
    output = function(*ours, RowLayout(rows, torch.empty(0, device=device)), window, 0.2)
    expected = each_row_alone(*exact, rows, window)
    found = output, *torch.autograd.grad(output, ours, upstream.to(device))
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for tensor, reference in zip(found, wanted, strict=True):
        assert (tensor.cpu() - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("window", [None, Window(7), Window(260), Window(260, is_chunked=True)])
@pytest.mark.parametrize("function", [attend, attend_with_masks])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 2e-6), pytest.param("cuda", torch.bfloat16, 2**-6, marks=pytest.mark.gpu)],
)
def test_sinks_and_smaller_values_in_rows_of_several_tiles(device, dtype, tolerance, function, window):
    rows = [(0, 270), (270, 300), (270, 3), (0, 530)]
    shapes = (1103, 4, 24), (1103, 1, 24), (1103, 1, 16), (4,), (1103, 4, 16)
    *inputs, upstream = (torch.randn(shape).to(dtype) for shape in shapes)
    ours, exact = ([t.to(*place, copy=True).requires_grad_() for t in inputs] for place in ([device], [torch.float64]))
    output = function(*ours[:3], RowLayout(rows, torch.empty(0, device=device)), window, 0.2, sinks=ours[3])
    expected = each_row_alone(*exact[:3], rows, window, exact[3])
    found = output, *torch.autograd.grad(output, ours, upstream.to(device))
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for tensor, reference in zip(found, wanted, strict=True):
        assert (tensor.cpu() - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("function", [attend, attend_with_masks])
def test_a_window_needs_memory_in_proportion_to_the_row(function):
    def peak(tokens, window):
        q, k, v = (torch.randn(tokens, 2, 8, requires_grad=True) for _ in range(3))
        with bytes_held() as totals:
            function(q, k, v, RowLayout([(0, tokens)], torch.empty(0)), window, 0.2).sum().backward()
        return max(totals)

    assert peak(8000, Window(64)) <= 2 * peak(4000, Window(64)) < 4000**2


@pytest.mark.parametrize("function", [attend, attend_with_masks])
def test_a_tree_needs_memory_in_proportion_to_its_size(function):
    def peak(turns):
        pieces = [(0, 40 * turns), *((40 * turn, 30) for turn in range(turns - 1, 0, -1))]
        q, k, v = (torch.randn(70 * turns - 30, 2, 8, requires_grad=True) for _ in range(3))
        with bytes_held() as totals:
            function(q, k, v, RowLayout(pieces, torch.empty(0)), None, 0.2).sum().backward()
        return max(totals)

    assert peak(100) <= 2.1 * peak(50)


def test_a_trunk_with_many_branches_takes_few_calls():
    pieces = [(0, 5000), *((5 * turn, 3) for turn in range(1000, 0, -1))]
    assert len(calls_across(RowLayout(pieces, torch.empty(0)))) == 10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("head_size", [8, 64, 96, 128, 256])
def test_the_kernels_are_in_use(device, head_size):
    assert _flash_works(torch.device(device), torch.bfloat16, head_size)


@pytest.mark.parametrize("rows", [[(0, 400)], [(0, 5), (3, 601), (0, 287), (0, 288)], [(0, 1023), (0, 1024)]])
def test_rows_that_a_cpu_takes_in_parts(rows):
    *inputs, upstream = (torch.randn(sum(length for _, length in rows), heads, 16) for heads in (8, 2, 2, 8))
    ours, exact = ([t.to(dtype, copy=True).requires_grad_() for t in inputs] for dtype in (torch.float32, torch.double))
    output, expected = attend(*ours, RowLayout(rows, torch.empty(0)), None, 0.2), each_row_alone(*exact, rows, None)
    found = output, *torch.autograd.grad(output, ours, upstream)
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for tensor, reference in zip(found, wanted, strict=True):
        assert (tensor - reference).norm() < 2e-6 * reference.norm()
