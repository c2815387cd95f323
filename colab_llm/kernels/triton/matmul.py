"""Packed weights times float16 activations on tensor cores, from the T4 (sm75) up.

Weights are the 16-row operand of `mma` and tokens the 8-column one, so up to 8 tokens cost what
one does. The kernel is the same for every format, and is passed the format's decoder.
For experts, a program takes the rows of one job of `routing`, and that job's expert's weights.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels import quantized, trellis
from colab_llm.kernels.shapes import Activation
from colab_llm.kernels.triton import decoders
from colab_llm.kernels.triton.operands import activate
from colab_llm.kernels.triton.ptx import load16, load_words, mma
from colab_llm.kernels.triton.routing import Routes
from colab_llm.kernels.triton.tiles import STEP, Tiles

WIDTHS = tl.constexpr(quantized.WIDTHS)
DECODERS = {"float16": decoders.decode_plain, "mxfp4": decoders.decode_mxfp4}
DECODERS |= dict.fromkeys(trellis.MULTIPLIERS, decoders.decode_trellis)


class Launch(NamedTuple):
    """A program takes `tiles` tiles and `8 * octets` tokens. Its warps share out the steps."""

    tiles: int
    octets: int
    warps: int
    span: int  # neighbouring steps that a warp sums before it scales them
    unroll: int  # spans that a warp has in flight


def choose_launch(weight: Tiles, tokens: int, multiprocessors: int, top_k: int = 1) -> Launch:
    form, count = weight.form, weight.rows // 16 * top_k
    octets = min(4, triton.next_power_of_2(triton.cdiv(tokens, 8)))
    # Two tiles share their loads of x, which pays once x is the larger of the two.
    tiles = 2 if octets > 1 and weight.rows % 32 == 0 and count >= multiprocessors else 1
    # A trellis has no scales to wait for, but two steps of it for many tokens would spill.
    is_trellis = form.kind in trellis.MULTIPLIERS
    longer = octets == 1 if is_trellis else form.group and form.group % (2 * STEP) == 0
    span = 2 if longer and weight.steps % 2 == 0 else 1
    # 16 warps on each multiprocessor hide the memory's latency. With few programs each takes more.
    crowded = count >= 4 * multiprocessors or weight.steps < 16 * span
    return Launch(tiles, octets, 4 if crowded else 8, span, 2 if octets == 1 else 1)


@cache
def multiprocessors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def matmul(
    weight: Tiles,
    x: Tensor,
    y: Tensor,
    row_scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    routes: Routes | None = None,
) -> None:
    """Writes `residual + f(x @ weight.T * row_scale + bias)` to `y`, cut to the width of `y`.

    x is contiguous float16, and `residual` has the strides of `y`. With an `activation`, the
    weight's rows alternate 8 of the gate and 8 of its factor, and f joins them. With `routes`,
    y has a row for each pair, and x one for each token or each pair.
    """
    form, processors = weight.form, multiprocessors(x.device)
    if routes:
        launch = choose_launch(weight, routes.block, processors, routes.chosen.shape[1])
        programs, tokens = len(routes.jobs), len(routes.chosen)
    else:
        launch = choose_launch(weight, len(x), processors)
        programs, tokens = triton.cdiv(len(x), 8 * launch.octets), len(x)
    # Left to itself, ptxas may spill to reach a round number. 168 lets 12 warps share an SM.
    is_light = form.bits == 4 and weight.groups is not None
    registers = None if routes is None else 64 if is_light else 96
    if launch.octets > 1:
        registers = 255 if form.bits in (3, 8, 16) else 168
    _matmul[programs, weight.rows // 16 // launch.tiles](
        *(x, weight.words, weight.groups, weight.table, row_scale, bias, residual, y),
        *((routes.counts, routes.members, routes.jobs) if routes else (None,) * 3),
        *(weight.directory, tokens, y.shape[1], y.stride(0), weight.steps, len(y) // len(x)),
        DECODERS.get(form.kind, decoders.decode_codes),
        *(form.kind, int(32 * form.bits), form.group, activation and tuple(activation)),
        *launch,
        num_warps=launch.warps,
        maxnreg=registers,
    )


@triton.jit(do_not_specialize=["M", "N", "stride", "all_steps", "fanout"])
def _matmul(
    X: tl.tensor,
    W: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    ROW_SCALE: tl.tensor,
    BIAS: tl.tensor,
    RESIDUAL: tl.tensor,
    Y: tl.tensor,
    COUNTS: tl.tensor,
    MEMBERS: tl.tensor,
    JOBS: tl.tensor,
    DIRECTORY: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride: tl.tensor,
    all_steps: tl.tensor,
    fanout: tl.tensor,  # rows of y for each row of x
    DECODE: tl.constexpr,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,  # in a step; 0 for mixed widths
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    OCTETS: tl.constexpr,
    WARPS: tl.constexpr,
    SPAN: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    K, thread = all_steps * 64, tl.arange(0, 32 * WARPS)
    warp, lane = thread // 32, thread % 32
    first_token, first_tile = tl.program_id(0) * 8 * OCTETS, tl.program_id(1) * TILES
    if JOBS is not None:  # from here on, "tokens" count through the expert's members
        job = tl.program_id(0)
        expert, first_token = tl.load(JOBS + 2 * job), tl.load(JOBS + 2 * job + 1)
        if job >= tl.load(COUNTS):
            return
        MEMBERS, M = MEMBERS + expert * M, tl.load(COUNTS + 1 + expert)
        place = tl.load(DIRECTORY + 4 * expert)
        W += tl.load(DIRECTORY + 4 * expert + 1)
        if GROUPS is not None:
            GROUPS += tl.load(DIRECTORY + 4 * expert + 2)
        if TABLE is not None:
            TABLE += tl.load(DIRECTORY + 4 * expert + 3)
        if BIAS is not None:
            BIAS += place * N * (2 if GATED else 1)
        if place < 0:  # it is in another stack
            return
    rows: tl.tuple = ()  # of x, for each 8 tokens
    for t in tl.static_range(OCTETS):
        source = tl.minimum(first_token + 8 * t + lane // 4, M - 1)
        if JOBS is not None:
            source = load_words(MEMBERS + source, 1)[0].to(tl.int32) // fanout
        rows += (X + source * K + lane % 4 * 8,)
    zero = tl.zeros(lane.shape, tl.float32)
    totals: tl.tuple = (((zero, zero, zero, zero),) * OCTETS,) * TILES
    for run in tl.static_range(1 if WORDS else len(WIDTHS.value)):
        if WORDS:
            tile_words, first_step, steps, first_word = all_steps * WORDS, 0, all_steps, 0
        else:
            tile_words, first_step = tl.load(TABLE + 2), tl.load(TABLE + 3 + 3 * run)
            steps, first_word = tl.load(TABLE + 4 + 3 * run), tl.load(TABLE + 5 + 3 * run)
        for start in range(0, steps, WARPS * SPAN * UNROLL):
            for u in tl.static_range(UNROLL):
                step = start + (u * WARPS + warp) * SPAN
                # A warp that is past the end repeats the last span, and counts it for nothing.
                live, step = (step < steps).to(tl.float32), tl.minimum(step, steps - SPAN)
                updated: tl.tuple = ()
                for r in tl.static_range(TILES):
                    total = _add_span(
                        *(totals[r], rows, W + (first_tile + r) * tile_words + first_word),
                        *(GROUPS, TABLE, first_tile + r, first_step, step, live, lane),
                        DECODE,
                        KIND,
                        WORDS if WORDS else 32 * WIDTHS[run],
                        K,
                        GROUP,
                        SPAN,
                    )
                    updated += (total,)
                totals = updated
    out_lane = tl.arange(0, 32)[:, None]
    for r in tl.static_range(TILES):
        row = (first_tile + r) * (8 if GATED else 16) + out_lane // 4
        for t in tl.static_range(OCTETS):
            c = totals[r][t]
            tile = tl.join(tl.join(c[0], c[1]), tl.join(c[2], c[3]))
            top, bottom = tl.split(tl.sum(tl.reshape(tile, (WARPS, 32, 2, 2)), 0))
            token = first_token + 8 * t + out_lane % 4 * 2 + tl.arange(0, 2)[None, :]
            exists = token < M
            if JOBS is not None:
                token = tl.load(MEMBERS + token, exists, 0)
            if ROW_SCALE is not None:
                scale = tl.load(ROW_SCALE + token, exists)
                top, bottom = top * scale, bottom * scale
            if BIAS is not None:
                top += tl.load(BIAS + row, row < N)
                bottom += tl.load(BIAS + row + (N if GATED else 8), row + (0 if GATED else 8) < N)
            if GATED:
                top = activate(top, bottom, ACTIVATION)
            for lower in tl.static_range(1 if GATED else 2):
                y, at = bottom if lower else top, token * stride + row + 8 * lower
                inside = exists & (row + 8 * lower < N)
                if RESIDUAL is not None:
                    y += tl.load(RESIDUAL + at, inside)
                tl.store(Y + at, y, inside)


@triton.jit
def _add_span(
    total: tl.tuple,
    rows: tl.tuple,
    run: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    first_step: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    lane: tl.tensor,
    DECODE: tl.constexpr,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Adds SPAN steps of one tile into `total`, which has an accumulator for each 8 tokens."""
    zero, k = tl.zeros(lane.shape, tl.float32), (first_step + step) * 64
    sums: tl.tuple = ((zero, zero, zero, zero),) * len(rows)
    for s in tl.static_range(SPAN):
        at = run + step * WORDS + s * WORDS
        pairs, factors = DECODE(at, GROUPS, TABLE, tile, k, lane, KIND, WORDS, K, GROUP)
        for half in tl.static_range(2):
            updated: tl.tuple = ()
            for t in tl.static_range(len(rows)):
                x, c = load16(rows[t] + k + (64 * s + 32 * half)), sums[t]
                for i in tl.static_range(4):
                    c = mma(pairs[8 * half + i], pairs[8 * half + 4 + i], x[i], c)
                updated += (c,)
            sums = updated
    a, b = live * factors[0], live * factors[1]
    updated = ()
    for t in tl.static_range(len(rows)):
        was, c = total[t], sums[t]
        updated += ((was[0] + a * c[0], was[1] + a * c[1], was[2] + b * c[2], was[3] + b * c[3]),)
    return updated
