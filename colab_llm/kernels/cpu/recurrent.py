"""The gated delta rule on the CPU. A task takes one head of one sequence through all its tokens.

A head's matrix is stored as [value size / 16, key size, 16], so that a slice stays in the nearest
cache for both of its passes.
"""

from typing import Any

import numpy as np
from torch import Tensor

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.blocks import STATE_RING
from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.program import Program
from colab_llm.kernels.cpu.rowwise import inverse_rms, over_a_row, scale_row, sum_of_squares
from colab_llm.kernels.cpu.simd import (
    F32,
    LANES,
    Value,
    read_float,
    read_int32,
    scalar_exp,
    scalar_sigmoid,
    sigmoid,
    total,
    unrolled,
    write_float,
)
from colab_llm.kernels.recurrent import DeltaWeights

SUMS = 8  # independent ones, to hide the latency of each


@over_a_row
def _convolve(
    at: Value, lanes: int | None, offset: Value, rows: list[Value], taps: list[Value], y: Value
) -> Value:
    pairs = zip(rows, taps, strict=True)
    mixed = total(
        [(x + offset + at).load(F32, lanes) * (w + offset + at).load(F32, lanes) for x, w in pairs]
    )
    (y + at).store(mixed * sigmoid(mixed))
    return offset


@over_a_row
def _gated_norm(
    at: Value, lanes: int | None, factor: Value, x: Value, weight: Value, gates: Value, y: Value
) -> Value:
    gate = (gates + at).load(F32, lanes)
    normed = (x + at).load(F32, lanes) * factor * (weight + at).load(F32, lanes)
    (y + at).store(normed * gate * sigmoid(gate))
    return factor


@unrolled
def _recall(sums: list[Value], rows: Value, keys: Value) -> list[Value]:
    for line in range(SUMS):
        (rows + (8192 + 64 * line)).prefetch()
    return [
        own.add_product((rows + 64 * i).load(F32), (keys + 4 * i).load(F32, None))
        for i, own in enumerate(sums)
    ]


@unrolled
def _correction(recalled: list[Value], values: Value, decay: Value, beta: Value) -> Value:
    return (values.load(F32) - total(recalled) * decay) * beta


@unrolled
def _update(
    sums: list[Value], rows: list[Value], vectors: list[Value], decay: Value, correction: Value
) -> list[Value]:
    (source, target), (queries, keys), updated = rows, vectors, []
    for i, own in enumerate(sums):
        row = ((source + 64 * i).load(F32) * decay).add_product(
            correction, (keys + 4 * i).load(F32, None)
        )
        (target + 64 * i).store(row)
        updated.append(own.add_product(row, (queries + 4 * i).load(F32, None)))
    return updated


_no_sums = unrolled(lambda anything: [anything.zeros()] * SUMS)
_store_total = unrolled(lambda at, sums: at.store(total(sums)))
_clear_vector = unrolled(lambda at: at.store(at.zeros()))


@native
def _take_token(matrices: Any, vectors: Any, sizes: Any, decay: float, beta: float) -> None:
    (source, target), (q, k, v, out), (key_size, value_size) = matrices, vectors, sizes
    for column in range(0, value_size, LANES):
        first, sums = 4 * column * key_size, _no_sums(0)
        for row in range(0, key_size, SUMS):
            sums = _recall(sums, source + first + 64 * row, k + 4 * row)
        correction, sums = _correction(sums, v + 4 * column, decay, beta), _no_sums(0)
        for row in range(0, key_size, SUMS):
            at = first + 64 * row
            sums = _update(
                sums, (source + at, target + at), (q + 4 * row, k + 4 * row), decay, correction
            )
        _store_total(out + 4 * column, sums)


@native
def _input_row(at: int, position: int, places: Any) -> Address:
    """Where the inputs of the token at position `at` are, for a chunk that starts at `position`."""
    chunk, chunk_stride, ring, ring_stride, zeros = places
    if at >= position:
        return int(chunk + (at - position) * chunk_stride)
    return int(ring + at % STATE_RING * ring_stride if at >= 0 else zeros)


