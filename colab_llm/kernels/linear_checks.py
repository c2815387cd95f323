"""A model's packed linear layers against their plain-torch twins, on random weights of their forms.

The check runs every variant that serving will, so that nothing is left to compile in mid-request.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.checks import require_agreement
from colab_llm.kernels.linear import JoinedLinear, Linear, Packed, PlainLinear
from colab_llm.kernels.quantized import E4M3_LEVELS, WIDTHS, Codes, Run
from colab_llm.kernels.trellis import BLOCK, MULTIPLIERS, Trellis
from colab_llm.kernels.triton.tiles import Form

MATMUL_TOKENS = (1, 11, 35)  # one count for each variant that the matmul compiles
# A check has about this many outputs at most, to spare memory. No GPU's launch changes past it.
MOST_OUTPUTS = 1 << 14


@dataclass(frozen=True)
class Variant:
    """What sets a layer's launches apart from another's."""

    forms: tuple[Form, ...]
    ordered: bool = False
    bias: bool = False
    gated: bool = False
    residual: bool = False


def variants_of(layers: Iterable[tuple[Linear, bool]]) -> list[Variant]:
    """Each layer comes with whether it is given a residual."""
    from colab_llm.kernels.triton.linear import TiledLinear  # Triton may be absent

    variants = (
        Variant(
            tuple(part.form for part in layer.parts),
            *(layer.order is not None, layer.bias is not None, layer.gated, residual),
        )
        for layer, residual in _leaves(layers)
        if isinstance(layer, TiledLinear)
    )
    return list(dict.fromkeys(variants))


def slow_note(layers: Iterable[tuple[Linear, bool]]) -> str | None:
    """For the owner, if some layers miss the fast matmuls that their device has."""
    plain = [layer.packed for layer, _ in _leaves(layers) if isinstance(layer, PlainLinear)]
    if any(not isinstance(weight, Trellis) and weight.group % 8 for weight in plain):
        return (
            "Some layers take the slow plain matmul: the fast one needs groups in multiples of 8."
        )
    return None


def check_variant(variant: Variant, kernels: Kernels, device: torch.device, wide: bool) -> None:
    """With `wide`, x may be float32 too."""
    from colab_llm.kernels.triton.linear import FUSED_TOKENS, TiledLinear

    randn, k = partial(torch.randn, device=device), variant.forms[0].k
    order = torch.randperm(k, device=device).int() if variant.ordered else None
    forms = [replace(f, n=min(f.n, MOST_OUTPUTS + f.n % (2 * BLOCK))) for f in variant.forms]
    weights = [random_weight(form, device, order) for form in forms]
    n, fused = sum(form.n for form in forms), kernels.int4 == "tensor cores"
    bias = randn(n).half() if variant.bias else None
    ours = TiledLinear(weights, bias, variant.gated, fused)
    twin = JoinedLinear([PlainLinear(weight, None, False) for weight in weights], variant.gated)
    twin.bias = bias
    x = randn(FUSED_TOKENS + 1, k).half()
    residual = randn(len(x), ours.outputs) if variant.residual else None
    want = twin.project(x.float(), residual)
    for tokens in (*MATMUL_TOKENS, len(x)) if fused else (len(x),):
        for given in (x, x.float()) if wide else (x,):
            got = ours.project(given[:tokens], None if residual is None else residual[:tokens])
            require_agreement("the quantized matmul", got, want[:tokens])


def random_weight(form: Form, device: torch.device, order: Tensor | None = None) -> Packed:
    """A weight that packs to `form`, and takes inputs near 1 to outputs near 1."""
    n, k = form.n, form.k
    randint = partial(torch.randint, dtype=torch.uint8, device=device)

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device=device) + 0.5

    if form.kind in MULTIPLIERS:
        rows, inputs = n + -n % BLOCK, k + -k % BLOCK
        rings = randint(256, (rows // 16, inputs // 16, int(32 * form.bits))).view(torch.int32)
        input_scale, output_scale = (scales(inputs) / k**0.5).half(), scales(rows).half()
        return Trellis(rings, form.kind, input_scale, output_scale, (n, k))
    bits, group = int(form.bits), form.group or 32
    edges = [-(-k // 32) * i // len(WIDTHS) * 32 for i in range(len(WIDTHS))] + [k]
    mixed = (Run(w, b - a) for w, (a, b) in zip(WIDTHS, pairwise(edges), strict=True) if b > a)
    runs = (Run(bits, k),) if bits else tuple(mixed)
    codes = torch.cat([randint(1 << run.bits, (n, run.inputs)) for run in runs], 1)
    levels = {"levels": tuple(torch.randn(16).tolist()), "e4m3": E4M3_LEVELS}.get(form.kind)
    if form.kind == "e4m3":
        codes[codes & 127 == 127] = 0  # not a number
    widths = torch.cat([torch.full((run.inputs,), run.bits, device=device) for run in runs])
    scale = scales(n, -(-k // group)) / k**0.5 / (1 if levels else 2.0 ** (widths[::group] - 2))
    zero = randint(1 << bits, scale.shape) if form.kind == "asymmetric" else None
    if form.kind == "tagged":
        zero = (scale.half().view(torch.int16) & 15).byte()
    return Codes(codes, bits or runs, group, scale.half(), zero, levels, order)


def _leaves(layers: Iterable[tuple[Linear, bool]]) -> Iterator[tuple[Linear, bool]]:
    for layer, residual in layers:
        if isinstance(layer, JoinedLinear):
            yield from _leaves((cast(Linear, part), False) for part in layer.parts)
        else:
            yield layer, residual
