"""The recurrence of the gated delta rule and of Mamba-2, in plain PyTorch with a hand-written backward pass.

For each head and token: S <- exp(g) S + k u^T, and the output is S^T q. In Mamba-2 u is the value v. In the delta rule
it is beta z, where z is the part of v that the decayed state does not already give for k.

Tokens are taken in chunks, so only the state runs through a loop. Under autograd, Transformers' versions keep several
times as much, and their time grows with the square of the number of chunks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 64
_EPSILON = 1e-6  # in the norms of queries and keys


def scan(
    q: Tensor,  # [rows, tokens, key heads, key size]
    k: Tensor,
    v: Tensor,  # [rows, tokens, heads, value size]
    g: Tensor,  # [rows, tokens, heads]
    beta: Tensor | None,
    initial: Tensor | None,  # [rows, heads, key size, value size]
    scale: float = 1.0,
    normalises: bool = False,
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as `v`, and the last states. It computes in fp32."""
    found: tuple[Tensor, Tensor] = _Scan.apply(q, k, v, g, beta, initial, scale, normalises)
    return found


class _Chunks(NamedTuple):
    """Between [rows, tokens, heads, size] and [chunks, rows x heads, chunk, size]. Zeros pad, and change no state."""

    rows: int
    tokens: int
    heads: int

    @property
    def number(self) -> int:
        return -(-self.tokens // CHUNK)

    @property
    def size(self) -> int:
        return -(-self.tokens // self.number)

    def split(self, x: Tensor) -> Tensor:
        """Always a copy. A key head is repeated for each head that it serves."""
        x = functional.pad(x, (0, 0, 0, 0, 0, self.number * self.size - self.tokens))
        x = x.unflatten(1, (self.number, self.size)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        x = x.expand(-1, -1, -1, self.heads // x.shape[2], -1, -1)
        return torch.empty(x.shape, dtype=torch.float32, device=x.device).copy_(x).flatten(1, 3)

    def join(self, x: Tensor, heads: int) -> Tensor:
        x = x.unflatten(1, (self.rows, heads, -1))
        x = x.squeeze(3) if heads == self.heads else x.sum(3)
        return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.tokens]


class _Decays(NamedTuple):
    between: Tensor  # from token j of a chunk to token i, and 0 for j > i
    from_start: Tensor
    to_end: Tensor
    across: Tensor

    @classmethod
    def of(cls, g: Tensor) -> "_Decays":
        sums = g.cumsum(2)
        # Results below the normal range make a CPU's products many times slower, and add nothing.
        between = torch.threshold_((sums - sums.mT).clamp_(-70, 0).exp_(), 1e-30, 0).tril_()
        from_start = torch.threshold_(sums.exp(), 1e-30, 0)
        return cls(between, from_start, between[..., -1:, :].mT, from_start[..., -1:, :])


def _inverse_norm(x: Tensor) -> Tensor:
    return torch.linalg.vecdot(x, x).unsqueeze(-1).add_(_EPSILON).rsqrt_()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    product: Tensor = (first.unsqueeze(-2) @ second.unsqueeze(-1)).squeeze(-1)
    return product


def _add_product(total: Tensor, first: Tensor, second: Tensor, alpha: float = 1) -> Tensor:
    total.flatten(0, 1).baddbmm_(first.flatten(0, 1), second.flatten(0, 1), alpha=alpha)
    return total


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        queries, keys, values, gates, betas, initial, ctx.scale, ctx.normalises = inputs
        chunks = ctx.chunks = _Chunks(*values.shape[:3])
        with torch.autocast(values.device.type, enabled=False):
            q, k, z, decay = *map(chunks.split, (queries, keys, values)), _Decays.of(chunks.split(gates[..., None]))
            q.mul_(_inverse_norm(q).mul_(ctx.scale) if ctx.normalises else ctx.scale)
            k = k.mul_(_inverse_norm(k)) if ctx.normalises else k
            scores, writing, solver = (q @ k.mT).mul_(decay.between), decay.to_end, None
            if betas is not None:
                beta = chunks.split(betas[..., None])
                system, identity = (k @ k.mT).mul_(decay.between).mul_(beta.mT), torch.eye(chunks.size, device=k.device)
                solver = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
                scores, writing = scores.mul_(beta.mT), writing * beta
            states = z.new_empty(
                chunks.number + 1, z.shape[1], k.shape[3], z.shape[3]
            )  # before each chunk, and the last
            states[0] = 0 if initial is None else initial.flatten(0, 1)
            for n in range(chunks.number):
                if solver is not None:
                    z[n] = solver[n] @ z[n].addcmul_(k[n] @ states[n], decay.from_start[n], value=-1)
                torch.mul(states[n], decay.across[n], out=states[n + 1]).baddbmm_(k[n].mT, z[n] * writing[n])
            output = _add_product((q @ states[:-1]).mul_(decay.from_start), scores, z)
        ctx.save_for_backward(queries, keys, gates, betas, z, solver, states)
        ctx.has_initial = initial is not None
        last = states[-1].unflatten(0, (chunks.rows, -1)).clone()
        return chunks.join(output, chunks.heads).to(values.dtype).contiguous(), last

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, of_last: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(upstream.device.type, enabled=False):
            return *_gradients(ctx, ctx.chunks, upstream, of_last), None, None


def _gradients(ctx: Any, chunks: _Chunks, upstream: Tensor, of_last: Tensor) -> list[Tensor | None]:
    """Of the queries, keys, values, gates, betas and initial states."""
    queries, keys, gates, betas, z, solver, states = ctx.saved_tensors
    q, k, of_output = map(chunks.split, (queries, keys, upstream))
    decay, beta = _Decays.of(chunks.split(gates[..., None])), None if betas is None else chunks.split(betas[..., None])
    q_factor, k_factor = (_inverse_norm(q), _inverse_norm(k)) if ctx.normalises else (1.0, 1.0)
    q, k, u = q.mul_(q_factor * ctx.scale), k.mul_(k_factor), z if beta is None else z * beta

    of_u, of_scores = (q @ k.mT).mul_(decay.between).mT @ of_output, (of_output @ u.mT).mul_(decay.between)
    of_read = of_output.mul_(decay.from_start)  # of what each query reads from its chunk's first state
    of_v, of_states = of_u if beta is None else torch.empty_like(of_u), torch.empty_like(states)
    of_states[-1] = of_last.flatten(0, 1)
    for n in reversed(range(chunks.number)):
        of_u[n].addcmul_(k[n] @ of_states[n + 1], decay.to_end[n])
        torch.mul(of_states[n + 1], decay.across[n], out=of_states[n]).baddbmm_(q[n].mT, of_read[n])
        if beta is not None:
            torch.bmm(solver[n].mT, of_u[n] * beta[n], out=of_v[n])
            of_states[n].baddbmm_(k[n].mT, of_v[n] * decay.from_start[n], alpha=-1)

    # A query or key that reads at a token is scaled by the decay up to there, and a key that writes by its inverse.
    of_q = _add_product(of_read @ states[:-1].mT, of_scores, k)
    of_k = _add_product((u @ of_states[1:].mT).mul_(decay.to_end), of_scores.mT, q)
    along_q, along_reading, of_beta = _dot(q, of_q), 0.0, None
    if beta is not None:
        of_system = (of_v @ u.mT).mul_(decay.between).tril_(-1)  # negated
        reading = _add_product((of_v @ states[:-1].mT).mul_(decay.from_start), of_system, k)  # negated
        along_reading = -_dot(k, reading)  # type: ignore[assignment]
        _add_product(of_k, of_system.mT, k, -1)
        of_beta = _dot(_add_product(of_u, (k @ k.mT).mul_(decay.between).tril_(-1).mT, of_v, -1), z)
    along_writing = _dot(k, of_k)
    of_k = of_k if beta is None else of_k.sub_(reading)
    of_sums = along_q + along_reading - along_writing
    of_sums[:, :, -1] += _dot(of_states[1:].flatten(2), states[1:].flatten(2))
    if ctx.normalises:
        of_q.addcmul_(q, along_q, value=-(ctx.scale**-2))
        of_k.addcmul_(k, along_reading + along_writing, value=-1)
    return [
        chunks.join(of_q.mul_(q_factor * ctx.scale), queries.shape[2]),
        chunks.join(of_k.mul_(k_factor), keys.shape[2]),
        chunks.join(of_v, chunks.heads),
        chunks.join(of_sums.flip(2).cumsum(2).flip(2), chunks.heads)[..., 0],
        None if of_beta is None else chunks.join(of_beta, chunks.heads)[..., 0],
        of_states[0].unflatten(0, (chunks.rows, -1)) if ctx.has_initial else None,
    ]
