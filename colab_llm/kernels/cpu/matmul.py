"""Packed weights times activations. The kernel is the same for every format, and is passed the
format's decoder.

Integer weights meet activations that are rounded to int8, 32 inputs to a scale. Every tile sums in
the same order, so a token's result does not depend on its batch.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from colab_llm.kernels.cpu import decoders
from colab_llm.kernels.cpu.isa import TILES, ByteDot, from_half
from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.panels import PANEL, STEP, STORED_ZERO, TAGGED_ZERO, Decoder
from colab_llm.kernels.cpu.pool import run_task
from colab_llm.kernels.cpu.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Value,
    read_float,
    read_int32,
    read_int64,
    unrolled,
    write_float,
    write_int64,
)
from colab_llm.kernels.trellis import BLOCK, MULTIPLIERS

BYTE_STEP, FLOAT_STEP = STEP + 8, 4 * STEP  # bytes of a step's activations: see `_round_step`
PREFETCH_BYTES = 4096  # how far the weights are asked for ahead of their use
SUMS_ROW = 4 * BLOCK  # bytes for a token in a task's sums, which have up to four panels
SMALL, MEDIUM, LARGE = TILES
Totals = list[list[Value]]  # [tokens][the panel's two vectors]


class Description(NamedTuple):
    """A weight, as int64s in memory. The launch arguments of each of its stretches follow."""

    steps: int
    takes_bytes: int
    sources: Address
    input_scale: Address
    output_scale: Address
    bias: Address
    stretches: int


STRETCH_WORDS = 12  # the kernel's address, and then its arguments
_DESCRIPTION_WORDS = len(Description._fields)
_description = unrolled(
    lambda at: [(at + 8 * i).load(I64, None) for i in range(_DESCRIPTION_WORDS)]
)


def row_addresses(tile: int) -> Any:
    """A tile with too few rows repeats the last."""
    return unrolled(
        lambda first, stride, rows: [first + stride * (rows - 1).at_most(t) for t in range(tile)]
    )


def no_totals(tile: int) -> Any:
    return unrolled(lambda anything: [[anything.zeros()] * 2] * tile)


def add_outer_product(totals: Totals, scalars: Sequence[Value], vectors: Sequence[Value]) -> Totals:
    """`scalars` are the addresses of each token's float32."""
    return [
        [own.add_product(vector, scalar) for own, vector in zip(pair, vectors, strict=True)]
        for pair, scalar in zip(
            totals, (at.load(F32, None).spread() for at in scalars), strict=True
        )
    ]


def _prefetch(decoder: Decoder, data: Value) -> None:
    for line in range(0, decoders.bytes_a_pass(decoder), 64):
        (data + (PREFETCH_BYTES + line)).prefetch()


def _add_floats(
    decoder: Decoder, totals: Totals, data: Value, rows: list[Value], k: Value
) -> Totals:
    _prefetch(decoder, data)
    for index, weights in decoders.decode_floats(decoder, data):
        totals = add_outer_product(totals, [row + k * 4 + 4 * index for row in rows], weights)
    return totals


def _add_integers(
    decoder: Decoder,
    totals: Totals,
    data: Value,
    table: Value,
    rows: list[Value],
    step: Value,
    group: list[list[Value]],
) -> Totals:
    _prefetch(decoder, data)
    bits, rows = (
        8 if decoder.kind == "levels" else int(decoder.bits),
        [x + step * BYTE_STEP for x in rows],
    )
    dots = [[ByteDot(data.zeros(I32), bits) for _ in range(2)] for _ in rows]
    for quad in range(8):
        codes = [decoders.decode_quad(decoder, data, table, quad, half) for half in range(2)]
        for dot_pair, row in zip(dots, rows, strict=True):
            activations = (row + 4 * quad).load(I32, None).spread()
            for dot, own in zip(dot_pair, codes, strict=True):
                dot.add(own, activations)
    updated = []
    for pair, dot_pair, row in zip(totals, dots, rows, strict=True):
        unit, negated_sum = ((row + at).load(F32, None) for at in (STEP, STEP + 4))
        updated.append(
            [
                own.add_product(
                    (dot.result().to_float() * unit).add_product(zero, negated_sum), scale
                )
                for own, dot, (scale, zero) in zip(pair, dot_pair, group, strict=True)
            ]
        )
    return updated


@unrolled
def _load_group(group: Value, zero: Value) -> list[list[Value]]:
    """Each vector's scales and zero points."""
    (group + 1024).prefetch()
    stored = (group + 2 * PANEL).where((zero - STORED_ZERO) < 1, group)
    loaded = []
    for half in range(2):
        scale = (group + 2 * LANES * half).load(I16)
        own = (stored + LANES * half).load(I8).convert("zext", I32)
        others = (scale.convert("zext", I32) & 15).where(
            zero < TAGGED_ZERO + 1, zero.convert("trunc", I32)
        )
        loaded.append([from_half(scale), others.where(zero > STORED_ZERO, own).to_float()])
    return loaded


