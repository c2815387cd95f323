"""torch's own 4-bit matmul for CPUs, which is vectorised for bfloat16 alone."""

import math
from functools import cache

import torch
from torch import Tensor

from colab_llm.kernels.quantized import QuantizedWeight

BLOCK = 64  # outputs that torch packs together, on a CPU with AVX-512
EXPANDED = 1 << 19  # weights at a time, so that they stay in the cache
MANY_TOKENS = 96  # from here, expanding the weight pays for itself


class CpuInt4:
    @staticmethod
    def takes(weight: QuantizedWeight) -> bool:
        n, k = weight.shape
        return weight.bits == 4 and not (weight.levels or n % 16 or k % 32 or weight.group % 32)

    def __init__(self, weight: QuantizedWeight) -> None:
        self.permutation, self.group = (
            weight.permutation,
            math.gcd(weight.group, weight.shape[1], 256),
        )
        weight = weight.in_groups_of(self.group)
        self.packed = torch._convert_weight_to_int4pack_for_cpu(weight.codes.int().contiguous(), 1)
        scale = weight.scale.bfloat16()  # it computes (code - 8) * scale + offset
        offset = scale * (0 if weight.zero is None else 8 - weight.zero.bfloat16())
        self.groups = torch.stack([scale.T, offset.T], -1).contiguous()  # [G, N, 2]

    def matmul(self, x: Tensor) -> Tensor:
        inputs = (
            (x if self.permutation is None else x.index_select(1, self.permutation))
            .bfloat16()
            .contiguous()
        )
        if len(x) < MANY_TOKENS or len(self.packed) % BLOCK or not _expanding_pays():
            y = torch._weight_int4pack_mm_for_cpu(inputs, self.packed, self.group, self.groups)
            return y.to(x.dtype)
        y, count = (
            x.new_empty(len(x), len(self.packed)),
            -(-EXPANDED // x.shape[1] // BLOCK) * BLOCK,
        )
        for start in range(0, len(self.packed), count):
            rows = slice(start, start + count)
            scale, offset = self.groups[:, None, rows].movedim(3, 0).contiguous()
            values = _centred(self.packed[rows]).bfloat16().unflatten(0, (-1, self.group))
            y[:, rows] = inputs @ torch.addcmul(offset, values, scale).flatten(0, 1)
        return y


def _centred(packed: Tensor) -> Tensor:
    """`code - 8` as [K, N]. A byte holds two outputs that are half a block apart."""
    pairs = packed.view(len(packed) // BLOCK, -1, BLOCK // 2).transpose(0, 1).contiguous()
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).view(torch.int8).sub_(8)


@cache
def _expanding_pays() -> bool:
    """It does where the CPU multiplies bfloat16 itself. The layout is torch's, so it is tried."""
    codes = torch.arange(2 * BLOCK * 32, dtype=torch.int32).view(-1, 32).square() % 251 % 16
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    return torch.cpu._is_avx512_bf16_supported() and torch.equal(_centred(packed) + 8, codes.T)
