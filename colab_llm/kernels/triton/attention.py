"""Paged attention for a flat list of tokens, on tensor cores from the T4 (sm75) up.

Each token names its own blocks and position, so one kernel and one CUDA graph serve one user, many
users and short prompts alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels import blocks, kv_cache
from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.reference.attention import attend_spans
from colab_llm.kernels.shapes import PLAIN_QKV, QkvLayout
from colab_llm.kernels.triton.matmul import multiprocessors
from colab_llm.kernels.triton.ptx import exchange, half2, load16, mma, transpose

BLOCK_SIZE = tl.constexpr(blocks.BLOCK_SIZE)
SCALE_BYTES, LEAST_SCALE = tl.constexpr(kv_cache.SCALE_BYTES), tl.constexpr(kv_cache.LEAST_SCALE)
DECODE_KERNEL_TOKENS = blocks.MAX_GRAPH_TOKENS  # a longer step leaves its prefill to SDPA
MOST_SPLITS = tl.constexpr(32)
SLICE = tl.constexpr(128)  # the most dimensions of a head's output that a warp's registers hold
WARPS_AN_SM = 12  # that its 65,536 registers hold, at the 168 that a thread of `_attend` takes
# These are slices at any offset. Specialising on their alignment would compile in mid-request.
INDICES = ["POSITIONS", "TABLES", "BLOCKS"]


@triton.jit
def _store(
    row: tl.tensor, at: tl.tuple, halves: tl.tuple, live: tl.tensor, D: tl.constexpr
) -> None:
    """Two halves of a head into a row of the cache, as `kv_cache` lays it out."""
    low, high = halves[0].to(tl.float32), halves[1].to(tl.float32)
    if row.dtype.element_ty == tl.uint8:
        largest = tl.max(tl.maximum(tl.abs(low), tl.abs(high)))
        # max() passes over NaN, which has to reach the logits.
        scale = (tl.maximum(largest / 127, LEAST_SCALE) + 0 * tl.sum(low + high)).to(tl.float16)
        tl.store((row + D).to(tl.pointer_type(tl.float16)) + tl.arange(0, SCALE_BYTES // 2), scale)
        low, high = low / scale.to(tl.float32) + 128.5, high / scale.to(tl.float32) + 128.5
    tl.store(row + at[0], low, live)
    tl.store(row + at[1], high, live)


@triton.jit
def _load(row: tl.tensor, column: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Eight values as four half2. The 8-bit cache gives them in the order 0 2 1 3 4 6 5 7."""
    if row.dtype.element_ty == tl.uint8:
        # A byte under the exponent of 1024 reads as 1024 plus that byte.
        a, b, c, d = tl.inline_asm_elementwise(
            "{ .reg .b32 x, y, s, k, z; ld.global.nc.v2.b32 {x, y}, [$4]; "
            "ld.global.nc.b32 s, [$5]; mov.b32 k, 0x64806480; mov.b32 z, 0; "
            "lop3.b32 $0, x, 0x00ff00ff, 0x64006400, 0xea; shr.u32 x, x, 8; "
            "lop3.b32 $1, x, 0x00ff00ff, 0x64006400, 0xea; "
            "lop3.b32 $2, y, 0x00ff00ff, 0x64006400, 0xea; shr.u32 y, y, 8; "
            "lop3.b32 $3, y, 0x00ff00ff, 0x64006400, 0xea; "
            "sub.f16x2 $0, $0, k; fma.rn.f16x2 $0, $0, s, z; "
            "sub.f16x2 $1, $1, k; fma.rn.f16x2 $1, $1, s, z; "
            "sub.f16x2 $2, $2, k; fma.rn.f16x2 $2, $2, s, z; "
            "sub.f16x2 $3, $3, k; fma.rn.f16x2 $3, $3, s, z; }",
            "=r,=r,=r,=r,l,l",
            [(row + column).to(tl.int64), (row + D).to(tl.int64)],
            (tl.int32,) * 4,
            is_pure=True,
            pack=1,
        )
    else:
        a, b, c, d = load16(row + column)
    return a, b, c, d


