"""The one interface behind which devices differ: linear layers, attention, norms, self-tests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.kernels.kv_cache import row_length
from colab_llm.kernels.linear import JoinedLinear, Linear, Projection, Weight, join_biases, stack
from colab_llm.kernels.shapes import AttentionShape, Shape
from colab_llm.settings import Level


class Rotary(NamedTuple):
    cos: Tensor  # float32 [T, rotated]: the dimensions of a head past those stay as they are
    sin: Tensor
    norms: Tensor | None = None  # [2, head size]: RMS norm weights of q and k, applied first
    eps: float = 0.0


class SelfTest(NamedTuple):
    """Running it also compiles all that serving will launch for its shape."""

    level: Level  # if it fails, this level and those above it are ruled out
    what: str
    run: Callable[[], None]


@dataclass(frozen=True)
class KernelBackend(ABC):
    """`qkv` is [T, heads + 2 * KV heads, head size] throughout."""

    dtype: torch.dtype  # of plain weights, and of what the attention kernels take
    eight_bit_cache: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.eight_bit_cache else self.dtype

    @property
    def is_exact(self) -> bool:
        """Whether it rounds no more than float32 does."""
        return False

    def linear(self, parts: Sequence[Projection], gated: bool = False) -> Linear:
        """The fastest layer whose outputs are those of `parts` end to end."""
        weights, bias = stack([part.weight for part in parts]), join_biases(parts, self.dtype)
        if layer := self.linear_of(weights, bias, gated):
            return layer
        return JoinedLinear([self.linear([part]) for part in parts], gated)

    @abstractmethod
    def linear_of(
        self, weights: Sequence[Weight], bias: Tensor | None, gated: bool
    ) -> Linear | None:
        """None if several `weights` cannot share one layer."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the rows of x in float32, and give the result in the dtype of `weight`."""

    def new_cache(self, shape: AttentionShape, blocks: int, device: torch.device) -> Tensor:
        """Uninitialised, so that on a CPU a block takes no memory until it is used."""
        row = row_length(shape.size, self.cache_dtype)
        size = (blocks, 2, shape.kv_heads, BLOCK_SIZE, row)
        return torch.empty(size, dtype=self.cache_dtype, device=device)

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rotary: Rotary | None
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
    ) -> Tensor:
        """Attend from each token to the cache up to its own position: [T, heads, head size]."""

    @abstractmethod
    def self_tests(self, shape: Shape, device: torch.device) -> Iterator[SelfTest]:
        """The plainest level first, so that a failure rules out all that it should at once."""
