"""Values to and from the device, without waiting for the step that is running there."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


def send(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    # CUDA may wait for the stream before it copies pageable memory. torch keeps a pinned block
    # until its copy is done.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def fetch(values: Tensor) -> Callable[[], list[int]]:
    """Begin to read back. The result waits for `values`, and not for work launched since."""
    if not values.is_cuda:
        return values.tolist
    host = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return read
