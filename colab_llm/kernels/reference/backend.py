"""Plain torch as a kernel backend. It runs anywhere, and the others are tested against it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from colab_llm.kernels.backend import KernelBackend, Rotary, SelfTest
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.linear import Linear, Weight, fold_permutation
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.reference import attention, linear, recurrent
from colab_llm.kernels.reference.experts import SeparateExperts
from colab_llm.kernels.shapes import PLAIN_QKV, Activation, QkvLayout, Shape


@dataclass(frozen=True)
class ReferenceBackend(KernelBackend):
    @property
    def is_exact(self) -> bool:
        return self.dtype == torch.float32

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> Linear | None:
        weight, *others = weights
        if others:
            return None
        if isinstance(weight, Tensor):
            return linear.DenseLinear(weight.to(self.dtype), bias, activation)
        return linear.PlainLinear(weight, bias, activation)

    def experts(
        self, experts: Iterable[Expert], activation: Activation, routing: Routing
    ) -> ExpertLayer:
        folded = (fold_permutation(*expert) for expert in experts)
        layers = [(self.linear(up, activation), self.linear([down])) for up, down in folded]
        return SeparateExperts(layers, routing)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        normed = attention.rms_norm(x, weight, eps)
        return normed if residual is None else (residual + normed) * scale

    def gate(self, gate: Tensor, factor: Tensor, activation: Activation) -> Tensor:
        return activation(gate, factor)

    def gated_delta(
        self, qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        return recurrent.gated_delta(qkvz, ba, state, batch, weights)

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
        return iter(())


EXACT = ReferenceBackend(torch.float32)
