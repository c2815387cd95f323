"""The linear layer of our Triton kernels: tensor cores for a few tokens, else cuBLAS."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from colab_llm.kernels.linear import Linear, Packed, shrink_for
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.shapes import Activation, LinearShape
from colab_llm.kernels.trellis import BLOCK, Trellis
from colab_llm.kernels.triton import dequantize, matmul, operands
from colab_llm.kernels.triton.tiles import STEP, pack_tiles

# Past this many tokens, writing the fp16 weight out once for cuBLAS beats unpacking it for each 32.
FUSED_TOKENS = 128
DEQUANTIZED = 1 << 27  # weights written out at a time, as a head may have a billion


def can_join(parts: Sequence[Packed], gated: bool) -> bool:
    """Whether the launches before and after the matmuls can serve all `parts` at once."""
    first, sizes = parts[0], [part.shape[0] for part in parts]
    if isinstance(first, QuantizedWeight):
        alike = all(
            isinstance(part, QuantizedWeight) and part.is_permuted_like(first) for part in parts
        )
    else:
        alike = all(isinstance(part, Trellis) for part in parts)
    unit = 16 if isinstance(first, QuantizedWeight) else BLOCK
    if not gated:  # padding may only come last
        return alike and not any(n % unit for n in sizes[:-1])
    if len(parts) == 1:
        return isinstance(first, QuantizedWeight) or sizes[0] % (2 * unit) == 0
    return alike and sizes == sizes[:1] * 2


class TiledLinear(Linear):
    """One launch for a plain weight. A permutation, float32 x or EXL3 adds one before it.

    Parts that differ in width take a matmul each. EXL3, or SwiGLU over two parts, adds one after.
    """

    def __init__(
        self,
        parts: Sequence[Packed],
        bias: Tensor | None,
        activation: Activation | None,
        fused: bool,
    ) -> None:
        super().__init__(bias, activation)
        first, gated = parts[0], activation is not None
        self.fused, self.outputs = fused, sum(part.shape[0] for part in parts) // (1 + gated)
        self.permutation = first.permutation if isinstance(first, QuantizedWeight) else None
        self.interleaved = gated and len(parts) == 1 and isinstance(first, QuantizedWeight)
        if self.interleaved and isinstance(first, QuantizedWeight):
            # 8 rows of the gate, then their 8 factors: one lane then holds both.
            rows = torch.arange(self.outputs + -self.outputs % 8, device=first.codes.device)
            rows = rows.clamp(max=self.outputs - 1).view(-1, 8)
            tiles = pack_tiles(first.rows(torch.cat([rows, rows + self.outputs], 1).flatten()))
            self.parts = [replace(tiles, form=replace(tiles.form, n=first.shape[0]))]
        else:
            self.parts = [pack_tiles(part) for part in parts]
        self.input_scales = self.output_scale = None
        self.shrink = shrink_for(max(part.largest() for part in parts), first.shape[1])
        if rotated := [part for part in parts if isinstance(part, Trellis)]:
            self.input_scales = torch.stack([part.input_scale for part in rotated])
            self.output_scale = torch.cat([part.output_scale for part in rotated])

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        forms, permuted = tuple(part.form for part in self.parts), self.permutation is not None
        yield LinearShape(forms, permuted, self.bias is not None, self.activation, residual, wide)

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        y = x.new_empty(len(x), self.outputs, dtype=dtype)
        if not len(x):
            return y
        residual = None if residual is None else residual.contiguous()
        inputs, divisors = self._prepare(x.contiguous())
        fused = self.fused and len(x) <= FUSED_TOKENS
        if (
            fused
            and self.output_scale is None
            and (self.activation is not None) == self.interleaved
        ):
            self._in_place(inputs[0], y, divisors, residual)
            return y
        width = sum(part.rows for part in self.parts)
        products = self._products(inputs, width, fused)
        epilogue = self.output_scale, divisors, self.bias, residual
        if width == self.outputs and not fused and all(each is None for each in epilogue):
            return products
        operands.finish(products, y, *epilogue, self.activation, self.interleaved)
        return y

    def _prepare(self, x: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        """The input of each part, and what float32 rows were divided by."""
        width, scales = self.parts[0].steps * STEP, self.input_scales
        if x.dtype == torch.float16 and x.shape[1] == width and self.permutation is scales is None:
            return [x] * len(self.parts), None
        copies, divisors = operands.prepare(x, width, self.permutation, scales, self.shrink)
        return list(copies.expand(len(self.parts), -1, -1)), divisors

    def _in_place(
        self, x: Tensor, y: Tensor, divisors: Tensor | None, residual: Tensor | None
    ) -> None:
        """Each part finishes its own columns of y."""
        if len(self.parts) == 1:
            matmul.matmul(self.parts[0], x, y, divisors, self.bias, residual, self.activation)
            return
        start = 0
        for part in self.parts:
            own = slice(start, start := start + part.rows)
            bias, added = (None if t is None else t[..., own] for t in (self.bias, residual))
            matmul.matmul(part, x, y[:, own], divisors, bias, added)

    def _products(self, inputs: Sequence[Tensor], width: int, fused: bool) -> Tensor:
        """The bare matmuls side by side, padding included."""
        dtype = torch.float32 if fused else torch.float16
        products = inputs[0].new_empty(len(inputs[0]), width, dtype=dtype)
        columns = products.split([part.rows for part in self.parts], 1)
        for part, x, y in zip(self.parts, inputs, columns, strict=True):
            if fused:
                matmul.matmul(part, x, y)
                continue
            count = DEQUANTIZED // x.shape[1] // 128 * 128
            for start in range(0, part.rows, count):
                rows = slice(start, start + count)
                torch.mm(x, dequantize.dequantize(part.some(rows)).T, out=y[:, rows])
        return products
