"""The gated delta rule in two launches: the matrices, and then the gated norm and the ring.

A program holds some columns of one head's matrix in registers and walks through a chunk's tokens,
so a step reads and writes the state once. Prefill takes the same kernel. The chunked form would
turn its 4 multiply-adds for each token and entry into at least as many in matmuls, for which a T4
has no float32 tensor cores, and would add some 25 launches for every 64 tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels import blocks
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.recurrent import DeltaWeights

RING = tl.constexpr(blocks.STATE_RING)
TAPS = tl.constexpr(blocks.STATE_RING - blocks.MAX_RECURRENT_DRAFTS + 1)
# These are slices at any offset. Specialising on their alignment would compile in mid-request.
INDICES = ["POSITIONS", "REMAINING", "LEADS", "SLOTS", "DRAFTS"]


def gated_delta(
    qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
) -> Tensor:
    shape, tokens = weights.shape, len(qkvz)
    heads, size = shape.value_heads, shape.value_size
    sizes = shape.key_heads, heads, shape.key_size, size
    mixed = qkvz.new_empty(tokens, heads * size, dtype=torch.float32)
    y = qkvz.new_empty(tokens, heads * size)
    columns = 16 if size % 32 else 32
    leading = batch.spans[-1].row + 1 if batch.spans else tokens  # no later row starts a chunk
    _delta_rule[size // columns, heads, leading](
        *(qkvz, ba, state, mixed, batch.positions, batch.remaining, batch.leads, batch.slots),
        *(batch.drafts, weights.taps, weights.decay_rate, weights.decay_bias, state.stride(0)),
        *(*sizes, triton.next_power_of_2(shape.key_size), columns),
        num_warps=4 if shape.key_size > 32 else 1,
        maxnreg=168,  # left alone, ptxas may stop at 128 and spill
    )
    _norm_and_ring[tokens, heads](
        *(qkvz, ba, state, mixed, y, batch.positions, batch.remaining, batch.slots),
        *(weights.norm, weights.eps, state.stride(0), *sizes, triton.next_power_of_2(size)),
        triton.next_power_of_2(triton.cdiv(shape.ring_values, heads)),
        num_warps=1,
    )
    return y


@triton.jit
def _input(
    new: tl.tensor,
    ring: tl.tensor,
    at: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRY: tl.constexpr,
) -> tl.tensor:
    """Of the token at `at`: from the step's rows, which start at `position`, or from the ring."""
    given = tl.load(new + (at - position) * WIDTH, live & (at >= position), 0.0)
    kept = tl.load(ring + (at & RING - 1) * ENTRY, live & (at < position) & (at >= 0), 0.0)
    return given.to(tl.float32) + kept


@triton.jit
def _convolve(window: tl.tuple, taps: tl.tuple) -> tl.tensor:
    total = window[0] * taps[0]
    for tap in tl.static_range(1, TAPS):
        total += window[tap] * taps[tap]
    return total * tl.sigmoid(total)


