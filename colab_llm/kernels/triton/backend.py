"""The GPU's two kernel backends. Each falls back on the one before it for what it lacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor

from colab_llm.kernels import self_tests
from colab_llm.kernels.backend import Rotary, SelfTest
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.linear import Linear, Weight
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.reference.backend import ReferenceBackend
from colab_llm.kernels.shapes import (
    PLAIN_KINDS,
    PLAIN_QKV,
    Activation,
    ExpertsShape,
    LinearShape,
    QkvLayout,
    Shape,
)
from colab_llm.kernels.triton import attention, linear, norm, operands, recurrent
from colab_llm.kernels.triton.experts import TiledExperts, suits_experts
from colab_llm.kernels.triton.tiles import fills_tiles, suits_tiles

MATMUL_TOKENS = (1, 11, 35)  # one count for each variant that the matmul compiles
EXPERT_TOKENS = (1, 20)  # the same for small and large jobs, among the few experts of a self-test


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
        if isinstance(shape, LinearShape) and not _is_plain(shape):
            backend, tokens = DequantizeBackend(self.dtype), [linear.FUSED_TOKENS + 1]
            run = partial(self_tests.check_linear, shape, backend, device, tokens)
            yield SelfTest("dequantize", "the dequantize kernel", run)


@dataclass(frozen=True)
class TritonBackend(DequantizeBackend):
    uses_tensor_cores: ClassVar[bool] = True

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> Linear | None:
        weight, *others = weights
        if not others and isinstance(weight, Tensor) and fills_tiles(*weight.shape):
            return linear.TiledLinear(weights, bias, activation, fused=True)
        return super().linear_of(weights, bias, activation)

    def experts(
        self, experts: Iterable[Expert], activation: Activation, routing: Routing
    ) -> ExpertLayer:
        first = next(rest := iter(experts))
        tiled = suits_experts(first.gate_up, True) and suits_experts([first.down], False)
        build = TiledExperts if tiled else super().experts
        return build(chain([first], rest), activation, routing)

    def gated_delta(
        self, qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        return recurrent.gated_delta(qkvz, ba, state, batch, weights)

    def rms_norm_of_sum(
        self,
        first: Tensor,
        second: Tensor,
        weights: Tensor,
        eps: float,
        residual: Tensor,
        scale: float,
    ) -> Tensor:
        return norm.rms_norm_of_sum(first, second, weights, eps, residual, scale)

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
            is_experts = isinstance(shape, ExpertsShape)
            tokens = EXPERT_TOKENS if is_experts else (*MATMUL_TOKENS, linear.FUSED_TOKENS + 1)
            lengths = (2, attention.DECODE_KERNEL_TOKENS)  # the second is left to SDPA
            yield self_tests.of_shape("eager", shape, self, device, tokens, lengths)


def _is_ours(shape: Shape) -> bool:
    """Whether our kernels serve it. A bare matmul of a plain weight is left to cuBLAS."""
    if isinstance(shape, LinearShape) and _is_plain(shape):
        form = shape.forms[0]
        return fills_tiles(form.n, form.k) and shape != LinearShape(shape.forms)
    return True


def _is_plain(shape: LinearShape) -> bool:
    return shape.forms[0].kind in PLAIN_KINDS.values()