@triton.jit
def _evens_and_odds(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    return first & 0xFFFF | second << 16, first >> 16 & 0xFFFF | second >> 16 << 16


@triton.jit(do_not_specialize=INDICES)
def _rotate_and_store(
    QKV: tl.tensor,
    CACHE: tl.tensor,
    POSITIONS: tl.tensor,
    TABLES: tl.tensor,
    BLOCKS: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    NORMS: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    STORED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VALUE_NORM: tl.constexpr,
) -> None:
    """A program takes a query head, or a key head and its values."""
    token, head = tl.program_id(0), tl.program_id(1)
    i = tl.arange(0, WIDTH)
    live, turns = i < D // 2, i < ROTATED // 2
    at = (2 * i, 2 * i + 1) if INTERLEAVED else (i, i + D // 2)
    if ROTATED < D and not INTERLEAVED:  # the dimensions that stay pair up too, at an angle of 0
        at = (tl.where(turns, i, i + ROTATED // 2), i + tl.where(turns, ROTATED // 2, D // 2))
    place = head + GATED * tl.minimum(head, HEADS)
    source = QKV + (token * ((1 + GATED) * HEADS + STORED * KV_HEADS) + place) * D
    low = tl.load(source + at[0], live, 0.0).to(tl.float32)
    high = tl.load(source + at[1], live, 0.0).to(tl.float32)
    if NORMS is not None:
        weight = NORMS + tl.where(head < HEADS, 0, D)
        inverse = tl.rsqrt(tl.sum(low * low + high * high) / D + eps)
        low *= inverse * tl.load(weight + at[0], live, 0.0)
        high *= inverse * tl.load(weight + at[1], live, 0.0)
    if COS is not None:
        cos = tl.load(COS + token * ROTATED + i, turns, 1.0)
        sin = tl.load(SIN + token * ROTATED + i, turns, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if head >= HEADS:
        position = tl.load(POSITIONS + token)
        block = tl.load(BLOCKS + tl.load(TABLES + token) + position // BLOCK_SIZE).to(tl.int64)
        plane = block * 2 * KV_HEADS + head - HEADS
        target = CACHE + (plane * BLOCK_SIZE + position % BLOCK_SIZE) * ROW
        _store(target, at, (low, high), live, D)
        value = source + (STORED - 1) * KV_HEADS * D
        low = tl.load(value + at[0], live, 0.0).to(tl.float32)
        high = tl.load(value + at[1], live, 0.0).to(tl.float32)
        if VALUE_NORM:
            unit = tl.rsqrt(tl.sum(low * low + high * high) / D + eps)
            low, high = low * unit, high * unit
        _store(target + KV_HEADS * BLOCK_SIZE * ROW, at, (low, high), live, D)
    elif COS is not None:
        _store(source, at, (low, high), live, D)


def rotate_and_store(
    qkv: Tensor, cache: Tensor, batch: Batch, rotary: Rotary | None, layout: QkvLayout = PLAIN_QKV
) -> None:
    (m, width, size), kv_heads = qkv.shape, cache.shape[2]
    heads = layout.heads(width, kv_heads)
    cos, sin, norms, eps, interleaved, value_norm = rotary or (None, None, None, 0.0, False, False)
    _rotate_and_store[m, heads + (kv_heads if layout.stored else 0)](
        *(qkv, cache, batch.positions, batch.tables, batch.blocks, cos, sin, norms, eps),
        *(heads, kv_heads, size, cache.shape[4], size if cos is None else cos.shape[1]),
        *(triton.next_power_of_2(size // 2), int(layout.gated), layout.stored),
        *(interleaved, value_norm),
        num_warps=1,
    )


@triton.jit(do_not_specialize=INDICES)
def _attend(
    QKV: tl.tensor,
    CACHE: tl.tensor,
    POSITIONS: tl.tensor,
    TABLES: tl.tensor,
    BLOCKS: tl.tensor,
    PARTS: tl.tensor,
    LOGSUMS: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    ROW: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """One warp: up to 8 query heads of one KV head, over every `splits`-th block."""
    SHARE: tl.constexpr = HEADS // KV_HEADS
    RUNS: tl.constexpr = (D + 31) // 32  # a lane holds 8 of each 32 dimensions
    OWN: tl.constexpr = min(RUNS, SLICE // 32)  # of them are in this warp's slice of the output
    SLICES: tl.constexpr = (D + SLICE - 1) // SLICE
    split, splits = tl.program_id(0) // SLICES, tl.num_programs(0) // SLICES
    start, token = tl.program_id(0) % SLICES * SLICE, tl.program_id(2)
    kv_head = tl.program_id(1) % KV_HEADS
    lane = tl.arange(0, 32)
    row, quad = lane // 4, lane % 4
    member = tl.program_id(1) // KV_HEADS * 8 + row
    head = kv_head * SHARE + tl.minimum(member, SHARE - 1)
    last, table = tl.load(POSITIONS + token), BLOCKS + tl.load(TABLES + token)
    oldest = 0 if WINDOW is None else tl.maximum(last + 1 - WINDOW, 0)
    q: tl.tuple = ()
    columns: tl.tuple = ()
    for j in tl.static_range(RUNS):
        # Lanes past the head's end reread its last 8 dimensions, against a query of zero.
        column = j * 32 + quad * 8
        columns += (column if j * 32 + 32 <= D else tl.minimum(column, D - 8),)
        words = load16(QKV + (token * QKV_HEADS + (1 + GATED) * head) * D + columns[j])
        if ROW > D:
            w0, w1 = _evens_and_odds(words[0], words[1])
            w2, w3 = _evens_and_odds(words[2], words[3])
            words = (w0, w1, w2, w3)
        for i in tl.static_range(4):
            q += (words[i] if j * 32 + 32 <= D else tl.where(column < D, words[i], 0),)
    zero = tl.zeros((32,), tl.float32)
    peak, mass, out = zero - 1e30, zero, (zero,) * (OWN * 8)
    earliest = (oldest // BLOCK_SIZE + split) * BLOCK_SIZE
    for first in range(earliest, last + 1, splits * BLOCK_SIZE):
        block = tl.load(table + first // BLOCK_SIZE).to(tl.int64)
        scores: tl.tuple = ()
        values: tl.tuple = ()
        for half in tl.static_range(2):
            slot = (block * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + tl.minimum(
                half * 8 + row, last - first
            )
            upper, lower = (zero,) * 4, (zero,) * 4
            for j in tl.static_range(RUNS):
                keys = _load(CACHE + slot * ROW, columns[j], D)
                if j < OWN:
                    own = columns[j] if SLICES == 1 else tl.minimum(start + columns[j], D - 8)
                    values += _load(CACHE + (slot + KV_HEADS * BLOCK_SIZE) * ROW, own, D)
                # Only 8 of mma's 16 rows count. The same word twice would double q's registers.
                for i in tl.static_range(0, 4, 2):
                    upper = mma(q[4 * j + i], q[4 * j + i + 1], keys[i], upper)
                    lower = mma(q[4 * j + i], q[4 * j + i + 1], keys[i + 1], lower)
            for e in tl.static_range(2):
                at = first + half * 8 + quad * 2 + e
                visible = at <= last if WINDOW is None else (at <= last) & (at >= oldest)
                score = (upper[e] + lower[2 + e]) * scale
                if SOFTCAP is not None:
                    score = SOFTCAP - 2 * SOFTCAP / (tl.exp(score * (2 / SOFTCAP)) + 1)  # tanh
                scores += (tl.where(visible, score, -1e30),)
        top = tl.maximum(tl.maximum(scores[0], scores[1]), tl.maximum(scores[2], scores[3]))
        top = tl.maximum(top, exchange(top, 1))
        top = tl.maximum(tl.maximum(top, exchange(top, 2)), peak)
        fade, peak = tl.exp(peak - top), top
        p = [tl.exp(score - top) for score in scores]
        mass = mass * fade + p[0] + p[1] + p[2] + p[3]
        early, late = half2(p[0], p[1]), half2(p[2], p[3])
        updated: tl.tuple = ()
        for i in tl.static_range(OWN * 4):
            c = (out[2 * i] * fade, out[2 * i + 1] * fade, zero, zero)
            c = mma(early, early, transpose(values[i]), c)
            c = mma(late, late, transpose(values[OWN * 4 + i]), c)
            updated += (c[0], c[1])
        out = updated
    mass += exchange(mass, 1)
    mass = tl.maximum(mass + exchange(mass, 2), 1e-30)
    part = (token * HEADS + head) * splits + split
    tl.store(LOGSUMS + part, peak + tl.log(mass), (member < SHARE) & (quad == 0) & (start == 0))
    for i in tl.static_range(OWN * 8):
        d = start + i // 8 * 32 + quad * 8 + (i % 8 if ROW == D else i & 4 | i % 2 * 2 | i // 2 % 2)
        tl.store(PARTS + part * D + d, out[i] / mass, (member < SHARE) & (d < D))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    PARTS: tl.tensor,
    LOGSUMS: tl.tensor,
    SINKS: tl.tensor,
    GATES: tl.tensor,
    OUT: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    split, d = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    part = tl.program_id(0) * splits + split
    logsums = tl.load(LOGSUMS + part, split < splits, -1e30)
    weight = tl.exp(logsums - tl.max(logsums))
    live = (split < splits)[:, None] & (d < D)[None, :]
    parts = tl.load(PARTS + part[:, None] * D + d[None, :], live, 0.0)
    token, head, total = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.sum(weight)
    if SINKS is not None:
        total += tl.exp(tl.load(SINKS + head) - tl.max(logsums))
    merged = tl.sum(parts * weight[:, None], 0) / total
    if GATES is not None:
        gates = tl.load(GATES + (token * QKV_HEADS + 2 * head + 1) * D + d, d < D, 0.0)
        merged *= tl.sigmoid(gates.to(tl.float32))
    tl.store(OUT + tl.program_id(0) * D + d, merged, d < D)


def attend(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    layout: QkvLayout = PLAIN_QKV,
) -> Tensor:
    """A large step's leading single tokens take the kernel, and its prompt chunks SDPA."""
    (m, width, size), kv_heads = qkv.shape, cache.shape[2]
    if size % 8:
        raise ValueError(f"the attention kernel needs a head size divisible by 8, not {size}")
    heads = layout.heads(width, kv_heads)
    out = qkv.new_empty(m, heads, size)
    if m > DECODE_KERNEL_TOKENS or batch.ahead is not None:
        m = next((span.row for span in batch.spans if span.length > 1), m)
        attend_spans(out, qkv, cache, batch, batch.spans[m:], scale, window, softcap, sinks, layout)
    if m:
        groups = kv_heads * triton.cdiv(heads // kv_heads, 8)
        slices = triton.cdiv(size, SLICE.value)
        splits = count_splits(m * groups * slices, multiprocessors(qkv.device))
        parts = qkv.new_empty(m, heads, splits, size, dtype=torch.float32)
        logsums = qkv.new_empty(m, heads, splits, dtype=torch.float32)
        _attend[splits * slices, groups, m](
            *(qkv, cache, batch.positions, batch.tables, batch.blocks, parts, logsums),
            *(scale, heads, kv_heads, size, cache.shape[4], window, softcap),
            *(width, int(layout.gated)),
            num_warps=1,
            maxnreg=168 if size <= 128 else 255,  # left alone, ptxas stops at 128 and spills
        )
        _merge[(m * heads,)](
            *(parts, logsums, sinks, qkv if layout.gated else None, out, splits),
            *(heads, width, size, triton.next_power_of_2(size)),
        )
    return out


def count_splits(warps: int, processors: int) -> int:
    """Into how many warps to split each of `warps`, so that together they fill the GPU.

    At least 4, or one long context in a full batch would leave a single warp to end the step.
    """
    return min(MOST_SPLITS.value, max(4, processors * WARPS_AN_SM // warps))
