"""Tiles written out in float16, for cuBLAS. With no inline PTX, this can outlive the matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels.triton.decoders import FP4_HIGH, FP4_LOW, hash_state
from colab_llm.kernels.triton.matmul import WIDTHS
from colab_llm.kernels.triton.tiles import STEP, Tiles


def dequantize(weight: Tiles) -> Tensor:
    """[N, K] with their padding, for the same x as the matmul takes."""
    form, words = weight.form, weight.words
    if weight.is_plain:
        return words.view(torch.float16).view(weight.rows, -1)
    dense = words.new_empty(weight.rows, weight.steps * STEP, dtype=torch.float16)
    _dequantize[weight.steps, len(words)](
        *(words, weight.groups, weight.table, dense, weight.steps),
        *(form.kind, int(32 * form.bits), form.group),
        num_warps=1,
    )
    return dense


@triton.jit(do_not_specialize=["steps"])
def _dequantize(
    W: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    Y: tl.tensor,
    steps: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    step, tile = tl.program_id(0), tl.program_id(1)
    # As [16, 64], so that a warp writes whole lines of memory.
    Y += ((tile * 16 + tl.arange(0, 16)[:, None]) * steps + step) * 64 + tl.arange(0, 64)[None, :]
    k = step * 64 + tl.arange(0, 8)[None, :, None] * 8
    if GROUPS is None:
        tl.store(Y, _trellis(W + (tile * steps + step) * WORDS, KIND, WORDS // 4))
    elif KIND == "mxfp4":
        tl.store(Y, _mxfp4(W + (tile * steps + step) * WORDS, GROUPS + (tile * steps + step) * 16))
    elif WORDS:
        group = tile * tl.cdiv(steps * 64, GROUP) + k // GROUP
        at = W + (tile * steps + step) * WORDS
        tl.store(Y, _codes(at, GROUPS, TABLE, group, KIND, WORDS // 32))
    else:
        group = tile * tl.load(TABLE + 1) + (k >> tl.load(TABLE))
        for run in tl.static_range(len(WIDTHS.value)):
            within = step - tl.load(TABLE + 3 + 3 * run)
            if (within >= 0) & (within < tl.load(TABLE + 4 + 3 * run)):
                first = tile * tl.load(TABLE + 2) + tl.load(TABLE + 5 + 3 * run)
                at = W + first + within * 32 * WIDTHS[run]
                tl.store(Y, _codes(at, GROUPS, TABLE, group, KIND, WIDTHS[run]))


@triton.jit
def _indices() -> tl.tuple:
    """For [16 rows, 8 octets of inputs, 8]: the row, its lane, the first pair, and 0 to 7."""
    row, octet = tl.arange(0, 16)[:, None, None], tl.arange(0, 8)[None, :, None]
    return (
        row,
        row % 8 * 4 + octet % 4,
        octet // 4 * 8 + row // 8 * 4,
        tl.arange(0, 8)[None, None, :],
    )


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _plane(
    plane: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr, LOW: tl.constexpr
) -> tl.tensor:
    _, lane, pair, i = _indices()
    word = tl.load(plane + lane * WIDTH + pair * WIDTH // 16)
    word >>= (pair * WIDTH & 8) + pair % (8 // WIDTH) * LOW // 8 * WIDTH  # to the first pair
    spread = i // 2 * LOW
    at = spread if WIDTH == 4 else spread % 8 + spread // 8 * WIDTH
    return word >> (4 * i if KIND == "levels" else at + i % 2 * 16) & (1 << WIDTH) - 1


@triton.jit
def _codes(
    step: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    row = _indices()[0]
    at = GROUPS + (group * 8 + row % 8) * (4 if KIND == "asymmetric" else 2) + row // 8
    scale, code = tl.load(at), _plane(step, KIND, LOW, LOW)
    if BITS > LOW:
        code |= _plane(step + 32 * LOW, KIND, BITS - LOW, LOW) << LOW
    if KIND == "levels":
        levels = TABLE.to(tl.pointer_type(tl.uint8)) + code
        value = _as_half(tl.load(levels + 16).to(tl.int32) << 8 | tl.load(levels))
    elif KIND == "e4m3":
        value = _as_half(code + (code & 128) << 7)
    else:  # 0x6400 plus a code is the float16 1024 plus that code
        zero = tl.full((), 1 << BITS - 1, tl.int16)
        if KIND != "symmetric":
            zero = scale & 15 if KIND == "tagged" else tl.load(at + 2)
        value = _as_half(code | 0x6400) - _as_half(zero | 0x6400)
    return tl.reshape(value * _as_half(scale), (16, 64))


@triton.jit
def _mxfp4(step: tl.tensor, scales: tl.tensor) -> tl.tensor:
    row, lane, pair, i = _indices()
    word = tl.load(step + lane * 4 + pair // 4)
    size, sign = word >> 4 * i & 7, word >> i % 4 * 8 + 7 - i // 4 * 4 & 1
    high = tl.where(size < 4, FP4_LOW, FP4_HIGH) >> size % 4 * 8 & 255
    scale = tl.load(scales.to(tl.pointer_type(tl.uint8)) + row % 8 * 4 + pair // 4).to(tl.int32)
    return tl.reshape(_as_half(sign << 15 | high << 8) * _as_half(scale << 8), (16, 64))


@triton.jit
def _trellis(step: tl.tensor, KIND: tl.constexpr, RING: tl.constexpr) -> tl.tensor:
    _, lane, pair, i = _indices()
    end = (lane * 8 + pair % 8 + i % 4 + 1) * RING // 8
    ring, last = step + pair // 8 * 2 + i // 4, (end - 1) // 32
    low = tl.load(ring + last * 4).to(tl.uint32)
    high = tl.load(ring + tl.where(last > 0, last - 1, RING - 1) * 4).to(tl.uint32)
    state = ((high.to(tl.uint64) << 32 | low) >> (-end & 31)).to(tl.uint32) & 0xFFFF
    hashed = hash_state(state, KIND)
    if KIND == "mul1":
        sums = (hashed & 0x00FF00FF) + (hashed >> 8 & 0x00FF00FF)
        total = _as_half(sums + (sums >> 16) + 0x6400).to(tl.float32)
        value = (total * 0.00676727294921875 - 10.3828125).to(tl.float16)  # 0x1EEE and 0xC931
    else:
        hashed = hashed & 0x8FFF8FFF ^ 0x3B603B60
        value = _as_half(hashed) + _as_half(hashed >> 16)
    return tl.reshape(value, (16, 64))
