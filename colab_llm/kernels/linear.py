"""Linear layers: one class for each way that a weight is held in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.cpu_int4 import CpuInt4
from colab_llm.kernels.quantized import Codes, PlainCodes
from colab_llm.kernels.trellis import Trellis
from colab_llm.kernels.triton.tiles import suits_tiles

Packed = Codes | Trellis

# Weights expanded at a time: what a CPU's cache holds, and on a GPU a bound on the memory taken.
CPU_SLICE, GPU_SLICE = 1 << 18, 1 << 24
_HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Projection(NamedTuple):
    weight: Tensor | Packed  # [N, K]
    bias: Tensor | None = None


class Linear(nn.Module):
    """`residual + f(x @ weight.T + bias)`, where f is SwiGLU over two halves if `gated`.

    A float16 layer also takes float32 x, and then gives float32 with no overflow on the way.
    """

    def __init__(self, bias: Tensor | None, gated: bool) -> None:
        super().__init__()
        self.bias, self.gated = bias, gated

    def forward(self, x: Tensor) -> Tensor:
        """For transformers' own modules, which pass any leading axes."""
        y = self.project(x.reshape(-1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[1])

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x is [T, K]."""
        y = self._affine(x)
        if self.gated:
            gate, factor = y.chunk(2, 1)
            y = functional.silu(gate) * factor
        return y if residual is None else residual + y

    def _affine(self, x: Tensor) -> Tensor:
        y = self._matmul(x)
        return y if self.bias is None else y.add_(self.bias)

    def _matmul(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def shrink_for(largest: float, inputs: int) -> float:
    """Float32 rows are divided by this times their peak, so that no float16 sum can overflow."""
    return max(largest * inputs / 60_000, 1 / 256)


class DenseLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
        super().__init__(bias, gated)
        low, high = weight.aminmax()
        self.weight, self.shrink = weight, shrink_for(float(max(-low, high)), weight.shape[1])

    def _affine(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return functional.linear(x, self.weight, self.bias)
        return super()._affine(x)

    def _matmul(self, x: Tensor) -> Tensor:
        divisors = x.abs().amax(1, keepdim=True).mul_(self.shrink).clamp_(min=1e-20)
        return functional.linear((x / divisors).to(self.weight.dtype), self.weight) * divisors


class OneDnnLinear(Linear):
    """float32 on a CPU, laid out ahead of time: several times faster for a few tokens."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
        super().__init__(bias, gated)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 8)

    def _affine(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return y


class FbgemmLinear(Linear):
    """float16 weights and float32 sums on a CPU, which halves what a step must read."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
        super().__init__(bias, gated)
        self.weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def _affine(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self.weight)
        return y


class PlainLinear(Linear):
    """Any packed weight on any device, by expanding it a slice at a time for each call."""

    def __init__(self, weight: Packed, bias: Tensor | None, gated: bool) -> None:
        super().__init__(bias, gated)
        self.packed = PlainCodes(weight) if isinstance(weight, Codes) else weight

    def _matmul(self, x: Tensor) -> Tensor:
        inputs = self.packed.before(x.float() if x.is_cpu else x)  # CPUs are slow in 16 bits
        size = CPU_SLICE if x.is_cpu else GPU_SLICE
        rows = -(-size // inputs.shape[1] // 128) * 128
        products = [
            functional.linear(inputs, self.packed.expand(slice(row, row + rows), inputs.dtype))
            for row in range(0, self.packed.shape[0], rows)
        ]
        return self.packed.after(torch.cat(products, 1)).to(x.dtype)


class CpuInt4Linear(Linear):
    def __init__(self, weight: Codes, bias: Tensor | None, gated: bool) -> None:
        super().__init__(bias, gated)
        self.packed = CpuInt4(weight)

    def _matmul(self, x: Tensor) -> Tensor:
        return self.packed.matmul(x)


class JoinedLinear(Linear):
    """Projections of one input that have nothing else in common."""

    def __init__(self, parts: Sequence[Linear], gated: bool) -> None:
        super().__init__(None, gated)
        self.parts = nn.ModuleList(parts)

    def _matmul(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)


def build_linear(parts: Sequence[Projection], kernels: Kernels, gated: bool = False) -> Linear:
    """The fastest layer that `kernels` allows, whose outputs are those of `parts` end to end."""
    weights, bias = _stack([part.weight for part in parts]), _join_biases(parts, kernels.dtype)
    packed = [w for w in weights if not isinstance(w, Tensor) and suits_tiles(w)]
    if kernels.int4 in ("tensor cores", "dequantize") and len(packed) == len(weights):
        from colab_llm.kernels.triton import linear as tiled_linear

        if tiled_linear.can_join(packed, gated):
            return tiled_linear.TiledLinear(packed, bias, gated, kernels.int4 == "tensor cores")
        return JoinedLinear([build_linear([part], kernels) for part in parts], gated)
    if len(weights) > 1:
        return JoinedLinear([build_linear([part], kernels) for part in parts], gated)
    [weight] = weights
    if isinstance(weight, Tensor):
        return _dense_class(weight, kernels.dtype)(weight.to(kernels.dtype), bias, gated)
    if kernels.int4 == "cpu" and isinstance(weight, Codes) and CpuInt4.takes(weight):
        return CpuInt4Linear(weight, bias, gated)
    return PlainLinear(weight, bias, gated)


def fold_order(
    gate_up: Sequence[Projection], down: Projection
) -> tuple[Sequence[Projection], Projection]:
    """The same MLP, whose first half gives its outputs in the order in which `down` wants them.

    That saves an act-order or EXL2 model a launch in each layer.
    """
    if not isinstance(down.weight, Codes) or (order := down.weight.order) is None:
        return gate_up, down
    folded = []
    for weight, bias in gate_up:
        if isinstance(weight, Trellis):
            return gate_up, down
        rows = torch.cat([order + start for start in range(0, weight.shape[0], len(order))])
        weight = weight[rows] if isinstance(weight, Tensor) else weight.rows(rows)
        folded.append(Projection(weight, None if bias is None else bias[rows]))
    return folded, Projection(replace(down.weight, order=None), down.bias)


def _dense_class(
    weight: Tensor, dtype: torch.dtype
) -> type[DenseLinear | FbgemmLinear | OneDnnLinear]:
    if not weight.is_cpu or dtype != torch.float32:
        return DenseLinear
    # bfloat16 loses nothing in float16 but the last bits of its tiniest values.
    pieces = weight.flatten().split(CPU_SLICE)
    if _HAS_FBGEMM and all((x.half().float() - x).abs().max() <= 2**-24 for x in pieces):
        return FbgemmLinear
    return OneDnnLinear if _HAS_ONEDNN else DenseLinear


def _stack(weights: list[Tensor | Packed]) -> list[Tensor | Packed]:
    """As one weight, where they can be."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    coded = [weight for weight in weights if isinstance(weight, Codes)]
    if len(weights) == len(dense) > 1:
        return [torch.cat(dense)]
    if len(weights) == len(coded) > 1 and (whole := Codes.stack(coded)):
        return [whole]
    return weights


def _join_biases(parts: Sequence[Projection], dtype: torch.dtype) -> Tensor | None:
    given = [bias for _, bias in parts if bias is not None]
    if not given:
        return None
    biases = [given[0].new_zeros(w.shape[0]) if bias is None else bias for w, bias in parts]
    return torch.cat(biases).to(dtype)
