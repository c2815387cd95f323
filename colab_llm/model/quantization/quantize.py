"""Packs a plain weight as it loads: 4 bits a code, and 16 for the scale and zero of 32 codes."""

import torch
from torch import Tensor

from colab_llm.kernels.linear import CPU_SLICE, GPU_SLICE
from colab_llm.kernels.quantized import QuantizedWeight

GROUP = 32
# Each group's range is tried as this many steps. 15 is plain rounding, and more clips its ends.
STEPS = (15, 14.4, 15.4, 15.9, 16.5)


def quantize(weight: Tensor) -> Tensor | QuantizedWeight:
    """[N, K], on its own device, with little memory beside it. Unchanged if K does not suit."""
    n, k = weight.shape
    if k % GROUP:
        return weight
    groups = weight.reshape(-1, GROUP)
    codes = torch.empty_like(groups, dtype=torch.uint8)
    scale = groups.new_empty(len(groups), 1, dtype=torch.float16)
    count = (CPU_SLICE if weight.is_cpu else GPU_SLICE) // GROUP
    for start in range(0, len(groups), count):
        some = slice(start, start + count)
        codes[some], scale[some] = _search(groups[some].float())
    scale = scale.view(n, -1)
    return QuantizedWeight(codes.view(n, k), 4, GROUP, scale, (scale.view(torch.int16) & 15).byte())


def _search(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds to each grid, fits its scale by least squares, and keeps what leaves least error.

    The zero point goes into the scale's lowest four bits, which moves the scale by under 1%.
    """
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    span, middle = (high - low).clamp(min=1e-6), (high + low) / 2
    trials = []
    for steps in STEPS:
        zero = (7.5 - middle * steps / span).round().clamp(0, 15)
        values = (groups * (steps / span)).round_().clamp_(-zero, 15 - zero)
        along = torch.linalg.vecdot(values, groups)[:, None]
        scale = along / torch.linalg.vector_norm(values, dim=1, keepdim=True).square().clamp(min=1)
        trials.append(torch.stack([along * scale, scale, zero]))
    explained, scales, zeros = torch.cat(trials, 2)
    best = explained.argmax(1, keepdim=True)
    zero = zeros.gather(1, best).short()
    bits = scales.gather(1, best).half().view(torch.int16)
    scale = ((bits - zero + 8).clamp(min=16) & ~15 | zero).view(torch.float16)
    return (groups / scale).round_().add_(zero).clamp_(0, 15).byte(), scale
