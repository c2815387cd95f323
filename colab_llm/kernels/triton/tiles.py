"""Packed weights laid out as the lanes of a warp will read them.

A tile is 16 outputs, and a step 64 inputs of a tile. In a step, lane `4 * row + quarter` has 16
pairs of weights: pair `8 * half + 4 * lower + i` is for output `row + 8 * lower` and the two
inputs from `32 * half + 8 * quarter + 2 * i`. Plain weights stay in rows, which cuBLAS reads too.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from colab_llm.kernels.linear import Weight
from colab_llm.kernels.quantized import (
    FP4_LEVELS,
    WIDTHS,
    QuantizedWeight,
    Run,
    join_fields,
    split_planes,
)
from colab_llm.kernels.shapes import Kind, WeightFormat, kind_of
from colab_llm.kernels.trellis import Trellis

STEP = 64
MXFP4_SHIFT = 256  # a scale times this is a float16 with a low byte of 0, from 2^-24 to 2^7
PACKED_ROWS = 1 << 14  # at a time: packing takes a few bytes a weight, and a head has a billion


@dataclass(frozen=True)
class Tiles:
    form: WeightFormat
    words: Tensor  # int32 [tiles, steps * 32 * bits]
    rows: int  # padding included
    steps: int
    # int16 [tiles, G, 8 rows, the upper and lower float16 scale, and then their zeros if any].
    # MXFP4 has [tiles, steps, 8 rows, half], each the upper and lower scale in a byte.
    groups: Tensor | None = None
    # int32. For levels, their 16 low bytes and 16 high, twice. For mixed widths: log2 of the group,
    # G, the words in a tile, and for each of WIDTHS its first step, its steps and its first word.
    table: Tensor | None = None
    # For a stack of experts, whose tensors above are all one flat buffer. int64 [experts, 4]: each
    # one's place in the stack or -1, and where its words, groups and table start.
    directory: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.form.kind == "float16"

    def some(self, rows: slice) -> Self:
        tiles = slice(rows.start // 16, rows.stop // 16)
        groups = None if self.groups is None else self.groups[tiles]
        words = self.words[tiles]
        return replace(self, words=words, rows=16 * len(words), groups=groups)


def suits_tiles(weight: Weight) -> bool:
    """A lane's 8 neighbouring inputs must share a scale."""
    if not isinstance(weight, QuantizedWeight):
        return True
    return weight.group % 8 == 0 or weight.group >= weight.shape[1]


def fills_tiles(n: int, k: int) -> bool:
    """Whether a plain weight of this shape can be read where it lies."""
    return n % 16 == k % STEP == 0


def pack_tiles(weight: Weight) -> Tiles:
    if isinstance(weight, Tensor):
        return _pack_plain(weight)
    return _pack_codes(weight) if isinstance(weight, QuantizedWeight) else _pack_trellis(weight)


