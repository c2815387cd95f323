"""The device, and every choice that depends on it, as pure functions of its properties."""

import importlib.util
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from colab_llm.errors import SettingsError
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.reference.backend import ReferenceBackend
from colab_llm.settings import Level, Precision

CPU_CACHE_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Device:
    where: torch.device
    name: str
    capability: tuple[int, int] | None  # None for a CPU
    has_triton: bool

    @classmethod
    def select(cls, wanted: str) -> Self:
        if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
            return cls(torch.device("cpu"), "CPU", None, has_triton=False)
        index = int(wanted.partition(":")[2] or 0)
        if index >= torch.cuda.device_count():
            raise SettingsError(
                f"There is no GPU {wanted}. On Colab pick one under Runtime > Change runtime type; "
                "else use --device cpu."
            )
        torch.cuda.set_device(index)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for each new prompt length
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # Qwen2 overflows
        return cls(
            torch.device("cuda", index),
            torch.cuda.get_device_name(index),
            torch.cuda.get_device_capability(index),
            importlib.util.find_spec("triton") is not None,
        )

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def default_model(self) -> str:
        return "Qwen/Qwen3-8B-AWQ" if self.is_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct"

    @property
    def chunk(self) -> int:
        """Prompt tokens a step: enough to pay for dequantizing, few enough not to stall others."""
        return 1024 if self.is_gpu else 256

    def dtype(self, wanted: Precision) -> torch.dtype:
        # torch.cuda.is_bf16_supported() counts emulation, so a T4 would say yes.
        if wanted == "bfloat16" and self.capability and self.capability < (8, 0):
            raise SettingsError(f"The {self.name} has no bfloat16. Use --dtype auto or float32.")
        dtype: torch.dtype = getattr(torch, "float16" if wanted == "auto" else wanted)
        return dtype

    def levels(self, dtype: torch.dtype) -> tuple[list[Level], str | None]:
        """The kernel levels that can run here, fastest first, and why the others cannot."""
        if self.capability is None:
            if dtype == torch.float32:
                return ["torch"], "the Numba kernels round their operands"
            return ["numba", "torch"], "the Triton kernels need a GPU"
        if not self.has_triton:
            return ["torch"], "Triton is not installed"
        if dtype != torch.float16:
            return ["torch"], "the Triton kernels need float16"
        if self.capability < (7, 5):
            return ["dequantize", "torch"], f"the {self.name} is older than a T4"
        return ["graphs", "eager", "dequantize", "torch"], None

    def cache_bytes(self, free: int) -> int:
        return int(free * 0.9) if self.is_gpu else min(CPU_CACHE_BYTES, free // 2)

    def free_bytes(self) -> int:
        """On a GPU, what torch holds for reuse does not count as free."""
        if self.where.type == "cuda":
            return torch.cuda.mem_get_info(self.where)[0]
        return psutil.virtual_memory().available


def kernels_at(level: Level, dtype: torch.dtype, eight_bit_cache: bool = False) -> KernelBackend:
    """A compiler is imported only here, since it is slow to import and may be absent."""
    if level == "torch":
        return ReferenceBackend(dtype, eight_bit_cache)
    if level == "numba":
        from colab_llm.kernels.cpu.backend import NumbaBackend

        return NumbaBackend(torch.float32, eight_bit_cache)
    from colab_llm.kernels.triton import backend

    kind = backend.DequantizeBackend if level == "dequantize" else backend.TritonBackend
    return kind(dtype, eight_bit_cache)
