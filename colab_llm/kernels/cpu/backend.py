"""The CPU's kernel backend. Activations are float32, and weights stay as they were stored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from colab_llm.kernels import self_tests
from colab_llm.kernels.backend import KernelBackend, Layers, Rotary, SelfTest
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.cpu import attention, low_rank, recurrent, rowwise, sampling
from colab_llm.kernels.cpu.experts import PanelExperts
from colab_llm.kernels.cpu.linear import PanelLinear
from colab_llm.kernels.cpu.memory import aligned_bytes
from colab_llm.kernels.cpu.pool import thread_pool
from colab_llm.kernels.cpu.program import Traced, launching
from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.linear import Linear, Projection, Weight
from colab_llm.kernels.low_rank import AdapterSelection, Update
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.shapes import (
    PLAIN_QKV,
    Activation,
    AttentionShape,
    ExpertsShape,
    LinearShape,
    QkvLayout,
    Shape,
    WeightFormat,
)

TOKEN_COUNTS = (1, 2, 11)  # between them, every size of tile


@dataclass(frozen=True)
class NumbaBackend(KernelBackend):
    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.eight_bit_cache else torch.float16

    @property
    def embedding_dtype(self) -> None:
        return None

    def use_threads(self, count: int) -> None:
        """torch keeps to one, or its spinning threads would take the cores from ours."""
        torch.set_num_threads(1)
        thread_pool().use(count)

    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> Linear:
        return PanelLinear(weights, bias, activation)

    def adapted_linear(
        self,
        parts: Sequence[Projection],
        activation: Activation | None,
        updates: Sequence[Update],
        selection: AdapterSelection | None,
    ) -> Linear:
        return low_rank.StreamedAdaptedLinear(self.linear(parts), activation, updates, selection)

    def experts(
        self, experts: Iterable[Expert], activation: Activation, routing: Routing
    ) -> ExpertLayer:
        return PanelExperts(experts, activation, routing)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        with launching(len(x)) as program:
            return rowwise.rms_norm(program, x, weight, eps, residual, scale)

    def gate(self, gate: Tensor, factor: Tensor, activation: Activation) -> Tensor:
        with launching(len(gate)) as program:
            return rowwise.gate(program, gate, factor, activation)

    def gated_delta(
        self, qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        with launching(len(qkvz)) as program:
            return recurrent.gated_delta(program, qkvz, ba, state, batch, weights)

    def new_cache(self, shape: AttentionShape, blocks: int, device: torch.device) -> Tensor:
        padded = AttentionShape(shape.heads, shape.kv_heads, attention.padded_size(shape.size))
        like = super().new_cache(padded, blocks, torch.device("meta"))
        return torch.from_numpy(aligned_bytes(like.nbytes)).view(like.dtype).view(like.shape)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        rotary: Rotary | None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> None:
        with launching(len(qkv)) as program:
            attention.rotate_and_store(program, qkv, cache, batch, rotary, layout)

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
        with launching(len(qkv)) as program:
            how = scale, window, softcap, sinks
            return attention.attend(program, qkv, cache, batch, how, layout)

    def draw(
        self, logits: Tensor, temperatures: list[float], offsets: list[int], noise: Tensor
    ) -> Tensor:
        assert logits.is_contiguous() and logits.dtype == torch.float32
        scales, starts = np.array(temperatures, np.float32), np.array(offsets, np.int64)
        tokens = torch.empty(len(offsets), dtype=torch.int64)
        with launching(len(offsets)) as program:
            settings = scales.ctypes.data, starts.ctypes.data
            program.launch(sampling.draw(), logits, logits.shape[1], *settings, noise, tokens)
        return tokens

    def trace(self, layers: Layers) -> Layers:
        return Traced(layers)

    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        yield self_tests.of_shape("numba", _small(shape), self, device, TOKEN_COUNTS, (2, 30))


def _small(shape: Shape) -> Shape:
    """Nothing is compiled for a size, so a small one tests the same code in less time."""

    def resized(form: WeightFormat, n: int, k: int) -> WeightFormat:
        return replace(form, n=n, k=k, group=64 * bool(form.group))

    if isinstance(shape, LinearShape):
        return replace(shape, forms=tuple(resized(form, 136, 256) for form in shape.forms))
    if isinstance(shape, ExpertsShape):
        gate_up = tuple(resized(form, 256 // len(shape.gate_up), 128) for form in shape.gate_up)
        return replace(shape, gate_up=gate_up, down=resized(shape.down, 128, 128))
    if isinstance(shape, AttentionShape) and shape.window:
        return replace(shape, window=min(shape.window, 300))
    return shape
