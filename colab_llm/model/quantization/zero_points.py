"""Whether zero points are the ones that their codes were rounded to, by the tensors alone.

Trained weights centre on 0, so a group's mean code lies near its zero point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from colab_llm.kernels.quantized import QuantizedWeight


def surely_right(weights: Sequence[QuantizedWeight]) -> bool:
    """True only if zero points one higher or lower are ruled out. In doubt, False.

    Random codes fail, because their means do not follow the zero points. So do weights that are
    off centre by about a step, because their means do not grow with the step.
    """
    means, spreads = [], []
    for weight in weights:
        offset, zero, scale = _groups(weight)
        if len(zero) < 64 or not (offset.mean().abs() < 0.25 and offset.var() < 0.75 * zero.var()):
            return False
        step = scale / scale.mean()
        means.append(offset * step)
        spreads.append(step - 1)
    # A zero point that is off by one moves a group's mean weight by its step: a slope of 1.
    products, squares = torch.cat(means) * torch.cat(spreads), torch.cat(spreads).square().sum()
    slope, error = products.sum() / squares, products.norm() / squares
    return bool(slope.abs() < 0.5 and slope.abs() + 6 * error < 1)


def _groups(weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor]:
    """Mean code less zero point, zero point and scale, of the whole groups that span 0."""
    assert weight.zero is not None
    codes = weight.codes.unfold(1, weight.group, weight.group)  # [N, G, group]
    scale, top = weight.scale[:, : codes.shape[1]].float(), (1 << weight.runs[0].bits) - 1
    zero = weight.zero[:, : codes.shape[1]].float()
    spanning = (zero > 0) & (zero < top)
    return (codes.float().mean(2) - zero)[spanning], zero[spanning], scale[spanning]