@triton.jit
def _add_two(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def _add_three(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor
) -> tl.tuple:
    return a + d, b + e, c + f


@triton.jit(do_not_specialize=INDICES)
def _delta_rule(
    QKVZ: tl.tensor,
    BA: tl.tensor,
    STATE: tl.tensor,
    MIXED: tl.tensor,
    POSITIONS: tl.tensor,
    REMAINING: tl.tensor,
    LEADS: tl.tensor,
    SLOTS: tl.tensor,
    DRAFTS: tl.tensor,
    FILTERS: tl.tensor,
    DECAY_RATE: tl.tensor,
    DECAY_BIAS: tl.tensor,
    stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    WIDTH: tl.constexpr = CHANNELS + HEADS * V
    ENTRY: tl.constexpr = CHANNELS + 2 * HEADS
    head, row = tl.program_id(1), tl.program_id(2)
    leads, position = tl.load(LEADS + row), tl.load(POSITIONS + row)
    start, end = position + 1 - leads, position + tl.load(REMAINING + row)
    committed, slot = end - tl.load(DRAFTS + row), tl.load(SLOTS + row).to(tl.int64)
    if leads == 0:
        return
    i, j = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    stored = STATE + slot * stride + (head * K + i[:, None]) * V + j[None, :]
    matrix = tl.load(stored, (i[:, None] < K) & (start > 0), 0.0)
    ring, new = STATE + slot * stride + HEADS * K * V, QKVZ + row * WIDTH
    query = head // (HEADS // KEY_HEADS) * K + i
    # Each of these has an entry for q, k and v.
    channels = (query, query + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V + j)
    lives = (i < K, i < K, j < V)
    taps: tl.tuple = ()
    windows: tl.tuple = ()
    for n in tl.static_range(3):
        own_taps: tl.tuple = ()
        window: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            own_taps += (tl.load(FILTERS + tap * CHANNELS + channels[n], lives[n], 0.0),)
            at, channel = start + 1 - TAPS + tap, channels[n]
            window += (_input(new + channel, ring + channel, at, position, lives[n], WIDTH, ENTRY),)
        taps, windows = taps + (own_taps,), windows + (window,)  # noqa: RUF005
    new_b, ring_b = BA + row * 2 * HEADS + head, ring + CHANNELS + head
    b = _input(new_b, ring_b, start, position, start < end, 2 * HEADS, ENTRY)
    a = _input(new_b + HEADS, ring_b + HEADS, start, position, start < end, 2 * HEADS, ENTRY)
    rate, bias = tl.load(DECAY_RATE + head), tl.load(DECAY_BIAS + head)
    for now in range(start, end):
        q, k = _convolve(windows[0], taps[0]), _convolve(windows[1], taps[1])
        v, beta = _convolve(windows[2], taps[2]), tl.sigmoid(b)
        decay = tl.exp(rate * tl.where(a + bias > 20, a + bias, tl.log(1 + tl.exp(a + bias))))
        # The next token's inputs are on their way while this one's are used.
        more = now + 1 < end
        moved: tl.tuple = ()
        for n in tl.static_range(3):
            wanted, column = lives[n] & more, channels[n]
            latest = _input(new + column, ring + column, now + 1, position, wanted, WIDTH, ENTRY)
            moved += ((windows[n][1], windows[n][2], windows[n][3], latest),)
        windows = moved
        b = _input(new_b, ring_b, now + 1, position, more, 2 * HEADS, ENTRY)
        a = _input(new_b + HEADS, ring_b + HEADS, now + 1, position, more, 2 * HEADS, ENTRY)
        # q and k get their unit length late, so that no sum waits for another.
        qq, kk, qk = tl.reduce((q * q, k * k, q * k), 0, _add_three)
        by_q, by_k = tl.reduce((matrix * q[:, None], matrix * k[:, None]), 0, _add_two)
        unit_q, unit_k = tl.rsqrt(qq + 1e-6) * K**-0.5, tl.rsqrt(kk + 1e-6)
        update = beta * (v - decay * unit_k * by_k) * unit_k
        matrix = matrix * decay + k[:, None] * update[None, :]
        output = unit_q * (decay * by_q + qk * update)
        tl.store(MIXED + ((row + now - position) * HEADS + head) * V + j, output, now >= position)
        if now + 1 == committed:
            tl.store(stored, matrix, i[:, None] < K)


@triton.jit(do_not_specialize=["POSITIONS", "REMAINING", "SLOTS"])
def _norm_and_ring(
    QKVZ: tl.tensor,
    BA: tl.tensor,
    STATE: tl.tensor,
    MIXED: tl.tensor,
    Y: tl.tensor,
    POSITIONS: tl.tensor,
    REMAINING: tl.tensor,
    SLOTS: tl.tensor,
    NORM: tl.tensor,
    eps: tl.tensor,
    stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,  # of a ring's entry, for each head's program
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    ENTRY: tl.constexpr = CHANNELS + 2 * HEADS
    row, head, j = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    remaining, new = tl.load(REMAINING + row), QKVZ + row * (CHANNELS + HEADS * V)
    position, slot = tl.load(POSITIONS + row), tl.load(SLOTS + row).to(tl.int64)
    at = (row * HEADS + head) * V + j
    x = tl.load(MIXED + at, (j < V) & (remaining > 0), 0.0)
    z = tl.load(new + CHANNELS + head * V + j, j < V, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / V + eps) * tl.load(NORM + j, j < V, 0.0)
    channel = head * SHARE + tl.arange(0, SHARE)
    kept = (channel < ENTRY) & (remaining > 0) & (remaining <= RING)
    qkv = tl.load(new + channel, kept & (channel < CHANNELS), 0.0)
    ba = tl.load(BA + row * 2 * HEADS + channel - CHANNELS, kept & (channel >= CHANNELS), 0.0)
    tl.store(Y + at, normed * z * tl.sigmoid(z), j < V)
    entry = STATE + slot * stride + HEADS * K * V + position % RING * ENTRY
    tl.store(entry + channel, qkv.to(tl.float32) + ba.to(tl.float32), kept)
