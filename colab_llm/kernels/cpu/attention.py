"""Rotary embedding, cache store and paged attention on the CPU.

A block's keys are transposed, so that its 16 tokens are the lanes of one vector. Its values are
rows, padded to 32. Both are float16, or in the 8-bit cache int8 followed by each token's scale.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.kernels.cpu.isa import TILES, from_half, to_half
from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.matmul import Totals, add_outer_product, no_totals, row_addresses
from colab_llm.kernels.cpu.program import Program
from colab_llm.kernels.cpu.rowwise import inverse_rms, over_a_row, scale_row, weigh_row
from colab_llm.kernels.cpu.simd import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Value,
    exp,
    read_float,
    read_int32,
    scalar_exp,
    sigmoid,
    unrolled,
    write_float,
)
from colab_llm.kernels.shapes import QkvLayout

SEGMENT = 256  # keys whose scores are held at once. They start at multiples of it in any batch
TOKENS_A_TASK = 24  # of one prompt: their queries share each load of keys and values
SMALL, MEDIUM, LARGE = TILES
HIDDEN = -1e30  # the score of a key that a query cannot see


def padded_size(size: int) -> int:
    return size + -size % 32


@over_a_row
def _largest(at: Value, lanes: int | None, largest: Value, x: Value) -> Value:
    """As the bits of a float32, among which a NaN is the largest."""
    sizes = (x + at).load(F32, lanes).abs().view(I32)
    return largest.at_least(
        (sizes.fold(Value.at_least) if lanes else sizes).convert("sext", largest.element)
    )


_as_float = unrolled(lambda bits: bits.convert("trunc", I32).view(F32))
_store_half = unrolled(lambda at, x: at.store(to_half(x)))
_store_byte = unrolled(lambda at, x: at.store(x.rounded().convert("trunc", I8)))


@over_a_row
def _store_halves(at: Value, lanes: int | None, target: Value, x: Value) -> Value:
    (target + (at >> 1)).store(to_half((x + at).load(F32, lanes)))
    return target


@over_a_row
def _turn_halves(
    at: Value, lanes: int | None, apart: Value, head: Value, cosines: Value, sines: Value
) -> Value:
    low, high = (head + at).load(F32, lanes), (head + apart + at).load(F32, lanes)
    cos, sin = (cosines + at).load(F32, lanes), (sines + at).load(F32, lanes)
    (head + at).store(low * cos - high * sin)
    (head + apart + at).store(high * cos + low * sin)
    return apart


@native
def _store_head(x: Address, size: int, first: Address, step: int, scale_at: Address) -> None:
    """`step` bytes from one value to the next. A `scale_at` of 0 stands for float16."""
    if scale_at:
        scale = _as_float(_largest(size, 0, (x,))) / np.float32(127) + np.float32(1e-30)
        write_float(scale_at, 0, scale)
        for d in range(size):
            _store_byte(first + d * step, read_float(x, d) / scale)
    elif step == 2:
        _store_halves(size, first, (x,))
    else:
        for d in range(size):
            _store_half(first + d * step, read_float(x, d))


@kernel
def _rotate_and_store() -> Any:
    @native
    def run(
        token: int,
        scratch: Address,
        qkv: Address,
        qkv_stride: int,
        cache: Address,
        plane_bytes: int,
        value_bytes: int,
        positions: Address,
        tables: Address,
        blocks: Address,
        heads: int,
        kv_heads: int,
        size: int,
        gated: int,
        stored: int,
        cosines: Address,
        sines: Address,
        rotated: int,
        norms: Address,
        eps: float,
        interleaved: int,
        value_norm: int,
    ) -> None:
        cos, sin = cosines + 4 * token * rotated, sines + 4 * token * rotated
        position, padded = read_int32(positions, token), size + -size % 32
        block, slot = (
            read_int32(blocks, read_int32(tables, token) + position // BLOCK_SIZE),
            position % BLOCK_SIZE,
        )
        for head in range(heads + (kv_heads if stored else 0)):
            x = qkv + token * qkv_stride + 4 * size * (head + gated * min(head, heads))
            keys = cache + (block * 2 * kv_heads + head - heads) * plane_bytes
            scale_offset = BLOCK_SIZE * padded + 4 * slot
            if head >= heads:  # the values first, since they may be the keys as they are now
                values, plane = (
                    x + 4 * size * (stored - 1) * kv_heads,
                    keys + kv_heads * plane_bytes,
                )
                if value_norm:
                    scale_row(size, inverse_rms(values, size, eps), (values, scratch))
                    values = scratch
                scale_at = plane + scale_offset if value_bytes == 1 else 0
                _store_head(
                    values, size, plane + slot * padded * value_bytes, value_bytes, scale_at
                )
            if norms:
                weight = norms + (4 * size if head >= heads else 0)
                weigh_row(size, inverse_rms(x, size, eps), (x, weight, x))
            if interleaved:
                for pair in range(rotated // 2):
                    low, high = read_float(x, 2 * pair), read_float(x, 2 * pair + 1)
                    c, s = read_float(cos, pair), read_float(sin, pair)
                    write_float(x, 2 * pair, low * c - high * s)
                    write_float(x, 2 * pair + 1, high * c + low * s)
            else:
                _turn_halves(rotated // 2, 2 * rotated, (x, cos, sin))
            if head >= heads:
                scale_at = keys + scale_offset if value_bytes == 1 else 0
                _store_head(x, size, keys + slot * value_bytes, BLOCK_SIZE * value_bytes, scale_at)

    return run


def _geometry(qkv: Tensor, cache: Tensor, batch: Batch, layout: QkvLayout) -> tuple[Any, ...]:
    kv_heads, itemsize = cache.shape[2], cache.itemsize
    return (
        *(qkv, 4 * qkv.stride(0), cache, cache.stride(2) * itemsize, itemsize),
        *(batch.positions, batch.tables, batch.blocks),
        *(layout.heads(qkv.shape[1], kv_heads), kv_heads, qkv.shape[2], layout.gated),
    )


def rotate_and_store(
    program: Program,
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    rotary: Rotary | None,
    layout: QkvLayout,
) -> None:
    turns = (rotary.cos, rotary.sin, rotary.cos.shape[1], *rotary[2:]) if rotary else (0,) * 7
    program.launch(
        _rotate_and_store(), *_geometry(qkv, cache, batch, layout), layout.stored, *turns
    )


def _loader(value_bytes: int) -> Any:
    if value_bytes == 1:
        return lambda at: at.load(I8).convert("sext", I32).to_float()
    return lambda at: from_half(at.load(I16))


@unrolled
def _visible(scores: Value, first: Value, oldest: Value, last: Value) -> Value:
    """A block's scores, capped, and hidden outside `oldest` to `last`. It writes them back."""
    keys = first.constant(I32, range(LANES)) + first.convert("trunc", I32)
    own = scores.load(F32)
    own = own.where(
        (keys > (oldest - 1).convert("trunc", I32)) & (keys < (last + 1).convert("trunc", I32)),
        HIDDEN,
    )
    scores.store(own)
    return own


