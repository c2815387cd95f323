"""The draw from whole rows of logits, in one pass."""

from typing import Any

import numpy as np

from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.rowwise import over_a_row
from colab_llm.kernels.cpu.simd import (
    F32,
    I32,
    LANES,
    Value,
    read_float,
    read_int64,
    unrolled,
    write_int64,
)


@over_a_row
def _best(
    at: Value, lanes: int | None, state: list[Value], logits: Value, noise: Value, how: list[Value]
) -> list[Value]:
    """For each lane the highest score, its first token, and whether a logit was NaN or +inf."""
    (scores, tokens, broken), (temperature, noisiness) = state, how
    own = scores.like((logits + at).load(F32, lanes))
    score = (own / temperature).add_product((noise + at).load(F32, lanes), noisiness)
    token = at.constant(I32, range(LANES) if lanes else [0] * LANES) + (at >> 2).convert(
        "trunc", I32
    )
    is_better = score > scores
    return [
        score.where(is_better, scores),
        token.where(is_better, tokens),
        broken.where(own < np.inf, 1),
    ]


@unrolled
def _nothing_yet(anything: Value) -> list[Value]:
    return [anything.zeros().like(-np.inf), anything.zeros(I32), anything.zeros(I32)]


@unrolled
def _winner(state: list[Value]) -> Value:
    scores, tokens, broken = state
    highest = scores.fold(Value.at_least)
    first = tokens.like(2**31 - 1).where(scores < highest, tokens).fold(Value.at_most)
    return first.where((broken.fold(Value.at_least) < 1) & (highest > -np.inf), -1)


@kernel
def draw() -> Any:
    @native
    def run(
        row: int,
        _: Address,
        logits: Address,
        vocabulary: int,
        temperatures: Address,
        offsets: Address,
        noise: Address,
        tokens: Address,
    ) -> None:
        own, temperature = logits + 4 * row * vocabulary, read_float(temperatures, row)
        how = (temperature, np.float32(1)) if temperature else (np.float32(1), np.float32(0))
        window = noise + 4 * read_int64(offsets, row)
        write_int64(tokens, row, _winner(_best(vocabulary, _nothing_yet(0), (own, window, how))))

    return run