@unrolled
def _add_scaled(totals: Totals, sums: Totals, group: list[list[Value]]) -> Totals:
    return [
        [own.add_product(x, scale) for own, x, (scale, _) in zip(*rows, group, strict=True)]
        for rows in zip(totals, sums, strict=True)
    ]


def _add_to_sums(decoder: Decoder, sums: Value, totals: Totals, unit: Value, first: Value) -> None:
    for token, (left, right) in enumerate(totals):
        if decoder.kind in MULTIPLIERS:  # back into the order of the outputs
            lanes = [*range(8), *range(16, 24)]
            left, right = left.pick(lanes, right), left.pick([x + 8 for x in lanes], right)
        for half, own in enumerate((left, right)):
            at = sums + (token * SUMS_ROW + 64 * half)
            at.store(at.load(F32).where(first > 0, 0.0).add_product(own, unit))


def _tile(decoder: Decoder, tile: int) -> Any:
    """The inner loop: one panel's stretch times up to `tile` tokens."""
    rows_from, nothing = row_addresses(tile), no_totals(tile)
    add_integers, add_floats, finish = (
        unrolled(partial(each, decoder)) for each in (_add_integers, _add_floats, _add_to_sums)
    )
    stride, inputs = decoders.bytes_a_pass(decoder), decoders.inputs_a_pass(decoder)

    def integers(data: int, groups: int, weight: Any, x: Any, sums: int) -> None:
        first, steps, group_steps, group_bytes, zero, table, unit = weight
        rows, totals = rows_from(*x), nothing(0)
        groups, left = (
            groups + first // group_steps * group_bytes,
            group_steps - first % group_steps,
        )
        for step in range(first, first + steps):
            totals = add_integers(totals, data, table, rows, step, _load_group(groups, zero))
            data, left = data + stride, left - 1
            if left == 0:
                groups, left = groups + group_bytes, group_steps
        finish(sums, totals, unit, first)

    def scaled_floats(data: int, groups: int, weight: Any, x: Any, sums: int) -> None:
        _, steps, group_steps, group_bytes, _, _, unit = weight
        rows, totals = rows_from(*x), nothing(0)
        for start in range(0, steps, group_steps):
            part = nothing(0)
            for k in range(STEP * start, STEP * min(start + group_steps, steps), inputs):
                part = add_floats(part, data, rows, k)
                data += stride
            totals = _add_scaled(totals, part, _load_group(groups, 0))
            groups += group_bytes
        finish(sums, totals, unit, 0)

    def floats(data: int, groups: int, weight: Any, x: Any, sums: int) -> None:
        rows, totals = rows_from(*x), nothing(0)
        for k in range(0, STEP * weight[1], inputs):
            totals = add_floats(totals, data, rows, k)
            data += stride
        finish(sums, totals, weight[6], 0)

    return native(
        integers if decoder.takes_bytes else scaled_floats if decoder.kind == "e4m3" else floats
    )


@kernel
def multiply_stretch(decoder: Decoder) -> Any:
    """Called by `multiply` for one panel. The scratch memory holds the rest of the call."""
    small, medium, large = (_tile(decoder, tile) for tile in TILES)

    @native
    def run(
        panel: int,
        scratch: Address,
        data: Address,
        panel_bytes: int,
        groups: Address,
        panel_group_bytes: int,
        first: int,
        steps: int,
        group_steps: int,
        group_bytes: int,
        zero: int,
        table: Address,
        unit: float,
    ) -> None:
        x, stride = read_int64(scratch, 0), read_int64(scratch, 1)
        rows, sums = read_int64(scratch, 2), read_int64(scratch, 3)
        data, groups = data + panel * panel_bytes, groups + panel * panel_group_bytes
        weight = first, steps, group_steps, group_bytes, zero, table, unit
        while rows > MEDIUM:
            large(data, groups, weight, (x, stride, rows), sums)
            x, rows, sums = x + LARGE * stride, rows - LARGE, sums + LARGE * SUMS_ROW
        if rows > SMALL:
            medium(data, groups, weight, (x, stride, rows), sums)
        elif rows > 0:
            small(data, groups, weight, (x, stride, rows), sums)

    return run


@unrolled
def _rotate(values: Value, scale_before: Value, scale_after: Value) -> None:
    """EXL3's Hadamard transform of 128 float32, in place. Each scale is the address of 128."""
    vectors = [(values + at).load(F32) * (scale_before + at).load(F32) for at in range(0, 512, 64)]
    for bit in (1, 2, 4, 8):
        signs = values.constant(F32, [-1 if lane & bit else 1 for lane in range(LANES)])
        partners = [lane ^ bit for lane in range(LANES)]
        vectors = [each.pick(partners).add_product(each, signs) for each in vectors]
    for bit in (1, 2, 4):
        pairs = ((vectors[at & ~bit], vectors[at | bit], at & bit) for at in range(8))
        vectors = [low - high if is_high else low + high for low, high, is_high in pairs]
    for at, each in zip(range(0, 512, 64), vectors, strict=True):
        (values + at).store(each * (scale_after + at).load(F32) * BLOCK**-0.5)


@unrolled
def _fill_ones(at: Value) -> None:
    for offset in range(0, 512, 64):
        (at + offset).store(at.zeros().like(1.0))


