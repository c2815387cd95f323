"""RMS norm in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    x, i = x.to(tl.float32), tl.arange(0, x.shape[0])
    return x * tl.rsqrt(tl.sum(x * x) / N + eps) * tl.load(weight + i, i < N, 0.0)


@triton.jit
def _rms_norm(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    RESIDUAL: tl.tensor,
    Y: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, copy, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    y = _normed(tl.load(X + token * N + i, i < N, 0.0), WEIGHT + copy * N, eps, N)
    if RESIDUAL is not None:
        y = (y + tl.load(RESIDUAL + token * N + i, i < N)) * scale
    tl.store(Y + (copy * tl.num_programs(0) + token) * N + i, y, i < N)


@triton.jit
def _rms_norm_of_sum(
    FIRST: tl.tensor,
    SECOND: tl.tensor,
    WEIGHTS: tl.tensor,
    RESIDUAL: tl.tensor,
    Y: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + i
    total = _normed(tl.load(FIRST + at, i < N, 0.0), WEIGHTS, eps, N)
    total += _normed(tl.load(SECOND + at, i < N, 0.0), WEIGHTS + N, eps, N)
    y = (_normed(total, WEIGHTS + 2 * N, eps, N) + tl.load(RESIDUAL + at, i < N)) * scale
    tl.store(Y + at, y, i < N)


def rms_norm_of_sum(
    first: Tensor, second: Tensor, weights: Tensor, eps: float, residual: Tensor, scale: float
) -> Tensor:
    (m, n), y = residual.shape, torch.empty_like(residual)
    width = triton.next_power_of_2(n)
    _rms_norm_of_sum[(m,)](first, second, weights, residual, y, eps, scale, n, width, num_warps=8)
    return y


def rms_norms(
    x: Tensor, weights: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """[weights, T, size]."""
    (m, n), copies = x.shape, len(weights)
    y = torch.empty(copies, m, n, dtype=weights.dtype, device=x.device)
    width = triton.next_power_of_2(n)
    _rms_norm[m, copies](x, weights, residual, y, eps, float(scale), n, width, num_warps=8)
    return y
