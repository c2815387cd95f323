"""Keeps each token to the columns of its own adapter."""

from typing import Any

import numpy as np
from torch import Tensor

from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.program import Program
from colab_llm.kernels.cpu.simd import read_int32, write_float


@kernel
def _mask() -> Any:
    @native
    def run(
        token: int,
        _: Address,
        x: Address,
        size: int,
        owners: Address,
        adapters: Address,
        adapters_stride: int,
    ) -> None:
        adapter = read_int32(adapters, token * adapters_stride)
        for column in range(size):
            if read_int32(owners, column) != adapter:
                write_float(x, token * size + column, np.float32(0))

    return run


def mask_columns(program: Program, x: Tensor, owners: Tensor, adapters: Tensor) -> None:
    assert x.is_contiguous()
    program.launch(_mask(), x, x.shape[1], owners, adapters, int(len(adapters) > 1))
