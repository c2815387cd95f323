"""Paged attention as a backend for transformers' own layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.shapes import AttentionShape

PAGED = "colab_llm_paged"


@dataclass(frozen=True)
class Step:
    """Travels down the tree as the keyword argument `step`."""

    batch: Batch
    attention: Iterator[tuple[AttentionShape, Tensor]]  # with its cache, in the order of the calls
    states: dict[int, Any]  # of recurrent layers, by slot
    kernels: KernelBackend


def paged_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *__: Any,
    step: Step,
    scaling: float | None = None,
    **___: Any,
) -> tuple[Tensor, None]:
    """The attention backend of transformers' own layers. Inputs are [1, heads, T, head size]."""
    (shape, cache), kernels, narrow = next(step.attention), step.kernels, value.shape[3]
    if narrow < shape.size:  # latent attention
        value = nn.functional.pad(value, (0, shape.size - narrow))
    qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], 1)
    qkv = qkv.to(kernels.dtype).contiguous()
    batch = step.batch.windowed if shape.window else step.batch
    if shape.reuses is None:
        kernels.rotate_and_store(qkv, cache, batch, None)
    scale = shape.size**-0.5 if scaling is None else float(scaling)
    attended = kernels.attend(qkv, cache, batch, scale, shape.window, shape.softcap)
    return attended[None, ..., :narrow].to(query.dtype).contiguous(), None


AttentionInterface.register(PAGED, paged_attention)
