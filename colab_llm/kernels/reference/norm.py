"""RMS norm in plain torch."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last axis in float32, and give the result in the dtype of `weight`."""
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(weight.dtype)
