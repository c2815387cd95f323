"""The one interface behind which devices differ: linear layers, attention, norms, self-tests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.kv_cache import row_length
from colab_llm.kernels.linear import JoinedLinear, Linear, Projection, Weight, join_biases, stack
from colab_llm.kernels.low_rank import AdapterSelection, StackedAdaptedLinear, Update
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.shapes import PLAIN_QKV, Activation, AttentionShape, QkvLayout, Shape
from colab_llm.kernels.transfer import send
from colab_llm.settings import Level


class Rotary(NamedTuple):
    cos: Tensor  # float32 [T, rotated]: the dimensions of a head past those stay as they are
    sin: Tensor
    norms: Tensor | None = None  # [2, head size]: RMS norm weights of q and k, applied first
    eps: float = 0.0
    interleaved: bool = False  # neighbours turn together, and not the two halves
    value_norm: bool = False  # the values get an RMS norm with no weight


Layers = Callable[[Batch, list[Tensor]], Tensor]  # from inputs that have a row for each token


class SelfTest(NamedTuple):
    """Running it also compiles all that serving will launch for its shape."""

    level: Level  # if it fails, this level and those above it are ruled out
    what: str
    run: Callable[[], None]


@dataclass(frozen=True)
class KernelBackend(ABC):
    """`qkv` is [T, heads as its `QkvLayout` has them, head size] throughout."""

    dtype: torch.dtype  # of plain weights, and of what the attention kernels take
    eight_bit_cache: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.eight_bit_cache else self.dtype

    @property
    def embedding_dtype(self) -> torch.dtype | None:
        """None for as it is stored."""
        return self.dtype

    def use_threads(self, count: int) -> None:
        """For the work that it does on the CPU."""
        torch.set_num_threads(count)

    @property
    def is_exact(self) -> bool:
        """Whether it rounds no more than float32 does."""
        return False

    def linear(self, parts: Sequence[Projection], activation: Activation | None = None) -> Linear:
        """The fastest layer whose outputs are those of `parts` end to end."""
        weights, bias = stack([part.weight for part in parts]), join_biases(parts, self.dtype)
        if layer := self.linear_of(weights, bias, activation):
            return layer
        return JoinedLinear([self.linear([part]) for part in parts], activation)

    @abstractmethod
    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> Linear | None:
        """None if several `weights` cannot share one layer."""

    def adapted_linear(
        self,
        parts: Sequence[Projection],
        activation: Activation | None,
        updates: Sequence[Update],
        selection: AdapterSelection | None,
    ) -> Linear:
        """`linear`, with adapters' updates."""

        def dense(weight: Tensor) -> Linear:
            return self.linear([Projection(weight.to(self.dtype))])

        base, outputs = self.linear(parts), sum(part.weight.shape[0] for part in parts)
        return StackedAdaptedLinear(base, activation, updates, selection, outputs, dense)

    @abstractmethod
    def experts(
        self, experts: Iterable[Expert], activation: Activation, routing: Routing
    ) -> ExpertLayer:
        """`experts` is read once, and each is packed before the next is asked for."""

    @abstractmethod
    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        """The rows of x normalised in float32, as the dtype of `weight`.

        With a `residual`, the result is their sum times `scale`.
        """

    def rms_norms(self, x: Tensor, weights: Tensor, eps: float) -> Sequence[Tensor]:
        return [self.rms_norm(x, weight, eps) for weight in weights]

    def rms_norm_of_sum(
        self,
        first: Tensor,
        second: Tensor,
        weights: Tensor,
        eps: float,
        residual: Tensor,
        scale: float,
    ) -> Tensor:
        """`rms_norm` of the sum of two others. `weights` has theirs, and then its own."""
        total = self.rms_norm(second, weights[1], eps, self.rms_norm(first, weights[0], eps))
        return self.rms_norm(total, weights[2], eps, residual, scale)

    @abstractmethod
    def gate(self, gate: Tensor, factor: Tensor, activation: Activation) -> Tensor:
        """All are float32 [T, size], and the rows of `factor` may lie apart."""

    @abstractmethod
    def gated_delta(
        self, qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        """A recurrent layer between its matmuls. `state` is [slots, state values], and moves on."""

    def draw(
        self, logits: Tensor, temperatures: list[float], offsets: list[int], noise: Tensor
    ) -> Tensor:
        """int64 [T]: the argmax of each row over its temperature, plus `noise` from its offset on.

        A temperature of 0 adds no noise. A row whose largest logit is not finite gives -1.
        """
        highest, tokens = logits.max(1)
        if noisy := [row for row, temperature in enumerate(temperatures) if temperature]:
            sent = [(row, offsets[row]) for row in noisy]
            rows, starts = send(sent, np.int64, logits.device).T
            scale = send([temperatures[row] for row in noisy], np.float32, logits.device)
            own = (logits if len(noisy) == len(logits) else logits[rows]) / scale[:, None]
            tokens[rows] = own.add_(noise.unfold(0, logits.shape[1], 1)[starts]).max(1).indices
        return tokens.where(highest.isfinite(), -1)

    def trace(self, layers: Layers) -> Layers:
        """The same function, perhaps faster. It must call this backend and nothing else."""
        return layers

    def new_cache(self, shape: AttentionShape, blocks: int, device: torch.device) -> Tensor:
        """Uninitialised, so that on a CPU a block takes no memory until it is used."""
        row = row_length(shape.size, self.cache_dtype)
        size = (blocks, 2, shape.kv_heads, BLOCK_SIZE, row)
        return torch.empty(size, dtype=self.cache_dtype, device=device)

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        rotary: Rotary | None,
        layout: QkvLayout = PLAIN_QKV,
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache."""

    @abstractmethod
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
        """Attend from each token to the cache up to its own position: [T, heads, head size].

        `sinks` is float32 [heads]: a score that takes part in the softmax, with no value.
        """

    @abstractmethod
    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        """The plainest level first, so that a failure rules out all that it should at once."""
