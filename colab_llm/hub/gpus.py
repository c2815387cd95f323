"""GPUs by name, to plan for one that is not here."""

import re
from dataclasses import dataclass, replace
from typing import Self

import torch

from colab_llm.errors import SettingsError
from colab_llm.kernels.device import Device


@dataclass(frozen=True, kw_only=True)
class NamedGpu(Device):
    memory: int

    @classmethod
    def emptied(cls, gpu: Device, total: int) -> Self:
        """As it is with nothing on it but CUDA's context."""
        return cls(**vars(gpu), memory=total - 300_000_000)

    def free_bytes(self) -> int:
        return self.memory

    def times(self, count: int) -> Self:
        return replace(self, name=f"{count} x {self.name}", memory=count * self.memory)


def _gpu(name: str, capability: tuple[int, int], gibibytes: float) -> NamedGpu:
    gpu = Device(torch.device("cuda"), name, capability, has_triton=True)
    return NamedGpu.emptied(gpu, int(gibibytes * 2**30))


# Colab's and Kaggle's, smallest first, with the memory that CUDA reports for them.
GPUS = {
    gpu.name: gpu
    for gpu in (
        _gpu("T4", (7, 5), 14.74),
        _gpu("L4", (8, 9), 22.16),
        _gpu("A100", (8, 0), 39.56),
        _gpu("A100-80GB", (8, 0), 79.25),
        _gpu("H100", (9, 0), 79.18),
        _gpu("G4", (12, 0), 94.97),
        _gpu("P100", (6, 0), 15.89),  # last, so never advised: our kernels do not run on it
    )
}
_NAME = re.compile(r"(?:([1-9])X)?(?:NVIDIA|TESLA)*(.+?)(?:GPU)?(?:X([1-9]))?")


def gpu_named(text: str) -> tuple[NamedGpu, int]:
    """The GPU and how many of it, from such as `Tesla T4`, `2xT4` or `24GB`."""
    known = {name.replace("-", ""): gpu for name, gpu in GPUS.items()} | {"A10040GB": GPUS["A100"]}
    if parts := _NAME.fullmatch(re.sub(r"[\s_-]", "", text).upper()):
        count = int(parts[1] or parts[3] or 1)
        if parts[2] in known:
            return known[parts[2]], count
        if size := re.fullmatch(r"([1-9]\d{0,2}(?:\.\d+)?)GI?B?", parts[2]):
            return _gpu(f"{size[1]} GB GPU", (8, 0), float(size[1]) * 0.95), count
    raise SettingsError(f"--gpu takes one of {', '.join(GPUS)}, a size such as 24GB, or 2xT4.")