@unrolled
def _cap(scores: Value, softcap: Value) -> None:
    scores.store((sigmoid(scores.load(F32) * (softcap.like(2.0) / softcap)) * 2.0 - 1.0) * softcap)


@unrolled
def _to_shares(scores: Value, peak: Value, sums: Value) -> Value:
    own = scores.load(F32)
    shares = own.zeros().where(own < HIDDEN / 2, exp(own - peak))
    scores.store(shares)
    return sums + shares


_multiply_in_place = unrolled(lambda x, by: x.store(x.load(F32) * by.load(F32)))
_larger = unrolled(lambda left, right: left.at_least(right))
_spread = unrolled(lambda x: x.spread())
_lane_max = unrolled(lambda vector: vector.fold(Value.at_least))
_lane_sum = unrolled(lambda vector: vector.fold(Value.__add__))


@native
def _softmax_segment(
    scores: Address, start: int, end: int, oldest: int, last: int, softcap: float, state: Address
) -> Any:
    """One query's scores become shares. `state` is its peak and sum. Returns how those faded."""
    before = read_float(state, 0)
    peaks = _spread(before)
    for first in range(start, end, LANES):
        at = scores + 4 * (first % SEGMENT)
        if softcap:
            _cap(at, softcap)
        peaks = _larger(peaks, _visible(at, first, oldest, last))
    peak, sums = _lane_max(peaks), _spread(np.float32(0))
    for first in range(start, end, LANES):
        sums = _to_shares(scores + 4 * (first % SEGMENT), peak, sums)
    fade = scalar_exp(before - peak)
    write_float(state, 0, peak)
    write_float(state, 1, read_float(state, 1) * fade + _lane_sum(sums))
    return fade


