"""Any family's RMS norm in one launch, where transformers' own takes about seven."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.self_tests import agree


def fuse_norms(tree: nn.Module, kernels: KernelBackend) -> set[int]:
    """Swaps those that are seen to compute the same, and returns their sizes."""
    sizes = set()
    for module in tree.modules():
        if found := _gain_and_eps(module):
            module.forward = partial(_normalise, kernels, *found)
            sizes.add(len(found[0]))
    return sizes


def _gain_and_eps(module: Any) -> tuple[Tensor, float] | None:
    """The gain is measured, since some families store it less one."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None:
        return None
    if not isinstance(weight, nn.Parameter):  # a buffer may be a placeholder of another size
        return None
    if weight.dim() != 1 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    gain = module(torch.full_like(weight, 1024)[None, None])[0, 0]
    # The second row is small enough for the eps to show.
    x = torch.randn(2, len(gain), device=gain.device) * gain.new_tensor([[1], [eps**0.5]])
    return (gain, eps) if agree(EXACT.rms_norm(x, gain, eps), module(x[None])[0], 1e-5) else None


def _normalise(kernels: KernelBackend, gain: Tensor, eps: float, hidden_states: Tensor) -> Tensor:
    rows = hidden_states.flatten(0, -2).contiguous()
    return kernels.rms_norm(rows, gain, eps).view(hidden_states.shape)
