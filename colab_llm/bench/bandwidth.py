"""How fast the device's memory is, and how much of it a step of decoding reads."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from colab_llm.settings import Settings

if TYPE_CHECKING:
    from colab_llm.kernels.device import Device


@dataclass(frozen=True)
class Traffic:
    device: str
    bytes_per_second: float  # measured
    weights: int | None  # bytes a step; None where that depends on which experts are chosen
    cache: Mapping[int, int]  # bytes for one user, by context

    def share(self, users: int, context: int, tokens_per_second: float) -> float | None:
        if self.weights is None:
            return None
        step = self.weights + users * self.cache[context]
        return step * tokens_per_second / users / self.bytes_per_second


def traffic(settings: Settings, contexts: Sequence[int], hub_token: str | None) -> Traffic:
    """Run it apart: it imports torch, and takes GPU memory."""
    import torch

    from colab_llm.hub import listing
    from colab_llm.hub.gpus import NamedGpu
    from colab_llm.hub.plan import plan_source
    from colab_llm.kernels.device import Device

    device = Device.select(settings.device)
    rate = _read_rate(device)
    if device.is_gpu:  # the server has filled it, and planned when it was empty
        device = NamedGpu.emptied(device, torch.cuda.mem_get_info(device.where)[1])
    source = listing.locate(settings.repo_id or device.default_model, settings.revision, hub_token)
    fit = plan_source(source, settings, device, device.dtype(settings.dtype)).fit
    weights = fit.footprint.read_by_a_step(fit.dtype, fit.quantize)
    cache = {context: fit.cache_bytes(context) for context in contexts}
    return Traffic(device.name, rate, None if fit.footprint.has_experts else weights, cache)


def _read_rate(device: "Device") -> float:
    """The best of several sums over a buffer that is far larger than the device's caches."""
    import torch

    buffer = torch.ones(min(device.free_bytes() // 2, 2**30) // 4, device=device.where)
    sums, best = 20 if device.is_gpu else 1, float("inf")  # enough to hide a launch and a sync
    for _ in range(6):
        start = time.perf_counter()
        [buffer.sum() for _ in range(sums)][-1].item()
        best = min(best, time.perf_counter() - start)
    return buffer.nbytes * sums / best
