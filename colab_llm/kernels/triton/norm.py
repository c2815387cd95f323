"""RMS norm in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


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
    x = tl.load(X + token * N + i, i < N, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + eps) * tl.load(WEIGHT + copy * N + i, i < N)
    if RESIDUAL is not None:
        y = (y + tl.load(RESIDUAL + token * N + i, i < N)) * scale
    tl.store(Y + (copy * tl.num_programs(0) + token) * N + i, y, i < N)


def rms_norms(
    x: Tensor, weights: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """[weights, T, size]."""
    (m, n), copies = x.shape, len(weights)
    y = torch.empty(copies, m, n, dtype=weights.dtype, device=x.device)
    width = triton.next_power_of_2(n)
    _rms_norm[m, copies](x, weights, residual, y, eps, scale, n, width, num_warps=8)
    return y
