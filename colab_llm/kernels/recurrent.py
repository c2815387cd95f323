"""The gated delta rule, Qwen3.5's recurrent mixer: its weights, and the state that it keeps.

A slot's state is float32: a matrix for each value head, then a ring of the latest tokens' inputs,
indexed by position. The ring feeds the short convolution. It also lets the matrices lag behind:
draft tokens never change them, and the next step replays those that were accepted (`Chunk.lag`).
"""

from typing import NamedTuple

from torch import Tensor

from colab_llm.kernels.blocks import STATE_RING
from colab_llm.kernels.shapes import RecurrentShape


class DeltaWeights(NamedTuple):
    """All are float32."""

    shape: RecurrentShape
    taps: Tensor  # [taps, channels], the oldest token's first
    decay_rate: Tensor  # [value heads]: the log of a step's decay is this times a softplus
    decay_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    eps: float


def split_state(state: Tensor, shape: RecurrentShape) -> tuple[Tensor, Tensor]:
    """The matrices [slots, value heads, key size * value size] and the rings [slots, ring, inputs].

    An entry of a ring is the token's q, k and v before the convolution, then its b and a.
    """
    matrices, rings = state.split([shape.matrix_values, STATE_RING * shape.ring_values], 1)
    return matrices.unflatten(1, (shape.value_heads, -1)), rings.unflatten(1, (STATE_RING, -1))
