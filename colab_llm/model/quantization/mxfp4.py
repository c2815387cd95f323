"""MXFP4, as gpt-oss stores its experts: 4-bit floats, with a power of two for each 32."""

from collections.abc import Iterator

import torch

from colab_llm.kernels.quantized import FP4_LEVELS, QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import unpack

GROUP = 32
EXPONENT_BIAS = 127


def read_stack(
    checkpoint: Checkpoint, name: str, count: int, n: int, k: int
) -> Iterator[QuantizedWeight]:
    """Each expert's matrix. Only stacks of experts are stored so, and all else is plain."""
    codes = checkpoint.tensor(f"{name}_blocks", (count, n, k // GROUP, GROUP // 2), torch.uint8)
    exponents = checkpoint.tensor(f"{name}_scales", (count, n, k // GROUP), torch.uint8)
    if int(exponents.max()) - EXPONENT_BIAS > 12:  # the kernels multiply in float16
        raise checkpoint.misfit(f"{name}_scales", "its scales are past what any model's can be")
    for own, exponent in zip(codes, exponents, strict=True):
        scale = torch.exp2(exponent.float() - EXPONENT_BIAS).half()
        yield QuantizedWeight(unpack(own.flatten(1), 4, k), 4, GROUP, scale, levels=FP4_LEVELS)