def _pack_plain(weight: Tensor) -> Tiles:
    n, k = weight.shape
    whole = weight if fills_tiles(n, k) else pad(weight, (0, -k % STEP, 0, -n % 16))
    words = whole.half().contiguous().view(torch.int32).view(len(whole) // 16, -1)
    return Tiles(WeightFormat("float16", n, k, 16), words, len(whole), whole.shape[1] // STEP)


def _pack_trellis(weight: Trellis) -> Tiles:
    """The rings are in the order of `mma` already. A step has four, interleaved word by word.

    Their pairs are for the inputs from `32 * half + 8 * i + 2 * quarter`, so x is shuffled to suit.
    """
    tiles, rings, words = weight.rings.shape
    packed = weight.rings.view(tiles, -1, 4, words).transpose(2, 3).reshape(tiles, -1)
    form = WeightFormat(weight.codebook, *weight.shape, words / 8)
    return Tiles(form, packed, 16 * tiles, rings // 4)


def _pack_codes(weight: QuantizedWeight) -> Tiles:
    (n, k), device = weight.shape, weight.codes.device
    steps = -(-k // STEP)
    if weight.group >= k:
        weight = replace(weight, group=steps * STEP)
    kind: Kind = "mxfp4" if _is_mxfp4(weight) else kind_of(weight)
    slices = []
    for start in range(0, n, PACKED_ROWS):
        codes, runs = _in_whole_steps(weight.rows(slice(start, start + PACKED_ROWS)))
        spans = zip(codes.split([run.inputs for run in runs], 1), runs, strict=True)
        slices.append(torch.cat([_pack_run(span, run.bits, kind) for span, run in spans], 1))
    table = None
    if isinstance(weight.bits, int):
        form = WeightFormat(kind, n, k, weight.bits, weight.group)
    else:
        form, weight = (
            WeightFormat(kind, n, k, 0),
            weight.in_groups_of(math.gcd(weight.group, 1024)),
        )
        table = torch.tensor(_describe_runs(runs, weight.group), dtype=torch.int32, device=device)
    if kind == "levels":
        halves = torch.tensor(weight.levels, dtype=torch.float16, device=device)
        table = halves.view(torch.uint8).view(16, 2).T.flatten().view(torch.int32).repeat(2)
    columns = [weight.scale.half().view(torch.int16)]
    columns += [] if weight.zero is None or kind == "tagged" else [weight.zero.short()]
    padding = (0, -(-steps * STEP // weight.group) - weight.scale.shape[1], 0, -n % 16)
    groups = pad(torch.stack(columns), padding).unflatten(1, (-1, 2, 8)).permute(1, 4, 3, 0, 2)
    if kind == "mxfp4":
        highs = ((groups.view(torch.float16) * MXFP4_SHIFT).view(torch.int16) >> 8).byte()
        groups = highs.reshape(-1, steps, 2, 8, 2).transpose(2, 3).contiguous().view(torch.int16)
    return Tiles(form, torch.cat(slices), n + -n % 16, steps, groups.contiguous(), table)


def _is_mxfp4(weight: QuantizedWeight) -> bool:
    if weight.levels != FP4_LEVELS or weight.group != 32:
        return False
    shifted = weight.scale.half() * MXFP4_SHIFT
    return bool((shifted.isfinite() & (shifted.view(torch.int16) & 255 == 0)).all())


def _in_whole_steps(weight: QuantizedWeight) -> tuple[Tensor, list[Run]]:
    """Pads the codes, and widens those that share a step with a wider run."""
    n, k = weight.shape
    codes, runs = pad(weight.codes, (0, -k % STEP, 0, -n % 16)), list[Run]()
    start = taken = 0
    for bits, inputs in weight.runs:
        end = start + inputs
        if start < taken:
            codes[:, start : min(end, taken)] += (1 << runs[-1].bits - 1) - (1 << bits - 1)
        if end > taken:
            runs.append(Run(bits, end + -end % STEP - taken))
            taken += runs[-1].inputs
        start = end
    return codes, runs


def _pack_run(codes: Tensor, bits: int, kind: Kind) -> Tensor:
    """Each step as its planes in turn. In a plane of width w a lane has w words, side by side.

    A pair lies in the two halves of a word, so that one mask frees a half2. Within a byte, the high
    plane's fields lie as far apart as the low one's, wrapping round, so that they share shifts.
    Levels are looked up four at a time, so there the fields are simply in order. So are MXFP4's,
    but for its signs, which lie where one mask or one shift puts them on top of four bytes.
    """
    tiles, planes = len(codes) // 16, []
    if kind == "mxfp4":
        codes = codes & 7 | (codes & 8).unflatten(1, (-1, 2, 4)).flip(2).mT.flatten(1)
    # To [tile, step, row, quarter, half, lower, i, which of the pair].
    codes = codes.unflatten(0, (-1, 2, 8)).unflatten(3, (-1, 2, 4, 4, 2))
    codes = codes.permute(0, 3, 2, 5, 4, 1, 6, 7)
    split = split_planes(codes, bits)
    for fields, width in split:
        if kind in ("levels", "mxfp4"):
            in_a_byte = fields.unbind(-1)
        else:
            pairs = fields.reshape(-1, 2, 8 // width, 2).transpose(1, 3).unbind(2)
            apart = 8 // split[0][1]
            in_a_byte = tuple(pair for first in range(apart) for pair in pairs[first::apart])
        planes.append(join_fields(in_a_byte, width).view(tiles, -1, 128 * width))
    return torch.cat(planes, 2).view(torch.int32).flatten(1)


def _describe_runs(runs: list[Run], group: int) -> list[int]:
    entries, step, word = [], 0, 0
    for bits in WIDTHS:
        steps = sum(run.inputs for run in runs if run.bits == bits) // STEP
        entries += [step, steps, word]
        step, word = step + steps, word + steps * 32 * bits
    return [group.bit_length() - 1, -(-step * STEP // group), word, *entries]