@unrolled
def _round_step(x: Value, out: Value) -> None:
    """32 inputs as int8, then as float32 their unit and the negated sum of what they stand for."""
    left, right = x.load(F32), (x + 64).load(F32)
    sizes = left.abs().view(I32).at_least(right.abs().view(I32))  # as integers, a NaN is largest
    largest = sizes.fold(Value.at_least).view(F32).at_least(1e-30)
    codes = [(each * (largest.like(127.0) / largest)).rounded() for each in (left, right)]
    for half, each in enumerate(codes):
        (out + LANES * half).store(each.convert("trunc", I8))
    unit = largest * (1 / 127)
    (out + STEP).store(unit)
    (out + STEP + 4).store((codes[0] + codes[1]).fold(Value.__add__).to_float() * unit * -1.0)


_copy_vector = unrolled(lambda source, target: target.store(source.load(F32)))
_add_vector = unrolled(lambda source, target: target.store(target.load(F32) + source.load(F32)))


@kernel
def prepare() -> Any:
    """Writes a row of x as its weight takes it: permuted, padded, and rotated or rounded."""

    @native
    def run(
        row: int,
        scratch: Address,
        x: Address,
        x_stride: int,
        k: int,
        origins: Address,  # int32 pairs: the row of x, and the expert. Else row for row
        descriptions: Address,
        description_bytes: int,
        out: Address,
        out_stride: int,
    ) -> None:
        origin, expert = row, 0
        if origins:
            origin, expert = read_int32(origins, 2 * row), read_int32(origins, 2 * row + 1)
        weight = _description(descriptions + expert * description_bytes)
        steps, takes_bytes, sources, input_scale, _, _, _ = weight
        x, out, ones = x + origin * x_stride, out + row * out_stride, scratch
        gathered = scratch + 4 * BLOCK if takes_bytes else out
        if sources:
            for place in range(STEP * steps):
                source = read_int32(sources, place)
                write_float(
                    gathered, place, read_float(x, source) if source >= 0 else np.float32(0)
                )
        elif k < STEP * steps or not takes_bytes:
            for place in range(0, k - LANES + 1, LANES):
                _copy_vector(x + 4 * place, gathered + 4 * place)
            for place in range(k - k % LANES, STEP * steps):
                write_float(gathered, place, read_float(x, place) if place < k else np.float32(0))
        else:
            gathered = x
        if input_scale:
            _fill_ones(ones)
            for at in range(0, FLOAT_STEP * steps, 4 * BLOCK):
                _rotate(gathered + at, input_scale + at, ones)
        if takes_bytes:
            for step in range(steps):
                _round_step(gathered + FLOAT_STEP * step, out + BYTE_STEP * step)

    return run


@kernel
def multiply() -> Any:
    """A task takes some panels and some prepared rows, and writes `residual + product + bias`."""

    @native
    def run(
        task: int,
        scratch: Address,
        x: Address,
        x_stride: int,
        tokens: Address,
        rows_a_task: int,
        jobs: Address,  # int32 triples: an expert, its first row and how many. Else in order
        descriptions: Address,
        description_bytes: int,
        tasks_a_row: int,
        panels: int,  # that a task takes
        n: int,
        residual: Address,
        residual_stride: int,
        y: Address,
        y_stride: int,
    ) -> None:
        job, column = task // tasks_a_row, task % tasks_a_row * panels * PANEL
        first = job * rows_a_task
        rows = min(rows_a_task, read_int64(tokens, 0) - first)
        if jobs:
            descriptions += read_int32(jobs, 3 * job) * description_bytes
            first, rows = read_int32(jobs, 3 * job + 1), read_int32(jobs, 3 * job + 2)
        _, _, _, _, output_scale, bias, stretches = _description(descriptions)
        ones, sums = scratch + 64, scratch + 64 + SUMS_ROW
        write_int64(scratch, 0, x + first * x_stride)
        write_int64(scratch, 1, x_stride)
        write_int64(scratch, 2, rows)
        for panel in range(panels):
            write_int64(scratch, 3, sums + 4 * PANEL * panel)
            for index in range(stretches):
                stretch = descriptions + 8 * (_DESCRIPTION_WORDS + STRETCH_WORDS * index)
                run_task(read_int64(stretch, 0), stretch + 8, column // PANEL + panel, scratch)
        if output_scale:
            _fill_ones(ones)
        width = min(panels * PANEL, n - column)
        for row in range(first, first + rows):
            own, out = sums + (row - first) * SUMS_ROW, y + row * y_stride + 4 * column
            added = residual + row * residual_stride + 4 * column
            if output_scale:
                _rotate(own, ones, output_scale + 4 * column)
            for at in range(0, 4 * width, 4 * LANES):
                if bias:
                    _add_vector(bias + 4 * column + at, own + at)
                if at + 4 * LANES <= 4 * width:
                    if residual:
                        _add_vector(added + at, own + at)
                    _copy_vector(own + at, out + at)
            for place in range(width - width % LANES, width):
                extra = read_float(added, place) if residual else np.float32(0)
                write_float(out, place, read_float(own, place) + extra)

    return run
