"""Linear layers in plain torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from colab_llm.kernels.linear import CPU_SLICE, GPU_SLICE, Linear, Packed, shrink_for
from colab_llm.kernels.quantized import PackedCodes, QuantizedWeight
from colab_llm.kernels.shapes import Activation


class DenseLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> None:
        super().__init__(bias, activation)
        low, high = weight.aminmax()
        self.weight, self.shrink = weight, shrink_for(float(max(-low, high)), weight.shape[1])

    def _affine(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return functional.linear(x, self.weight, self.bias)
        return super()._affine(x)

    def _matmul(self, x: Tensor) -> Tensor:
        divisors = x.abs().amax(1, keepdim=True).mul_(self.shrink).clamp_(min=1e-20)
        return functional.linear((x / divisors).to(self.weight.dtype), self.weight) * divisors


class PlainLinear(Linear):
    """Any packed weight on any device, by expanding it a slice at a time for each call."""

    def __init__(self, weight: Packed, bias: Tensor | None, activation: Activation | None) -> None:
        super().__init__(bias, activation)
        self.packed = PackedCodes(weight) if isinstance(weight, QuantizedWeight) else weight

    def _matmul(self, x: Tensor) -> Tensor:
        inputs = self.packed.before(x.float() if x.is_cpu else x)  # CPUs are slow in 16 bits
        size = CPU_SLICE if x.is_cpu else GPU_SLICE
        rows = -(-size // inputs.shape[1] // 128) * 128
        products = [
            functional.linear(inputs, self.packed.expand(slice(row, row + rows), inputs.dtype))
            for row in range(0, self.packed.shape[0], rows)
        ]
        return self.packed.after(torch.cat(products, 1)).to(x.dtype)


def slow_note(layers: nn.Module) -> str | None:
    """For the owner, if some layers miss the fast matmuls that their device has."""
    plain = [each.packed for each in layers.modules() if isinstance(each, PlainLinear)]
    if any(isinstance(weight, PackedCodes) and weight.group % 8 for weight in plain):
        return (
            "Some layers take the slow plain matmul: the fast one needs groups in multiples of 8."
        )
    return None
