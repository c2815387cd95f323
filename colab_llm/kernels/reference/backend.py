"""Plain torch as a kernel backend. It runs anywhere, and the others are tested against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from colab_llm.kernels.backend import KernelBackend, Rotary, SelfTest
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.linear import Linear, Weight
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.reference import attention, linear
from colab_llm.kernels.shapes import Shape


@dataclass(frozen=True)
class ReferenceBackend(KernelBackend):
    cpu_int4: bool = False  # torch's CPU kernel, which is fast but rounds its inputs to bfloat16

    @property
    def is_exact(self) -> bool:
        return self.dtype == torch.float32 and not self.cpu_int4

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, gated: bool
    ) -> Linear | None:
        weight, *others = weights
        if others:
            return None
        if isinstance(weight, Tensor):
            return linear.dense_class(weight, self.dtype)(weight.to(self.dtype), bias, gated)
        if self.cpu_int4 and isinstance(weight, QuantizedWeight) and linear.CpuInt4.takes(weight):
            return linear.CpuInt4Linear(weight, bias, gated)
        return linear.PlainLinear(weight, bias, gated)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return attention.rms_norm(x, weight, eps)

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rotary: Rotary | None
    ) -> None:
        attention.rotate_and_store(qkv, cache, batch, rotary)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        softcap: float | None = None,
    ) -> Tensor:
        return attention.attend(qkv, cache, batch, scale, window, softcap)

    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        return iter(())


EXACT = ReferenceBackend(torch.float32)
