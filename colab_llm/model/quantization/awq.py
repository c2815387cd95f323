"""4-bit AWQ in the GEMM and GEMV layouts, as AutoAWQ writes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import FLOATS, group_size, unpack, unsupported, word


class Awq:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._layout = word(config, "version", "format") or "gemm"
        bits = word(config, "bits", "w_bit") or "4"
        if self._layout not in ("gemm", "gemv") or bits != "4":
            raise unsupported(f"{bits}-bit AWQ in the {self._layout} layout")
        if word(config, "backend") == "llm-awq":
            raise unsupported("AWQ in the llm-awq layout")
        self._group = int(word(config, "group_size", "q_group_size") or 128)

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        if self._layout == "gemv":
            return self._read_gemv(checkpoint, module, n, k)
        words = checkpoint.tensor(f"{module}.qweight", (k, n // 8), torch.int32)
        scale = checkpoint.tensor(f"{module}.scales", (None, n), *FLOATS)
        zeros = checkpoint.tensor(f"{module}.qzeros", (len(scale), n // 8), torch.int32)
        group = group_size(checkpoint, f"{module}.scales", len(scale), k, self._group)
        return QuantizedWeight(_by_output(words), 4, group, scale.T, _by_output(zeros))

    def _read_gemv(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        """Rows of scales and zero points are padded, so only the config gives the group."""
        group = self._group if self._group > 0 else k
        groups, unit = -(-k // group), 8 * max(1, 128 // group)
        padded = groups + -groups % unit
        words = checkpoint.tensor(f"{module}.qweight", (n, k // 8), torch.int32)
        scale = checkpoint.tensor(f"{module}.scales", (n, padded), *FLOATS)[:, :groups].clone()
        zeros = checkpoint.tensor(f"{module}.qzeros", (n, padded // 8), torch.int32)
        return QuantizedWeight(
            unpack(words, 4, k), 4, group, scale, unpack(zeros, 4, groups).clone()
        )


def _by_output(words: Tensor) -> Tensor:
    """[R, N/8] to [N, R]. A word holds its outputs in the order 0 2 4 6 1 3 5 7."""
    rows, count = words.shape
    fields = unpack(words, 4, 8 * count).view(rows, count, 2, 4)
    return fields.permute(1, 3, 2, 0).reshape(-1, rows).contiguous()
