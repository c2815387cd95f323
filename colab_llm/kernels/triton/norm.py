"""RMS norm in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    Y: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0) * N, tl.arange(0, BLOCK)
    x = tl.load(X + row + i, i < N, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + eps) * tl.load(WEIGHT + i, i < N)
    tl.store(Y + row + i, y, i < N)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (m, n), y = x.shape, torch.empty_like(x, dtype=weight.dtype)
    _rms_norm[(m,)](x, weight, y, eps, n, triton.next_power_of_2(n), num_warps=8)
    return y
