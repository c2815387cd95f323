"""The work on either side of a matmul, in one launch each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels.shapes import Activation

BLOCK = tl.constexpr(1024)


class Owners(NamedTuple):
    """For a stack of experts: each row's expert, and `Tiles.directory`. Else both are None."""

    chosen: Tensor | None
    directory: Tensor | None


def prepare(
    x: Tensor,
    copies: int,
    width: int,
    permutations: Tensor | None,
    scales: Tensor | None,
    shrink: float,
    owners: Owners,
) -> tuple[Tensor, Tensor | None]:
    """x as a matmul takes it: permuted, padded and in float16, as [copies, rows, width].

    With EXL3's `scales`, [copies, width], each copy is scaled, rotated and shuffled for its rings.
    Float32 rows are divided by `shrink` times their largest value, and those divisors returned.
    """
    rows = len(x) if owners.chosen is None else owners.chosen.numel()
    out = x.new_empty(copies, rows, width, dtype=torch.float16)
    divisors = x.new_empty(rows) if x.dtype == torch.float32 else None
    _prepare[rows, triton.cdiv(width, BLOCK.value), copies](
        x, permutations, scales, out, divisors, *owners, shrink, rows // len(x), x.shape[1], width
    )
    return out, divisors


def finish(
    products: Tensor,
    y: Tensor,
    scale: Tensor | None,
    row_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation | None,
    interleaved: bool,
    owners: Owners,
) -> None:
    """Writes `residual + f(products * row_scale + bias)` to `y`, cut to the width of `y`.

    With EXL3's `scale`, the products are first rotated and scaled. An `activation` joins
    their two halves, or over 8 and 8 in turn if `interleaved`.
    """
    _finish[len(y), triton.cdiv(y.shape[1], BLOCK.value)](
        *(products, scale, row_scale, bias, residual, y, *owners),
        *(products.shape[1], y.shape[1], activation and tuple(activation), interleaved),
    )


def gate(gates: Tensor, factors: Tensor, activation: Activation) -> Tensor:
    y = torch.empty_like(gates)
    _gate[len(y), triton.cdiv(y.shape[1], BLOCK.value)](
        gates, factors, y, y.shape[1], factors.stride(0), tuple(activation)
    )
    return y


@triton.jit
def activate(gate: tl.tensor, factor: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`Activation`, given as a plain tuple."""
    SLOPE: tl.constexpr = ACTIVATION[0]
    CUBIC: tl.constexpr = ACTIVATION[1]
    LIMIT: tl.constexpr = ACTIVATION[2]
    SHIFT: tl.constexpr = ACTIVATION[3]
    if LIMIT < 1e30:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # minimum() would hide a NaN
        factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + SHIFT
    opening = gate * (SLOPE + CUBIC * gate * gate) if CUBIC != 0 else gate * SLOPE
    return gate * tl.sigmoid(opening) * factor


@triton.jit(do_not_specialize=["FACTORS", "N", "stride"])
def _gate(
    GATES: tl.tensor,
    FACTORS: tl.tensor,
    Y: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    token, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(GATES + token * N + n, n < N, 0)
    factors = tl.load(FACTORS + token * stride + n, n < N, 0)
    tl.store(Y + token * N + n, activate(gates, factors, ACTIVATION), n < N)


@triton.jit
def _rotate(x: tl.tensor) -> tl.tensor:
    """The Hadamard transform of each 128 values."""
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(7):
        x = tl.reshape(x, (BLOCK >> stage + 1, 2, 1 << stage))
        both = tl.sum(x, 1, keep_dims=True)
        x = tl.where(second, both - 2 * x, both)
    return tl.reshape(x, (BLOCK,)) * 128**-0.5


@triton.jit(do_not_specialize=["fanout"])
def _prepare(
    X: tl.tensor,
    PERMUTATIONS: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    DIVISORS: tl.tensor,
    CHOSEN: tl.tensor,
    DIRECTORY: tl.tensor,
    shrink: tl.tensor,
    fanout: tl.tensor,  # rows that are made of each row of x
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, copy = tl.program_id(0), tl.program_id(2)
    token, own = row // fanout, copy
    if CHOSEN is not None:
        place = tl.load(DIRECTORY + 4 * tl.load(CHOSEN + row))
        if place < 0:
            return
        own += place * tl.num_programs(2)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = k if PERMUTATIONS is None else tl.load(PERMUTATIONS + own * K + k, k < K, 0)
    x = tl.load(X + token * K + source, k < K, 0).to(tl.float32)
    if DIVISORS is not None:
        peak = tl.full((BLOCK,), 1e-20, tl.float32)
        for start in range(0, K, BLOCK):
            at = start + tl.arange(0, BLOCK)
            peak = tl.maximum(peak, tl.abs(tl.load(X + token * K + at, at < K, 0)))
        divisor = tl.max(peak) * shrink
        tl.store(DIVISORS + row, divisor)
        x /= divisor
    if SCALES is not None:
        x = _rotate(x * tl.load(SCALES + own * WIDTH + k, k < WIDTH, 0))
        k = k // 32 * 32 + k % 8 // 2 * 8 + k % 32 // 8 * 2 + k % 2
    tl.store(OUT + (copy * tl.num_programs(0) + row) * WIDTH + k, x, k < WIDTH)


@triton.jit
def _finish(
    PRODUCTS: tl.tensor,
    SCALE: tl.tensor,
    ROW_SCALE: tl.tensor,
    BIAS: tl.tensor,
    RESIDUAL: tl.tensor,
    Y: tl.tensor,
    CHOSEN: tl.tensor,
    DIRECTORY: tl.tensor,
    WIDTH: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    GATED: tl.constexpr = ACTIVATION is not None
    place = 0
    if CHOSEN is not None:
        place = tl.load(DIRECTORY + 4 * tl.load(CHOSEN + token))
        if place < 0:
            return
    sides: tl.tuple = ()
    for side in tl.static_range(2 if GATED else 1):
        at = (n // 8 * 2 + side) * 8 + n % 8 if INTERLEAVED else n + side * (WIDTH // 2)
        value = tl.load(PRODUCTS + token * WIDTH + at, at < WIDTH, 0).to(tl.float32)
        if SCALE is not None:
            value = _rotate(value) * tl.load(SCALE + place * WIDTH + at, at < WIDTH, 0)
        if ROW_SCALE is not None:
            value *= tl.load(ROW_SCALE + token)
        if BIAS is not None:
            value += tl.load(BIAS + (place * (2 if GATED else 1) + side) * N + n, n < N, 0)
        sides += (value,)
    y = activate(sides[0], sides[1], ACTIVATION) if GATED else sides[0]
    if RESIDUAL is not None:
        y += tl.load(RESIDUAL + token * N + n, n < N, 0)
    tl.store(Y + token * N + n, y, n < N)
