"""The ladder of kernel levels, from fastest to plainest, and what each one runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.reference import attention, norm
from colab_llm.kernels.reference.attention import Rotary
from colab_llm.settings import Level


@dataclass(frozen=True)
class Kernels:
    dtype: torch.dtype  # of plain weights, and of what the attention kernels take
    int4: Literal["tensor cores", "dequantize", "cpu", "plain"] = "plain"
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = norm.rms_norm
    rotate_and_store: Callable[[Tensor, Tensor, Batch, Rotary | None], None] = (
        attention.rotate_and_store
    )
    attend: Callable[[Tensor, Tensor, Batch, float, int | None, float | None], Tensor] = (
        attention.attend
    )


def kernels_at(level: Level, dtype: torch.dtype, cpu_int4: bool = False) -> Kernels:
    """`cpu_int4` allows torch's CPU kernel, which is fast but rounds its inputs to bfloat16."""
    if level == "torch":
        return Kernels(dtype, "cpu" if cpu_int4 else "plain")
    if level == "dequantize":
        return Kernels(dtype, "dequantize")
    from colab_llm.kernels.triton import attention as attention_triton
    from colab_llm.kernels.triton import norm as norm_triton

    return Kernels(
        dtype,
        "tensor cores",
        norm_triton.rms_norm,
        attention_triton.rotate_and_store,
        attention_triton.attend,
    )
