"""Weights of one byte, fp8 or int8, with a scale for the tensor or each row, group or block."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.quantized import E4M3_LEVELS, E4M3_SHRINK, QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import FLOATS, group_size, unsupported, word


class Fp8:
    """`quant_method: fp8`, as DeepSeek, Qwen and AutoFP8 publish it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (kind := word(config, "fmt")) not in ("", "e4m3", "float8_e4m3fn"):
            raise unsupported(f"fp8 in the {kind} format")
        self._block = [int(side) for side in config.get("weight_block_size") or ()]

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return _scale_name(checkpoint, module) in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        name = _scale_name(checkpoint, module)
        blocks = tuple(-(-size // side) for size, side in zip((n, k), self._block, strict=False))
        if blocks and checkpoint.shape(name) != blocks:
            raise checkpoint.misfit(name, f"config.json calls for {list(blocks)}")
        return read_bytes(checkpoint, module, n, k, self._block)


def read_bytes(
    checkpoint: Checkpoint,
    module: str,
    n: int,
    k: int,
    block: Sequence[int] | None,
    group: object = None,
    has_zero: bool = False,
) -> QuantizedWeight:
    weight = checkpoint.tensor(f"{module}.weight", (n, k), torch.float8_e4m3fn, torch.int8)
    name = _scale_name(checkpoint, module)
    shape = checkpoint.shape(name)
    rows, groups = (*shape, 1, 1)[:2]
    if len(shape) > 2:
        raise checkpoint.misfit(name, "scales have two axes at most")
    tall, wide = block or (None, group)
    of_row = torch.arange(n, device=weight.device) // group_size(checkpoint, name, rows, n, tall)
    size = group_size(checkpoint, name, groups, k, wide)

    def by_row(name: str, *types: torch.dtype) -> Tensor:
        return checkpoint.tensor(name, shape, *types).view(rows, groups)[of_row]

    scale, codes = by_row(name, *FLOATS), weight.view(torch.uint8)
    if weight.dtype != torch.int8:
        return QuantizedWeight(codes, 8, size, scale.float() * E4M3_SHRINK, levels=E4M3_LEVELS)
    zero = by_row(f"{module}.weight_zero_point", torch.int8) if has_zero else None
    return QuantizedWeight(
        codes ^ 128, 8, size, scale, None if zero is None else zero.view(torch.uint8) ^ 128
    )


def _scale_name(checkpoint: Checkpoint, module: str) -> str:
    """Despite its name, `weight_scale_inv` is multiplied too."""
    name = f"{module}.weight_scale"
    return name if name in checkpoint else f"{name}_inv"
