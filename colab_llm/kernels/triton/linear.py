"""The linear layer of our Triton kernels: tensor cores for a few tokens, else cuBLAS."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from colab_llm.kernels.linear import Linear, Projection, Weight, select_rows, shrink_for
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.shapes import Activation, LinearShape
from colab_llm.kernels.trellis import BLOCK, Trellis
from colab_llm.kernels.triton import dequantize, matmul, operands
from colab_llm.kernels.triton.routing import Routes
from colab_llm.kernels.triton.tiles import STEP, pack_tiles

# Past this many tokens, writing the fp16 weight out once for cuBLAS beats unpacking it for each 32.
FUSED_TOKENS = 128
DEQUANTIZED = 1 << 27  # weights written out at a time, as a head may have a billion


def can_join(parts: Sequence[Weight], gated: bool) -> bool:
    """Whether the launches before and after the matmuls can serve all `parts` at once."""
    rotated, sizes = isinstance(parts[0], Trellis), [part.shape[0] for part in parts]
    alike = all(isinstance(part, Trellis) == rotated for part in parts)
    unit = BLOCK if rotated else 16
    if not gated:  # padding may only come last
        return alike and not any(n % unit for n in sizes[:-1])
    if len(parts) == 1:
        return not rotated or sizes[0] % (2 * unit) == 0
    return alike and sizes == sizes[:1] * 2


class TiledLinear(Linear):
    """One launch for most weights. A permutation, float32 x or EXL3 adds one before it.

    Parts that differ in width take a matmul each. EXL3, or SwiGLU over two parts, adds one after.
    In a stack of experts, the bias, permutations and scales have a first axis for the experts.
    """

    def __init__(
        self,
        parts: Sequence[Weight],
        bias: Tensor | None,
        activation: Activation | None,
        fused: bool,
    ) -> None:
        super().__init__(bias, activation)
        first, gated = parts[0], activation is not None
        self.fused, self.outputs = fused, sum(part.shape[0] for part in parts) // (1 + gated)
        self.permutations = _permutations(parts)
        self.interleaved = gated and len(parts) == 1 and not isinstance(first, Trellis)
        if self.interleaved and not isinstance(first, Trellis):
            # 8 rows of the gate, then their 8 factors: one lane then holds both.
            device = (first if isinstance(first, Tensor) else first.codes).device
            rows = torch.arange(self.outputs + -self.outputs % 8, device=device)
            rows = rows.clamp(max=self.outputs - 1).view(-1, 8)
            rows = torch.cat([rows, rows + self.outputs], 1).flatten()
            tiles = pack_tiles(select_rows(Projection(first), rows).weight)
            self.parts = [replace(tiles, form=replace(tiles.form, n=first.shape[0]))]
        else:
            self.parts = [pack_tiles(part) for part in parts]
        self.input_scales = self.output_scale = None
        self.shrink = shrink_for(max(map(_largest, parts)), first.shape[1])
        if rotated := [part for part in parts if isinstance(part, Trellis)]:
            self.input_scales = torch.stack([part.input_scale for part in rotated])
            self.output_scale = torch.cat([part.output_scale for part in rotated])

    @property
    def shape(self) -> LinearShape:
        forms, permuted = tuple(part.form for part in self.parts), self.permutations is not None
        return LinearShape(forms, permuted, self.bias is not None, self.activation)

    @property
    def copies(self) -> int:
        """Of x: one for each part, if they take it differently."""
        own = self.input_scales if self.permutations is None else self.permutations
        return 1 if own is None else own.shape[-2]

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        yield replace(self.shape, residual=residual, wide=wide)

    def widening_shapes(self, residual: bool = False) -> Iterator[LinearShape]:
        yield replace(self.shape, residual=residual, widens=True)

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        fused = self.fused and len(x) <= FUSED_TOKENS
        if self.parts[0].is_plain:  # cuBLAS needs no compiling, and is as fast at a bare matmul
            is_bare = all(each is None for each in (self.bias, residual, self.activation))
            fused = fused and x.dtype == torch.float16 and not is_bare
        return self._project(x, residual, dtype, fused)

    def project_wide(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.fused and len(x) <= FUSED_TOKENS:  # whose sums are float32 as it is
            return self._project(x, residual, torch.float32, fused=True)
        return self.project(x.float(), residual)

    def write(
        self, x: Tensor, y: Tensor, residual: Tensor | None, routes: Routes | None = None
    ) -> None:
        """By our own matmul. With `routes`, y has a row a pair, and x a row a token or a pair."""
        inputs, divisors = self._prepare(x, routes)
        if self.output_scale is None and (self.activation is not None) == self.interleaved:
            self._in_place(inputs, y, divisors, residual, routes)
            return
        products, columns = self._new_products(y, torch.float32)
        for part, own, column in zip(self.parts, inputs, columns, strict=True):
            matmul.matmul(part, own, column, routes=routes)
        self._finish(products, y, divisors, residual, routes)

    def _project(
        self, x: Tensor, residual: Tensor | None, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        if len(x) and not fused:
            return self._by_cublas(x, residual, dtype)
        y = x.new_empty(len(x), self.outputs, dtype=dtype)
        if len(x):
            self.write(x, y, residual)
        return y

    def _by_cublas(self, x: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
        inputs, divisors = self._prepare(x, None)
        products, columns = self._new_products(x, torch.float16)
        for part, own, column in zip(self.parts, inputs, columns, strict=True):
            count = part.rows if part.is_plain else DEQUANTIZED // own.shape[1] // 128 * 128
            for start in range(0, part.rows, count):
                rows = slice(start, start + count)
                torch.mm(own, dequantize.dequantize(part.some(rows)).T, out=column[:, rows])
        epilogue = self.output_scale, divisors, self.bias, residual, self.activation
        if products.shape[1] == self.outputs and all(each is None for each in epilogue):
            return products
        y = x.new_empty(len(x), self.outputs, dtype=dtype)
        self._finish(products, y, divisors, residual, None)
        return y

    def _prepare(self, x: Tensor, routes: Routes | None) -> tuple[Sequence[Tensor], Tensor | None]:
        """The input of each part, and what float32 rows were divided by."""
        width, orders, scales = self.parts[0].steps * STEP, self.permutations, self.input_scales
        if x.dtype == torch.float16 and x.shape[1] == width and orders is scales is None:
            return [x] * len(self.parts), None
        copies, divisors = operands.prepare(
            x, self.copies, width, orders, scales, self.shrink, self._owners(routes)
        )
        return list(copies.expand(len(self.parts), -1, -1)), divisors

    def _in_place(
        self,
        inputs: Sequence[Tensor],
        y: Tensor,
        divisors: Tensor | None,
        residual: Tensor | None,
        routes: Routes | None,
    ) -> None:
        """Each part finishes its own columns of y."""
        if len(self.parts) == 1:
            epilogue = divisors, self.bias, residual, self.activation
            matmul.matmul(self.parts[0], inputs[0], y, *epilogue, routes)
            return
        start = 0
        for part, x in zip(self.parts, inputs, strict=True):
            own = slice(start, start := start + part.rows)
            bias, added = (None if t is None else t[..., own] for t in (self.bias, residual))
            matmul.matmul(part, x, y[:, own], divisors, bias, added)

    def _new_products(self, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
        """Room for the bare matmuls side by side, padding included, and each part's share of it."""
        widths = [part.rows for part in self.parts]
        products = like.new_empty(len(like), sum(widths), dtype=dtype)
        return products, products.split(widths, 1)

    def _finish(
        self,
        products: Tensor,
        y: Tensor,
        divisors: Tensor | None,
        residual: Tensor | None,
        routes: Routes | None,
    ) -> None:
        epilogue = self.output_scale, divisors, self.bias, residual, self.activation
        operands.finish(products, y, *epilogue, self.interleaved, self._owners(routes))

    def _owners(self, routes: Routes | None) -> operands.Owners:
        return operands.Owners(routes and routes.chosen, self.parts[0].directory)


def _permutations(parts: Sequence[Weight]) -> Tensor | None:
    """[1, K] if the parts agree, and else [parts, K]."""
    orders = [part.permutation if isinstance(part, QuantizedWeight) else None for part in parts]
    if not (given := [order for order in orders if order is not None]):
        return None
    if len(given) == len(parts) and all(torch.equal(given[0], order) for order in given[1:]):
        return given[0][None]
    identity = torch.arange(len(given[0]), dtype=torch.int32, device=given[0].device)
    return torch.stack([identity if order is None else order for order in orders])


def _largest(weight: Weight) -> float:
    if not isinstance(weight, Tensor):
        return weight.largest()
    low, high = weight.aminmax()
    return float(max(-low, high))