def _tile(tile: int, value_bytes: int) -> tuple[Any, Any]:
    """The two inner loops, for up to `tile` queries: their scores, and their sums of values."""
    rows_from, nothing, load = row_addresses(tile), no_totals(tile), _loader(value_bytes)

    @unrolled
    def add_keys(
        totals: Totals, queries: list[Value], d: Value, keys: list[Value], later: list[Value]
    ) -> Totals:
        offset = d * (LANES * value_bytes)
        for plane in later:
            (plane + offset).prefetch()
        return add_outer_product(
            totals, [x + d * 4 for x in queries], [load(x + offset) for x in keys]
        )

    @unrolled
    def add_values(totals: Totals, shares: list[Value], key: Value, values: Value) -> Totals:
        both = [load(values), load(values + LANES * value_bytes)]
        return add_outer_product(totals, [x + key * 4 for x in shares], both)

    @unrolled
    def load_rows(rows: list[Value], offset: Value) -> Totals:
        return [[(row + offset + at).load(F32) for at in (0, 64)] for row in rows]

    @unrolled
    def store_rows(rows: list[Value], offset: Value, totals: Totals) -> None:
        for row, pair in zip(rows, totals, strict=True):
            for at, own in zip((0, 64), pair, strict=True):
                (row + offset + at).store(own)

    @native
    def score(cache: Any, queries: Any, scores: Any, start: int, end: int, size: int) -> None:
        keys, table, block_bytes, to_values = cache
        query_rows, score_rows, last = rows_from(*queries), rows_from(*scores), (end - 1) // LANES
        for index in range(start // LANES, last + 1, 2):
            left = keys + read_int32(table, index) * block_bytes
            right = keys + read_int32(table, min(index + 1, last)) * block_bytes
            next_left = keys + read_int32(table, min(index + 2, last)) * block_bytes
            next_right = keys + read_int32(table, min(index + 3, last)) * block_bytes
            later = next_left, next_right, left + to_values, right + to_values
            totals = nothing(0)
            for d in range(size):
                totals = add_keys(totals, query_rows, d, (left, right), later)
            store_rows(score_rows, 4 * (index * LANES % SEGMENT), totals)

    @native
    def mix(cache: Any, shares: Any, sums: Any, start: int, end: int, padded: int) -> None:
        keys, table, block_bytes, to_values = cache
        share_rows, sum_rows = rows_from(*shares), rows_from(*sums)
        for column in range(0, padded, 32):
            totals = load_rows(sum_rows, 4 * column)
            for index in range(start // LANES, (end - 1) // LANES + 1):
                first = index * LANES
                values = (
                    keys + to_values + read_int32(table, index) * block_bytes + column * value_bytes
                )
                for slot in range(max(start - first, 0), min(end - first, LANES)):
                    own = values + slot * padded * value_bytes
                    totals = add_values(totals, share_rows, first % SEGMENT + slot, own)
            store_rows(sum_rows, 4 * column, totals)

    return score, mix


@over_a_row
def _gate_row(
    at: Value, lanes: int | None, factor: Value, x: Value, gates: Value, y: Value
) -> Value:
    (y + at).store((x + at).load(F32, lanes) * factor * sigmoid((gates + at).load(F32, lanes)))
    return factor


@native
def _apply_scales(scores: Address, cache: Any, start: int, end: int, offset: int) -> None:
    """Those of the 8-bit cache, which stand `offset` bytes past each block's keys."""
    keys, table, block_bytes, _ = cache
    for first in range(start - start % LANES, end, LANES):
        scales = keys + read_int32(table, first // LANES) * block_bytes + offset
        _multiply_in_place(scores + 4 * (first % SEGMENT), scales)


@kernel
def _attend(value_bytes: int) -> Any:
    (score_small, mix_small), (score_medium, mix_medium), (score_large, mix_large) = (
        _tile(tile, value_bytes) for tile in TILES
    )

    @native
    def run(
        task: int,
        scratch: Address,
        qkv: Address,
        qkv_stride: int,
        cache_start: Address,
        plane_bytes: int,
        _: int,
        positions: Address,
        tables: Address,
        blocks: Address,
        heads: int,
        kv_heads: int,
        size: int,
        gated: int,
        remaining: Address,
        leads: Address,
        sees_ahead: Address,
        scale: float,
        window: int,
        softcap: float,
        sinks: Address,
        out: Address,
    ) -> None:
        token, kv_head, share = task // kv_heads, task % kv_heads, heads // kv_heads
        position, padded = read_int32(positions, token), size + -size % 32
        if position % TOKENS_A_TASK and not read_int32(leads, token):
            return
        tokens = min(read_int32(remaining, token), TOKENS_A_TASK - position % TOKENS_A_TASK)
        table, to_values = blocks + 4 * read_int32(tables, token), kv_heads * plane_bytes
        cache = cache_start + kv_head * plane_bytes, table, 2 * to_values, to_values
        row_bytes, score_bytes, reach = 4 * padded + 64, 4 * SEGMENT + 128 + 64, window or 1 << 30
        queries, sums = scratch, scratch + LARGE * row_bytes
        scores, states = sums + LARGE * row_bytes, sums + LARGE * (row_bytes + score_bytes)
        for base in range(0, tokens * share, LARGE):  # the rows are (token, head) pairs
            rows = min(LARGE, tokens * share - base)
            for row in range(rows):
                ahead, head = (base + row) // share, kv_head * share + (base + row) % share
                query = qkv + (token + ahead) * qkv_stride + 4 * size * head * (1 + gated)
                scale_row(size, scale, (query, queries + row * row_bytes))
                for d in range(padded):
                    write_float(sums + row * row_bytes, d, np.float32(0))
                write_float(
                    states, 2 * row, read_float(sinks, head) if sinks else np.float32(HIDDEN)
                )
                write_float(states, 2 * row + 1, np.float32(1 if sinks else 0))
            start = max(0, position + base // share + 1 - reach)
            stop = position + (base + rows - 1) // share + 1
            stop += read_int32(sees_ahead, token + stop - 1 - position) if sees_ahead else 0
            query_rows, sum_rows = (queries, row_bytes, rows), (sums, row_bytes, rows)
            score_rows = scores, score_bytes, rows
            while start < stop:
                end = min(stop, start - start % SEGMENT + SEGMENT)
                if rows > MEDIUM:
                    score_large(cache, query_rows, score_rows, start, end, size)
                elif rows > SMALL:
                    score_medium(cache, query_rows, score_rows, start, end, size)
                else:
                    score_small(cache, query_rows, score_rows, start, end, size)
                for row in range(rows):
                    own, at = scores + row * score_bytes, position + (base + row) // share
                    last = at + (read_int32(sees_ahead, token + at - position) if sees_ahead else 0)
                    if value_bytes == 1:
                        _apply_scales(own, cache, start, end, BLOCK_SIZE * padded)
                    first = start - start % LANES
                    fade = _softmax_segment(
                        own, first, end, at + 1 - reach, last, softcap, states + 8 * row
                    )
                    scale_row(padded, fade, (sums + row * row_bytes, sums + row * row_bytes))
                    if value_bytes == 1:
                        _apply_scales(own, cache, start, end, to_values + BLOCK_SIZE * padded)
                if rows > MEDIUM:
                    mix_large(cache, score_rows, sum_rows, start, end, padded)
                elif rows > SMALL:
                    mix_medium(cache, score_rows, sum_rows, start, end, padded)
                else:
                    mix_small(cache, score_rows, sum_rows, start, end, padded)
                start = end
            for row in range(rows):
                ahead, head = (base + row) // share, kv_head * share + (base + row) % share
                own, y = sums + row * row_bytes, out + 4 * size * ((token + ahead) * heads + head)
                factor = np.float32(1) / read_float(states, 2 * row + 1)
                if gated:
                    gates = qkv + (token + ahead) * qkv_stride + 4 * size * (2 * head + 1)
                    _gate_row(size, factor, (own, gates, y))
                else:
                    scale_row(size, factor, (own, y))

    return run


def attend(
    program: Program,
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    how: tuple[float, int | None, float | None, Tensor | None],
    layout: QkvLayout,
) -> Tensor:
    """`how` is the scale, the window, the softcap and the sinks."""
    kv_heads, size = cache.shape[2], qkv.shape[2]
    out = program.empty(len(qkv), layout.heads(qkv.shape[1], kv_heads) * size, torch.float32)
    columns = batch.remaining, batch.leads, batch.ahead
    arguments = *_geometry(qkv, cache, batch, layout), *columns, *how, out
    program.launch(_attend(cache.itemsize), *arguments, tasks_a_row=kv_heads)
    return out.view(len(qkv), -1, size)
