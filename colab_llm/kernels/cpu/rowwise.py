"""Kernels that take a token at a time: RMS norm, and a gated MLP's activation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.program import Program
from colab_llm.kernels.cpu.simd import F32, LANES, Value, sigmoid, unrolled
from colab_llm.kernels.shapes import Activation


def over_a_row(function: Any) -> Any:
    """A Numba loop over `size` float32 from `function(at, lanes, state, *arguments) -> state`.

    `at` is the offset in bytes. The last few values go one by one, with `lanes` as None.
    """
    whole = unrolled(lambda at, state, arguments: function(at, LANES, state, *arguments))
    single = unrolled(lambda at, state, arguments: function(at, None, state, *arguments))

    def loop(size: int, state: Any, arguments: Any) -> Any:
        tail = 4 * (size - size % LANES)
        for at in range(0, tail, 4 * LANES):
            state = whole(at, state, arguments)
        for at in range(tail, 4 * size, 4):
            state = single(at, state, arguments)
        return state

    return native(loop)


@over_a_row
def _add_squares(at: Value, lanes: int | None, sums: Value, x: Value) -> Value:
    values = (x + at).load(F32, lanes)
    return sums.add_product(values, values if lanes else values * (1 / LANES))


_zeros = unrolled(lambda anything: anything.zeros())
_lane_sum = unrolled(lambda vector: vector.fold(Value.__add__))


@native
def sum_of_squares(x: Address, size: int) -> Any:
    return _lane_sum(_add_squares(size, _zeros(0), (x,)))


@native
def inverse_rms(x: Address, size: int, eps: float) -> Any:
    return np.float32(1) / np.sqrt(sum_of_squares(x, size) / np.float32(size) + eps)


@over_a_row
def scale_row(at: Value, lanes: int | None, factor: Value, x: Value, y: Value) -> Value:
    (y + at).store((x + at).load(F32, lanes) * factor)
    return factor


@over_a_row
def weigh_row(
    at: Value, lanes: int | None, factor: Value, x: Value, weight: Value, y: Value
) -> Value:
    (y + at).store((x + at).load(F32, lanes) * factor * (weight + at).load(F32, lanes))
    return factor


@over_a_row
def add_row(at: Value, lanes: int | None, factor: Value, x: Value, y: Value) -> Value:
    """y += factor * x."""
    (y + at).store((y + at).load(F32, lanes).add_product((x + at).load(F32, lanes), factor))
    return factor


@over_a_row
def _gate_row(
    at: Value, lanes: int | None, activation: list[Value], gates: Value, factors: Value, y: Value
) -> list[Value]:
    slope, cubic, limit, shift = activation
    gate = (gates + at).load(F32, lanes).at_most(limit)
    factor = (factors + at).load(F32, lanes).at_most(limit).at_least(limit * -1.0) + shift
    (y + at).store(gate * sigmoid(gate * (gate * gate * cubic + slope)) * factor)
    return activation


@kernel
def _norm() -> Any:
    @native
    def run(
        token: int,
        _: Address,
        x: Address,
        x_stride: int,
        weight: Address,
        residual: Address,
        y: Address,
        size: int,
        eps: float,
        scale: float,
    ) -> None:
        x, y = x + token * x_stride, y + 4 * token * size
        weigh_row(size, inverse_rms(x, size, eps) * scale, (x, weight, y))
        if residual:
            add_row(size, scale, (residual + 4 * token * size, y))

    return run


def rms_norm(
    program: Program, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: float
) -> Tensor:
    assert x.dtype == weight.dtype == torch.float32 and x.stride(1) == 1
    y = program.empty(*x.shape)
    program.launch(_norm(), x, 4 * x.stride(0), weight, residual, y, x.shape[1], eps, scale)
    return y


@kernel
def _gate() -> Any:
    @native
    def run(
        row: int,
        _: Address,
        gates: Address,
        gates_stride: int,
        factors: Address,
        factors_stride: int,
        residual: Address,
        y: Address,
        size: int,
        slope: float,
        cubic: float,
        limit: float,
        shift: float,
    ) -> None:
        rows = gates + row * gates_stride, factors + row * factors_stride, y + 4 * row * size
        _gate_row(size, (slope, cubic, limit, shift), rows)
        if residual:
            add_row(size, np.float32(1), (residual + 4 * row * size, rows[2]))

    return run


def gate(
    program: Program,
    gates: Tensor,
    factors: Tensor,
    activation: Activation,
    residual: Tensor | None = None,
    count: int | None = None,
) -> Tensor:
    y = program.empty(*gates.shape)
    rows = gates, 4 * gates.stride(0), factors, 4 * factors.stride(0), residual, y
    program.launch(_gate(), *rows, y.shape[1], *activation, count=count)
    return y
