"""Weights laid out as the CPU's matmul streams them. `decoders` reads these layouts.

A panel is 32 outputs: two vectors, with an output in each lane. A step is 32 inputs of a panel.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from colab_llm.kernels.linear import Weight
from colab_llm.kernels.quantized import QuantizedWeight, join_fields, split_planes
from colab_llm.kernels.shapes import PLAIN_KINDS, WeightFormat, kind_of
from colab_llm.kernels.trellis import BLOCK, Trellis

PANEL = STEP = 32
TAGGED_ZERO, STORED_ZERO = -1, -2  # any other `zero` is itself the zero point of every group


class Decoder(NamedTuple):
    """What a matmul is compiled for."""

    kind: str  # integer, levels, e4m3, one of PLAIN_KINDS, or an EXL3 codebook
    bits: float

    @property
    def takes_bytes(self) -> bool:
        """Its activations are rounded to int8. The others' stay float32."""
        return self.kind in ("integer", "levels")


class Stretch(NamedTuple):
    """Neighbouring steps that have one decoder."""

    decoder: Decoder
    data: Tensor  # [panels, all its steps' bytes]
    first_step: int
    steps: int
    zero: int = 0


@dataclass(frozen=True)
class Panels:
    form: WeightFormat
    stretches: list[Stretch]
    # uint8 [panels, groups, 32 float16 scales and then any 32 zero points]
    groups: Tensor | None = None
    group_steps: int = 1
    table: Tensor | None = None  # uint8 [16]: levels as integers, plus 128
    unit: float = 1.0  # what one of those integers stands for
    sources: Tensor | None = None  # int32 [32 * steps]: the input at each place, or -1 for none
    rotation: list[Tensor] = field(default_factory=list)  # EXL3's input and output scales

    @property
    def count(self) -> int:
        return len(self.stretches[0].data)

    @property
    def steps(self) -> int:
        return sum(stretch.steps for stretch in self.stretches)


def pack_panels(weight: Weight) -> Panels:
    if isinstance(weight, Tensor):
        return _pack_plain(weight if weight.dtype in PLAIN_KINDS else weight.float())
    return _pack_trellis(weight) if isinstance(weight, Trellis) else _pack_codes(weight)


def _by_panel(matrix: Tensor) -> Tensor:
    """[panels, 32, K] from [N, K]."""
    missing = -len(matrix) % PANEL
    padded = pad(matrix, (0, 0, 0, missing)) if missing else matrix
    return padded.reshape(-1, PANEL, matrix.shape[1])


