"""Weights as small codes with a scale for each group of inputs: every format but EXL3."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

WIDTHS = (8, 6, 5, 4, 3, 2)
# float8_e4m3fn's bits, moved into a float16 as they are, stand for its value over 256.
E4M3_SHRINK = 256
_E4M3 = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float() / E4M3_SHRINK
E4M3_LEVELS = tuple(_E4M3.nan_to_num().tolist())
FP4_LEVELS = tuple(sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))  # e2m1


class Run(NamedTuple):
    """Neighbouring inputs whose codes have one width."""

    bits: int
    inputs: int


@dataclass(frozen=True)
class QuantizedWeight:
    """`y = x[:, permutation] @ (value * scale).T`, for N outputs, K inputs and G groups.

    A value is `levels[code]` if there are levels, and else `code - zero`. With a byte a code, this
    form lives only while its layer loads.
    """

    codes: Tensor  # uint8 [N, K]
    bits: int | tuple[Run, ...]  # or runs, the widest first, which need zero and levels to be None
    group: int  # inputs that share a scale; the last group may be short
    scale: Tensor  # float [N, G]
    zero: Tensor | None = None  # uint8 [N, G]; None for the middle of the codes' range
    levels: tuple[float, ...] | None = None  # any 16, or E4M3_LEVELS
    permutation: Tensor | None = None  # int32 [K]

    @classmethod
    def from_groups(
        cls,
        codes: Tensor,
        bits: int | tuple[Run, ...],
        group_of: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Self:
        """From the group of each input, [K], which may be shuffled and uneven."""
        in_order, order = group_of.long().sort(stable=True)
        *full, last = in_order.unique_consecutive(return_counts=True)[1].tolist()
        group = math.gcd(*full) or last
        kept = in_order[::group]
        if isinstance(bits, int) and zero is not None and bool((zero == 1 << bits - 1).all()):
            zero = None
        weight = cls(codes, bits, group, scale[:, kept], None if zero is None else zero[:, kept])
        if torch.equal(in_order, group_of.long()):
            return weight
        return replace(weight, codes=codes[:, order], permutation=order.int())

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self | None:
        """One weight with the outputs of all `parts`, if they code their inputs alike."""
        first = parts[0]
        kinds = {(part.bits, part.group, part.levels, part.zero is None) for part in parts}
        if len(kinds) > 1 or not all(first.is_permuted_like(part) for part in parts):
            return None
        zeros = [part.zero for part in parts if part.zero is not None]
        return replace(
            first,
            codes=torch.cat([part.codes for part in parts]),
            scale=torch.cat([part.scale for part in parts]),
            zero=torch.cat(zeros) if zeros else None,
        )

    def is_permuted_like(self, other: Self) -> bool:
        if self.permutation is None or other.permutation is None:
            return self.permutation is other.permutation
        return torch.equal(self.permutation, other.permutation)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def runs(self) -> tuple[Run, ...]:
        return (Run(self.bits, self.shape[1]),) if isinstance(self.bits, int) else self.bits

    def largest(self) -> float:
        """A bound on the size of any weight."""
        peaks, start, largest = self.scale.abs().amax(0).tolist(), 0, 0.0
        for bits, inputs in self.runs:
            value = max(map(abs, self.levels)) if self.levels else 1 << bits - (self.zero is None)
            own = peaks[start // self.group : -(-(start + inputs) // self.group)]
            start, largest = start + inputs, max(largest, value * max(own))
        return largest

    def rows(self, rows: Tensor | slice) -> Self:
        zero = None if self.zero is None else self.zero[rows]
        return replace(self, codes=self.codes[rows], scale=self.scale[rows], zero=zero)

    def in_groups_of(self, group: int) -> Self:
        """The same weight in smaller groups, whose size divides the present one."""
        of = torch.arange(0, self.shape[1], group, device=self.codes.device) // self.group
        zero = None if self.zero is None else self.zero[:, of]
        return replace(self, group=group, scale=self.scale[:, of], zero=zero)


def split_planes(codes: Tensor, bits: int) -> list[tuple[Tensor, int]]:
    """Codes as one or two fields whose widths divide a byte: (fields, width), the lowest first."""
    low = 4 if bits >= 4 else 2
    return (
        [(codes, low)]
        if bits == low
        else [(codes & (1 << low) - 1, low), (codes >> low, bits - low)]
    )


def join_fields(fields: Sequence[Tensor], width: int) -> Tensor:
    """One byte from each set of fields, the first lowest."""
    packed = fields[0].clone(memory_format=torch.contiguous_format)
    for place, field in enumerate(fields[1:], 1):
        packed |= field << place * width
    return packed


class PackedCodes:
    """`QuantizedWeight` packed for plain torch, in a layout that whole-row operations can expand.

    A byte holds inputs that lie a half, a quarter or an eighth of their run apart.
    """

    def __init__(self, weight: QuantizedWeight) -> None:
        self.shape, self.group, self.runs = weight.shape, weight.group, weight.runs
        self.scale, self.zero, self.permutation = weight.scale, weight.zero, weight.permutation
        if self.scale.itemsize > 2:  # as the kernels hold it
            self.scale = self.scale.half()
        device = weight.codes.device
        self.levels = None if weight.levels is None else torch.tensor(weight.levels, device=device)
        self.planes: list[list[tuple[Tensor, int]]] = []
        for run, codes in zip(
            self.runs, weight.codes.split([run.inputs for run in self.runs], 1), strict=True
        ):
            codes = pad(codes, (0, -run.inputs % 8))
            planes = [(codes, 8)] if run.bits == 8 else split_planes(codes, run.bits)
            self.planes.append([(join_fields(f.chunk(8 // w, 1), w), w) for f, w in planes])

    def before(self, x: Tensor) -> Tensor:
        return x if self.permutation is None else x.index_select(1, self.permutation)

    def after(self, y: Tensor) -> Tensor:
        return y

    def expand(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """Some rows of the dense weight."""
        scale, k = self.scale[rows], self.shape[1]
        weight = scale.new_empty(len(scale), scale.shape[1] * self.group, dtype=dtype)
        spans = weight[:, :k].split([run.inputs for run in self.runs], 1)
        for run, planes, span in zip(self.runs, self.planes, spans, strict=True):
            codes, *high = (_fields(plane[rows], width) for plane, width in planes)
            codes = (codes | high[0] << planes[0][1] if high else codes)[:, : run.inputs]
            if self.levels is not None:
                span.copy_(self.levels.index_select(0, codes.int().flatten()).view_as(codes))
            elif self.zero is None:
                span.copy_((codes - (1 << run.bits - 1)).view(torch.int8))
            else:
                span.copy_(codes)
        groups = weight.view(*scale.shape, self.group)
        if self.zero is not None:
            groups -= self.zero[rows, :, None].to(dtype)
        groups *= scale[..., None].to(dtype)
        return weight[:, :k]


def _fields(plane: Tensor, width: int) -> Tensor:
    if width == 8:
        return plane
    return torch.cat([plane >> at for at in range(0, 8, width)], 1).bitwise_and_((1 << width) - 1)
