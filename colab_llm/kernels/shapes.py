"""What a model asks of the kernels. Layers declare it, and self-tests and compilers go by it."""

from dataclasses import dataclass
from typing import Literal

import torch

from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.trellis import Codebook, Trellis

# A "tagged" scale has its zero point in its own lowest four bits.
Kind = Literal["symmetric", "asymmetric", "tagged", "levels", "e4m3"] | Codebook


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
    gated: bool = False
    residual: bool = False
    wide: bool = False  # it is given float32


@dataclass(frozen=True)
class NormShape:
    size: int
    dtype: torch.dtype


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


Shape = LinearShape | NormShape | AttentionShape


def kind_of(weight: QuantizedWeight | Trellis) -> Kind:
    if isinstance(weight, Trellis):
        return weight.codebook
    if weight.levels is not None:
        return "levels" if weight.bits == 4 else "e4m3"
    if weight.zero is None:
        return "symmetric"
    tags = weight.scale.half().view(torch.int16) & 15
    return "tagged" if bool((tags == weight.zero).all()) else "asymmetric"