def _pack_plain(weight: Tensor) -> Panels:
    """Input by input. In bfloat16 a word holds one lane of both vectors, which a mask parts."""
    n, k = weight.shape
    panels = _by_panel(pad(weight, (0, -k % STEP)) if k % STEP else weight)
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    decoder = Decoder(PLAIN_KINDS[weight.dtype], 8 * weight.itemsize)
    data = panels.mT.contiguous().flatten(1).view(torch.uint8)
    form = WeightFormat(PLAIN_KINDS[weight.dtype], n, k, decoder.bits)
    return Panels(form, [Stretch(decoder, data, 0, -(-k // STEP))])


def _pack_trellis(weight: Trellis) -> Panels:
    """A lane has an eighth of a tile's ring, which holds the tile's outputs n and n + 8.

    With a width that ends in a half, its words begin with the 16 bits before that eighth.
    """
    tiles, rings, words = weight.rings.shape
    halves = weight.rings.contiguous().view(torch.int16).unflatten(2, (-1, 2)).flip(3)
    halves = halves.reshape(tiles, rings, 8, -1)  # in the ring's order
    if halves.shape[3] % 2:
        halves = torch.cat([halves[..., -1:].roll(1, 2), halves], 3)
    eighths = halves.unflatten(3, (-1, 2)).flip(4).contiguous().view(torch.int32)[..., 0]
    data = eighths.unflatten(0, (-1, 2)).permute(0, 2, 4, 1, 3).contiguous().flatten(1)
    stretch = Stretch(Decoder(weight.codebook, words / 8), data.view(torch.uint8), 0, rings // 2)
    rotation = [weight.input_scale.float(), weight.output_scale.float()]
    assert 16 * tiles % BLOCK == 0
    return Panels(
        WeightFormat(weight.codebook, *weight.shape, words / 8), [stretch], rotation=rotation
    )


def _pack_codes(weight: QuantizedWeight) -> Panels:
    kind, (n, k) = kind_of(weight), weight.shape
    form = WeightFormat(
        kind, n, k, weight.bits if isinstance(weight.bits, int) else 0, weight.group
    )
    weight, sources = _in_whole_steps(weight)
    stretches, first = [], 0
    for bits, inputs in weight.runs:
        codes = _by_panel(weight.codes[:, STEP * first :][:, :inputs])
        zero = {"tagged": TAGGED_ZERO, "asymmetric": STORED_ZERO, "levels": 128}.get(
            kind, 2**bits // 2
        )
        decoder = Decoder(kind if weight.levels else "integer", bits)
        data = codes.mT.contiguous().flatten(1) if kind == "e4m3" else _pack_quads(codes, bits)
        stretches.append(Stretch(decoder, data, first, inputs // STEP, zero))
        first += inputs // STEP
    columns = [weight.scale.half()]
    columns += [weight.zero] if kind == "asymmetric" and weight.zero is not None else []
    groups = torch.cat([_by_panel(x).mT.contiguous().view(torch.uint8) for x in columns], 2)
    panels = Panels(form, stretches, groups, weight.group // STEP, sources=sources)
    if kind != "levels" or not weight.levels:
        return panels
    largest = max(map(abs, weight.levels))
    unit = 0.5 if all(2 * x % 1 == 0 for x in weight.levels) and largest < 64 else largest / 127
    table = torch.tensor([round(x / unit) + 128 for x in weight.levels], dtype=torch.uint8)
    return replace(panels, table=table, unit=unit)


def _in_whole_steps(weight: QuantizedWeight) -> tuple[QuantizedWeight, Tensor | None]:
    """The same weight with its groups padded to whole steps, and the input at each place."""
    k = weight.shape[1]
    if len(weight.runs) > 1:
        weight = weight.in_groups_of(math.gcd(weight.group, *(x.inputs for x in weight.runs[:-1])))
    group = min(weight.group, k)
    padded = group + -group % STEP
    sources = torch.arange(k) if weight.permutation is None else weight.permutation
    places = torch.arange(k) // group * padded + torch.arange(k) % group
    ends = torch.tensor([run.inputs for run in weight.runs]).cumsum(0)
    ends = (places[ends - 1] // STEP + 1) * STEP
    sizes = ends.diff(prepend=torch.zeros(1, dtype=ends.dtype)).tolist()
    runs = tuple(run._replace(inputs=size) for run, size in zip(weight.runs, sizes, strict=True))
    codes, total = weight.codes, sum(sizes)
    if total > k:
        codes = codes.new_zeros(len(codes), total).index_copy_(1, places, codes)
    spread = torch.full((total,), -1, dtype=torch.int32).index_copy_(0, places, sources.int())
    is_plain = weight.permutation is None and int(places[-1]) == k - 1
    return replace(weight, codes=codes, bits=runs, group=padded), None if is_plain else spread


def _pack_quads(codes: Tensor, bits: int) -> Tensor:
    """A lane's word holds four neighbouring inputs, a byte each, as the dot instructions take them.

    A step has 8 such quads. In a plane of width w, the 8 / w that share a word are w bits apart.
    """
    words = (
        codes.contiguous().view(torch.int32).unflatten(2, (-1, 8))
    )  # [panel, output, step, quad]
    quads = words.view(torch.uint8).unflatten(3, (8, 4))
    planes = []
    for fields, width in [(quads, 8)] if bits == 8 else split_planes(quads, bits):
        sharing = fields.contiguous().view(torch.int32)[..., 0].unflatten(3, (width, -1)).unbind(4)
        planes.append(join_fields(sharing, width))
    return torch.cat(planes, 3).flatten(2).mT.contiguous().flatten(1).view(torch.uint8)
