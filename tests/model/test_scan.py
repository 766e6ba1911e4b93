"""The chunked scan and its hand-written gradients, against a loop over tokens under autograd in fp64."""

from functools import partial

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from shardtune.model.fast import kernels, recurrence
from shardtune.model.fast.scan import scan
from shardtune.model.hf_compat import plain_version


def token_by_token(q, k, v, g, beta, state, scale, normalises):
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() if normalises else x for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * scale, k))
    outputs = []
    for t in range(v.shape[1]):
        state, u = state * g[:, t, :, None, None].exp(), v[:, t]
        if beta is not None:
            u = beta[:, t, :, None] * (u - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * u[:, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("tokens", [1, 64, 151])
@pytest.mark.parametrize("decay", [0.01, 30])
@pytest.mark.parametrize(
    ("corrects", "normalises", "key_heads"), [(True, True, 2), (True, False, 4), (False, False, 1)]
)
def test_outputs_and_gradients(tokens, decay, corrects, normalises, key_heads):
    q, k = 0.3 * torch.randn(2, 2, tokens, key_heads, 6)
    g, beta = -decay * torch.rand(2, tokens, 4) ** 4, 2 * torch.rand(2, tokens, 4) if corrects else None
    inputs = q, k, torch.randn(2, tokens, 4, 5), g, beta, torch.randn(2, 4, 6, 5)
    upstream, results = (torch.randn(2, tokens, 4, 5), torch.randn(2, 4, 6, 5)), []
    for function, dtype in ((scan, torch.float32), (token_by_token, torch.float64)):
        leaves = [x if x is None else x.to(dtype, copy=True).requires_grad_() for x in inputs]
        outputs = function(*leaves, 0.4, normalises)
        gradients = torch.autograd.grad(outputs, [x for x in leaves if x is not None], [x.to(dtype) for x in upstream])
        results.append([*outputs, *gradients])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 2e-5 * theirs.norm() + 1e-12


@pytest.mark.parametrize("fault", [None, "ignores the initial state", "cannot run"])
def test_a_packages_kernel_is_used_only_if_it_agrees(fault, monkeypatch, capsys):
    plain = plain_version(torch_chunk_gated_delta_rule)

    def kernel(q, k, v, g, beta, initial_state, **settings):
        if fault == "cannot run":
            raise RuntimeError("no kernel image")
        return plain(q, k, v, g, beta, initial_state=initial_state * (not fault), **settings)

    kernel.__wrapped__ = plain
    monkeypatch.setattr(kernels, "has_kernels", lambda *_: True)
    samples = partial(recurrence._delta_rule_samples, (2, 8), (4, 8), (4,))
    is_used = kernels.proved_kernel(kernel, "fla", samples, torch.ones(1), {"output_final_state": True})
    assert is_used == (not fault) and ("fla is installed, but is not used" in capsys.readouterr().out) == bool(fault)
