"""Memory for the CPU's kernels: on whole cache lines, and for weights on huge pages."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

LINE = 128  # bytes: a cache line, with the neighbour that is fetched along with it
ARENA_BYTES = 1 << 25


def aligned_bytes(size: int) -> npt.NDArray[np.uint8]:
    """Zeros. For 4 MB or more, NumPy asks Linux for huge pages."""
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size]


class _Arena:
    """Small matrices share huge pages, or a step would walk the page tables every 4 KB."""

    def __init__(self) -> None:
        self._free = aligned_bytes(0)

    def __call__(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""
        if tensor.nbytes > ARENA_BYTES // 8:
            memory = aligned_bytes(tensor.nbytes)
        else:
            if len(self._free) < tensor.nbytes:
                self._free = aligned_bytes(ARENA_BYTES)
            memory = self._free[: tensor.nbytes]
            self._free = self._free[tensor.nbytes + -tensor.nbytes % LINE :]
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)


on_huge_pages = _Arena()
