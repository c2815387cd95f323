"""EXL3, as ExLlamaV3's converter writes it. The trellis stays as it is on disk."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.trellis import BLOCK, MULTIPLIERS, Codebook, Trellis
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import FLOATS, unpack, unsupported, word

HALF_WORDS = (16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128)  # in a tile: 16 for each bit

# ExLlamaV3 stores these families' experts scaled down, by a factor that only its own code has.
RESCALED_FAMILIES = ("laguna", "mistral4")


class Exl3:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._codebook = word(config, "codebook")

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.trellis" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> Trellis:
        name, outputs, inputs = f"{module}.trellis", n + -n % BLOCK, k + -k % BLOCK
        tiles = checkpoint.tensor(name, (inputs // 16, outputs // 16, None), torch.int16)
        if tiles.shape[2] not in HALF_WORDS:
            raise checkpoint.misfit(name, f"EXL3 has no tiles of {tiles.shape[2] / 16:g} bits")
        return Trellis(
            tiles.view(torch.int32).transpose(0, 1).contiguous(),
            _codebook(checkpoint, module, self._codebook),
            _scales(checkpoint, f"{module}.su", inputs),
            _scales(checkpoint, f"{module}.sv", outputs),
            (n, k),
        )


def _codebook(checkpoint: Checkpoint, module: str, stated: str) -> Codebook:
    """A marker tensor names it, and holds its multiplier, which could once be chosen."""
    for codebook, multiplier in MULTIPLIERS.items():
        if (name := f"{module}.{codebook}") in checkpoint:
            shape = [1] * len(checkpoint.shape(name))
            stored = int(checkpoint.tensor(name, shape, torch.int32, torch.uint32)) & 0xFFFFFFFF
            if stored != multiplier:
                raise unsupported(f"EXL3's {codebook} codebook with the multiplier {stored:#x}")
            return codebook
    if stated not in ("", "3inst"):
        raise checkpoint.misfit(f"{module}.trellis", f"it lacks config.json's marker, {stated}")
    return "3inst"


def _scales(checkpoint: Checkpoint, name: str, size: int) -> Tensor:
    """Early files have signs alone, a bit each."""
    if name in checkpoint and f"{name}h" not in checkpoint:
        return 1 - 2 * unpack(checkpoint.tensor(name, (size // 16,), torch.int16), 1, size).half()
    return checkpoint.tensor(f"{name}h", (size,), *FLOATS).half()
