"""How a row of the KV cache, one head's key or value for one token, is stored.

In the 8-bit cache a row is its codes, each `value / scale + 128`, then its float16 scale in each
half of two words. That keeps rows 8-byte aligned, and gives a kernel the scale as a half2.
"""

import torch
from torch import Tensor

SCALE_BYTES = 8
LEAST_SCALE = 2.0**-14  # float16's least normal number


def row_length(size: int, dtype: torch.dtype) -> int:
    return size + SCALE_BYTES if dtype == torch.uint8 else size


def encode(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows` as a cache of `dtype` holds them."""
    if dtype != torch.uint8:
        return rows.to(dtype)
    rows = rows.float()
    scale = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=LEAST_SCALE).half()
    codes = (rows / scale + 128.5).to(torch.uint8)
    return torch.cat([codes, torch.cat([scale] * (SCALE_BYTES // 2), -1).view(torch.uint8)], -1)


def decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if stored.dtype != torch.uint8:
        return stored.to(dtype)
    scale = stored[..., -2:].view(torch.float16)
    return stored[..., :-SCALE_BYTES].to(dtype).sub_(128).mul_(scale)
