"""What a model asks of the kernels. Layers declare it, and self-tests and compilers go by it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from colab_llm.kernels.blocks import MAX_RECURRENT_DRAFTS, STATE_RING
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.trellis import Codebook, Trellis

PlainKind = Literal["float16", "bfloat16", "float32"]
PLAIN_KINDS: dict[torch.dtype, PlainKind] = {getattr(torch, x): x for x in get_args(PlainKind)}
# A "tagged" scale has its zero point in its own lowest four bits.
# "mxfp4" is the "levels" of e2m1 with a byte a scale, for kernels that have a decoder for it.
Kind = (
    Literal["symmetric", "asymmetric", "tagged", "levels", "mxfp4", "e4m3"] | Codebook | PlainKind
)


class Activation(NamedTuple):
    """How a gated MLP joins its halves. SiLU, tanh GELU and gpt-oss's are all of this form."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, gate: Tensor, factor: Tensor) -> Tensor:
        if self == SILU:
            return torch.nn.functional.silu(gate) * factor
        dtype, gate = gate.dtype, gate.float().clamp(max=self.limit)
        opening = (gate * (self.slope + self.cubic * gate * gate)).sigmoid()
        return (gate * opening * (factor.clamp(-self.limit, self.limit) + self.shift)).to(dtype)


SILU = Activation()
GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class QkvLayout(NamedTuple):
    """The heads in a row of `qkv`: the queries, then the keys, then the values."""

    gated: bool = False  # each query is followed by a head whose sigmoid gates its output
    stored: int = 2  # 1: the keys, before their norm, are the values too. 0: it has neither

    def heads(self, width: int, kv_heads: int) -> int:
        return (width - self.stored * kv_heads) // (1 + self.gated)

    def width(self, heads: int, kv_heads: int) -> int:
        return heads * (1 + self.gated) + self.stored * kv_heads


PLAIN_QKV = QkvLayout()


@dataclass(frozen=True)
class WeightFormat:
    """All that the kernels for a weight are compiled for, and launched by."""

    kind: Kind
    n: int
    k: int
    bits: float  # 0 where it varies along the inputs: one kernel then serves every mix and group
    group: int = 0


@dataclass(frozen=True)
class LinearShape:
    """What sets a layer's launches apart from another's."""

    forms: tuple[WeightFormat, ...]
    permuted: bool = False
    bias: bool = False
    activation: Activation | None = None  # it is a gated MLP's first matrix
    residual: bool = False
    wide: bool = False  # it is given float32
    widens: bool = False  # it gives float32 for float16


@dataclass(frozen=True)
class ExpertsShape:
    gate_up: tuple[WeightFormat, ...]
    down: WeightFormat
    activation: Activation
    count: int
    top_k: int
    sigmoid: bool = False
    wide: bool = False  # its inner values are float32
    permuted: bool = False


@dataclass(frozen=True)
class NormShape:
    size: int
    dtype: torch.dtype
    residual: bool = False
    copies: int = 1
    of_sum: bool = False  # of two other norms


@dataclass(frozen=True)
class GateShape:
    activation: Activation


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    size: int
    window: int | None = None
    norms: bool = False
    softcap: float | None = None
    rotated: int = 0  # dimensions that our kernel rotates: none, if transformers' own layer does
    reuses: int | None = None  # the earlier call whose keys and values this one reads
    layout: QkvLayout = PLAIN_QKV
    interleaved: bool = False
    value_norm: bool = False
    sinks: bool = False


@dataclass(frozen=True)
class RecurrentShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution

    @property
    def is_supported(self) -> bool:
        sizes_suit = self.key_size % 16 == self.value_size % 16 == 0
        return sizes_suit and self.taps - 1 + MAX_RECURRENT_DRAFTS == STATE_RING

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def matrix_values(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def ring_values(self) -> int:
        return self.channels + 2 * self.value_heads

    @property
    def state_values(self) -> int:
        return self.matrix_values + STATE_RING * self.ring_values


Shape = LinearShape | ExpertsShape | NormShape | GateShape | AttentionShape | RecurrentShape


def kind_of(weight: QuantizedWeight | Trellis) -> Kind:
    if isinstance(weight, Trellis):
        return weight.codebook
    if weight.levels is not None:
        return "levels" if weight.bits == 4 else "e4m3"
    if weight.zero is None:
        return "symmetric"
    tags = weight.scale.half().view(torch.int16) & 15
    return "tagged" if bool((tags == weight.zero).all()) else "asymmetric"
