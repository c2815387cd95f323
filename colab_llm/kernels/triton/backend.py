"""The GPU's two kernel backends. Each falls back on the one before it for what it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from colab_llm.kernels import self_tests
from colab_llm.kernels.backend import Rotary, SelfTest
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.linear import Linear, Weight
from colab_llm.kernels.reference.backend import ReferenceBackend
from colab_llm.kernels.shapes import (
    PLAIN_KINDS,
    PLAIN_QKV,
    Activation,
    ExpertsShape,
    LinearShape,
    QkvLayout,
    RecurrentShape,
    Shape,
)
from colab_llm.kernels.triton import attention, linear, norm, operands
from colab_llm.kernels.triton.tiles import suits_tiles

MATMUL_TOKENS = (1, 11, 35)  # one count for each variant that the matmul compiles


@dataclass(frozen=True)
class DequantizeBackend(ReferenceBackend):
    """A Triton dequantize kernel, then cuBLAS and SDPA. It needs no tensor cores."""

    uses_tensor_cores: ClassVar[bool] = False

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> Linear | None:
        packed = [each for each in weights if not isinstance(each, Tensor) and suits_tiles(each)]
        if len(packed) < len(weights):
            return super().linear_of(weights, bias, activation)
        if not linear.can_join(packed, activation is not None):
            return None
        return linear.TiledLinear(packed, bias, activation, self.uses_tensor_cores)

    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        if isinstance(shape, LinearShape) and _is_ours(shape):
            backend, tokens = DequantizeBackend(self.dtype), [linear.FUSED_TOKENS + 1]
            run = partial(self_tests.check_linear, shape, backend, device, tokens)
            yield SelfTest("dequantize", "the dequantize kernel", run)


@dataclass(frozen=True)
class TritonBackend(DequantizeBackend):
    uses_tensor_cores: ClassVar[bool] = True

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        return norm.rms_norms(x, weight[None], eps, residual, scale)[0]

    def rms_norms(self, x: Tensor, weights: Tensor, eps: float) -> Sequence[Tensor]:
        return norm.rms_norms(x, weights, eps).unbind()

    def gate(self, gate: Tensor, factor: Tensor, activation: Activation) -> Tensor:
        return operands.gate(gate, factor, activation)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        rotary: Rotary | None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> None:
        attention.rotate_and_store(qkv, cache, batch, rotary, layout)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> Tensor:
        return attention.attend(qkv, cache, batch, scale, window, softcap, sinks, layout)

    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        yield from super().self_tests(shape, device)
        if _is_ours(shape):
            tokens = (*MATMUL_TOKENS, linear.FUSED_TOKENS + 1)
            lengths = (2, attention.DECODE_KERNEL_TOKENS)  # the second is left to SDPA
            yield self_tests.of_shape("eager", shape, self, device, tokens, lengths)


def _is_ours(shape: Shape) -> bool:
    """Whether our kernels serve it. Plain weights are left to cuBLAS."""
    if isinstance(shape, LinearShape):
        return shape.forms[0].kind not in PLAIN_KINDS.values()
    return not isinstance(shape, ExpertsShape | RecurrentShape)
