"""bitsandbytes checkpoints: nf4 and fp4, double quantized or not, and 8 bits."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import FLOATS, unsupported, word


class Bitsandbytes:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._kind = word(config, "bnb_4bit_quant_type") or "fp4"
        if self._kind not in ("nf4", "fp4"):
            raise unsupported(f"bitsandbytes {self._kind}")

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.weight.absmax" in checkpoint or f"{module}.SCB" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        name = f"{module}.weight"
        if f"{module}.SCB" in checkpoint:
            return _read_int8(checkpoint, module, n, k)
        state_name = f"{name}.quant_state.bitsandbytes__{self._kind}"
        text = bytes(checkpoint.tensor(state_name, (None,), torch.uint8).tolist())
        try:
            state = json.loads(text)
            shape, block = list(state["shape"]), int(state["blocksize"])
            scale = (
                _block_scales(checkpoint, name, -(-n * k // block), state)
                if shape == [n, k]
                else None
            )
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise checkpoint.misfit(state_name, "it is not bitsandbytes' JSON") from error
        # The bytes may be stored as any type, for the sake of sharded training.
        pairs = checkpoint.tensor(name, (None, 1), torch.uint8, *FLOATS).view(torch.uint8).flatten()
        if scale is None or len(pairs) != -(-n * k // 2):
            raise checkpoint.misfit(name, f"it packs {shape} and config.json calls for [{n}, {k}]")
        codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: n * k].view(n, k)
        group = math.gcd(block, k)  # blocks run on from one row into the next
        scale = scale.repeat_interleave(block // group)[: n * k // group].view(n, -1)
        levels = checkpoint.tensor(f"{name}.quant_map", (16,), *FLOATS)
        return QuantizedWeight(codes, 4, group, scale, levels=tuple(levels.tolist()))


def _block_scales(checkpoint: Checkpoint, name: str, blocks: int, state: dict[str, Any]) -> Tensor:
    if "nested_blocksize" not in state:
        return checkpoint.tensor(f"{name}.absmax", (blocks,), *FLOATS)
    size = int(state["nested_blocksize"])
    codes = checkpoint.tensor(f"{name}.absmax", (blocks,), torch.uint8)
    levels = checkpoint.tensor(f"{name}.nested_quant_map", (256,), *FLOATS)
    peaks = checkpoint.tensor(f"{name}.nested_absmax", (-(-blocks // size),), *FLOATS)
    return levels[codes.int()] * peaks.repeat_interleave(size)[:blocks] + float(
        state["nested_offset"]
    )


def _read_int8(checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
    layout = f"{module}.weight_format"
    if layout in checkpoint and checkpoint.tensor(layout, (), torch.uint8):
        raise unsupported("8-bit bitsandbytes in a GPU's own tile order")
    weight = checkpoint.tensor(f"{module}.weight", (n, k), torch.int8)
    peaks = checkpoint.tensor(f"{module}.SCB", (n,), *FLOATS)
    return QuantizedWeight(weight.view(torch.uint8) ^ 128, 8, k, peaks[:, None].float() / 127)
