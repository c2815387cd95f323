"""Linear layers: what they compute, and how several projections become one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.shapes import Activation, LinearShape
from colab_llm.kernels.trellis import Trellis

Packed = QuantizedWeight | Trellis
Weight = Tensor | Packed

# Weights expanded at a time: what a CPU's cache holds, and on a GPU a bound on the memory taken.
CPU_SLICE, GPU_SLICE = 1 << 18, 1 << 24


class Projection(NamedTuple):
    weight: Weight  # [N, K]
    bias: Tensor | None = None


class Linear(nn.Module):
    """`residual + f(x @ weight.T + bias)`, where f is any `activation` over two halves.

    A float16 layer also takes float32 x, and then gives float32 with no overflow on the way.
    """

    def __init__(self, bias: Tensor | None, activation: Activation | None) -> None:
        super().__init__()
        self.bias, self.activation = bias, activation

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        """What it asks of kernels that have a self-test."""
        return iter(())

    def widening_shapes(self, residual: bool = False) -> Iterator[LinearShape]:
        """The same for `project_wide`."""
        return self.shapes(residual, wide=True)

    def forward(self, x: Tensor) -> Tensor:
        """For transformers' own modules, which pass any leading axes."""
        y = self.project(x.reshape(-1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[1])

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x is [T, K]."""
        y = self._affine(x)
        if self.activation:
            y = self.activation(*y.chunk(2, 1))
        return y if residual is None else residual + y

    def project_wide(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """From float16 to a float32 result, which may be past float16's range."""
        return self.project(x.float(), residual)

    def _affine(self, x: Tensor) -> Tensor:
        y = self._matmul(x)
        return y if self.bias is None else y.add_(self.bias)

    def _matmul(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def shrink_for(largest: float, inputs: int) -> float:
    """Float32 rows are divided by this times their peak, so that no float16 sum can overflow."""
    return max(largest * inputs / 60_000, 1 / 256)


class JoinedLinear(Linear):
    """Projections of one input that have nothing else in common."""

    def __init__(self, parts: Sequence[Linear], activation: Activation | None) -> None:
        super().__init__(None, activation)
        self.parts = list(parts)
        self._children = nn.ModuleList(parts)

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        for part in self.parts:
            yield from part.shapes(wide=wide)

    def _matmul(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)


def select_rows(projection: Projection, rows: Tensor) -> Projection:
    weight, bias = projection
    assert not isinstance(weight, Trellis), "its outputs are rotated together"
    weight = weight[rows] if isinstance(weight, Tensor) else weight.rows(rows)
    return Projection(weight, None if bias is None else bias[rows])


def fold_permutation(
    gate_up: Sequence[Projection], down: Projection
) -> tuple[Sequence[Projection], Projection]:
    """The same MLP, whose first half gives its outputs in the order in which `down` wants them.

    That saves an act-order or EXL2 model a launch in each layer.
    """
    if (
        not isinstance(down.weight, QuantizedWeight)
        or (permutation := down.weight.permutation) is None
    ):
        return gate_up, down
    folded = []
    for weight, bias in gate_up:
        if isinstance(weight, Trellis):
            return gate_up, down
        rows = torch.cat(
            [permutation + start for start in range(0, weight.shape[0], len(permutation))]
        )
        folded.append(select_rows(Projection(weight, bias), rows))
    return folded, Projection(replace(down.weight, permutation=None), down.bias)


def stack(weights: list[Weight]) -> list[Weight]:
    """As one weight, where they can be."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    coded = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if len(weights) == len(dense) > 1:
        return [torch.cat(dense)]
    if len(weights) == len(coded) > 1 and (whole := QuantizedWeight.stack(coded)):
        return [whole]
    return weights


def join_biases(parts: Sequence[Projection], dtype: torch.dtype) -> Tensor | None:
    given = [bias for _, bias in parts if bias is not None]
    if not given:
        return None
    biases = [given[0].new_zeros(w.shape[0]) if bias is None else bias for w, bias in parts]
    return torch.cat(biases).to(dtype)
