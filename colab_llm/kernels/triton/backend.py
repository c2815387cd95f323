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
from colab_llm.kernels.shapes import AttentionShape, LinearShape, NormShape, Shape
from colab_llm.kernels.triton import attention, linear, norm
from colab_llm.kernels.triton.tiles import suits_tiles

MATMUL_TOKENS = (1, 11, 35)  # one count for each variant that the matmul compiles


@dataclass(frozen=True)
class DequantizeBackend(ReferenceBackend):
    """A Triton dequantize kernel, then cuBLAS and SDPA. It needs no tensor cores."""

    uses_tensor_cores: ClassVar[bool] = False

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, gated: bool
    ) -> Linear | None:
        packed = [each for each in weights if not isinstance(each, Tensor) and suits_tiles(each)]
        if len(packed) < len(weights):
            return super().linear_of(weights, bias, gated)
        if not linear.can_join(packed, gated):
            return None
        return linear.TiledLinear(packed, bias, gated, self.uses_tensor_cores)

    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        if isinstance(shape, LinearShape):
            backend, tokens = DequantizeBackend(self.dtype), [linear.FUSED_TOKENS + 1]
            run = partial(self_tests.check_linear, shape, backend, device, tokens)
            yield SelfTest("dequantize", "the dequantize kernel", run)


@dataclass(frozen=True)
class TritonBackend(DequantizeBackend):
    uses_tensor_cores: ClassVar[bool] = True

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.rms_norm(x, weight, eps)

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
        yield from super().self_tests(shape, device)
        match shape:
            case LinearShape():
                tokens = (*MATMUL_TOKENS, linear.FUSED_TOKENS + 1)
                run = partial(self_tests.check_linear, shape, self, device, tokens)
                yield SelfTest("eager", "the quantized matmul", run)
            case NormShape():
                run = partial(self_tests.check_norm, shape, self, device)
                yield SelfTest("eager", "the norm kernel", run)
            case AttentionShape():
                lengths = (2, attention.DECODE_KERNEL_TOKENS)  # the second is left to SDPA
                run = partial(self_tests.check_attention, shape, self, device, lengths)
                yield SelfTest("eager", "the attention kernel", run)