@kernel
def _delta_rule() -> Any:
    @native
    def run(
        task: int,
        scratch: Address,
        qkvz: Address,
        ba: Address,
        states: Address,
        state_stride: int,
        positions: Address,
        remaining: Address,
        leads: Address,
        slots: Address,
        drafts: Address,
        key_heads: int,
        heads: int,
        key_size: int,
        value_size: int,
        taps: Address,
        decay_rates: Address,
        decay_biases: Address,
        norm: Address,
        eps: float,
        zeros: Address,
        out: Address,
    ) -> None:
        token, head = task // heads, task % heads
        if not read_int32(leads, token):
            return
        position, keys, values = (
            read_int32(positions, token),
            key_heads * key_size,
            heads * value_size,
        )
        start, end = (
            position + 1 - read_int32(leads, token),
            position + read_int32(remaining, token),
        )
        channels, matrix_bytes = 2 * keys + values, 4 * key_size * value_size
        state, qkvz_stride = (
            states + read_int32(slots, token) * state_stride,
            4 * (channels + values),
        )
        ring, ring_stride = state + heads * matrix_bytes, 4 * (channels + 2 * heads)
        places = qkvz + token * qkvz_stride, qkvz_stride, ring, ring_stride, zeros
        ba_places = ba + 8 * heads * token, 8 * heads, ring + 4 * channels, ring_stride, zeros
        weights = taps, taps + 4 * channels, taps + 8 * channels, taps + 12 * channels
        q, k, v = scratch, scratch + 4 * key_size, scratch + 8 * key_size
        mixed, spare = v + 4 * value_size, v + 8 * value_size
        matrix = stored = state + head * matrix_bytes
        for at in range(0, 0 if start else matrix_bytes, 64):
            _clear_vector(stored + at)
        for at in range(start, end):
            rows = (
                _input_row(at - 3, position, places),
                _input_row(at - 2, position, places),
                _input_row(at - 1, position, places),
                _input_row(at, position, places),
            )
            query_offset = 4 * key_size * (head * key_heads // heads)
            _convolve(key_size, query_offset, (rows, weights, q))
            _convolve(key_size, query_offset + 4 * keys, (rows, weights, k))
            _convolve(value_size, 8 * keys + 4 * value_size * head, (rows, weights, v))
            squares = (sum_of_squares(q, key_size) + np.float32(1e-6)) * np.float32(key_size)
            scale_row(key_size, np.float32(1) / np.sqrt(squares), (q, q))
            squares = sum_of_squares(k, key_size) + np.float32(1e-6)
            scale_row(key_size, np.float32(1) / np.sqrt(squares), (k, k))
            own_ba = _input_row(at, position, ba_places)
            a = read_float(own_ba, heads + head) + read_float(decay_biases, head)
            softplus = a if a > 20 else np.log1p(scalar_exp(a))
            decay = scalar_exp(read_float(decay_rates, head) * softplus)
            target = stored if at < end - read_int32(drafts, token) else spare
            beta = scalar_sigmoid(read_float(own_ba, head))
            _take_token((matrix, target), (q, k, v, mixed), (key_size, value_size), decay, beta)
            matrix = target
            if at >= position:
                gates = rows[3] + 4 * (channels + head * value_size)
                y = out + 4 * ((token + at - position) * values + head * value_size)
                _gated_norm(
                    value_size, inverse_rms(mixed, value_size, eps), (mixed, norm, gates, y)
                )

    return run


@kernel
def _keep_inputs() -> Any:
    """A launch of its own, since the heads of `_delta_rule` read what this overwrites."""

    @native
    def run(
        token: int,
        _: Address,
        qkvz: Address,
        qkvz_stride: int,
        ba: Address,
        rings: Address,
        state_stride: int,
        positions: Address,
        remaining: Address,
        slots: Address,
        channels: int,
        heads: int,
    ) -> None:
        if read_int32(remaining, token) <= STATE_RING:
            entry = read_int32(positions, token) % STATE_RING * 4 * (channels + 2 * heads)
            entry += rings + read_int32(slots, token) * state_stride
            scale_row(channels, np.float32(1), (qkvz + token * qkvz_stride, entry))
            for at in range(2 * heads):
                write_float(entry, channels + at, read_float(ba, 2 * heads * token + at))

    return run


def gated_delta(
    program: Program, qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
) -> Tensor:
    shape, state_stride = weights.shape, 4 * state.stride(0)
    out = program.empty(len(qkvz), shape.value_heads * shape.value_size)
    program.launch(
        _delta_rule(),
        *(qkvz, ba, state, state_stride, batch.positions, batch.remaining, batch.leads),
        *(batch.slots, batch.drafts, shape.key_heads, shape.value_heads),
        *(shape.key_size, shape.value_size, *weights[1:], program.zeros(shape.channels), out),
        tasks_a_row=shape.value_heads,
    )
    program.launch(
        _keep_inputs(),
        *(qkvz, 4 * qkvz.stride(0), ba, state[:, shape.matrix_values :], state_stride),
        *(batch.positions, batch.remaining, batch.slots, shape.channels, shape.value_heads),
    )
    return out
