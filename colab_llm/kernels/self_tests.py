"""A backend's kernels against the reference, on random data of a model's own shapes.

They run every variant that serving will, so that nothing is left to compile in mid-request.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from colab_llm.errors import EngineError
from colab_llm.kernels.backend import KernelBackend, Rotary
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import BLOCK_SIZE, Chunk, blocks_for
from colab_llm.kernels.kv_cache import decode, encode
from colab_llm.kernels.linear import JoinedLinear, Packed
from colab_llm.kernels.quantized import E4M3_LEVELS, WIDTHS, QuantizedWeight, Run
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.reference.linear import PlainLinear
from colab_llm.kernels.shapes import AttentionShape, LinearShape, NormShape, WeightFormat
from colab_llm.kernels.trellis import BLOCK, MULTIPLIERS, Trellis

TOLERANCE = 0.02  # of a row's largest value: rounding is near 0.001, a wrong index near 1
# A test has about this many outputs at most, to spare memory. No GPU's launch changes past it.
MAX_OUTPUTS = 1 << 14


def agree(got: Tensor, want: Tensor, tolerance: float = TOLERANCE) -> bool:
    """False for NaN too."""
    error = (got.float() - want.float()).abs().amax(-1)
    return bool((error <= tolerance * want.float().abs().amax(-1)).all())


def require_agreement(what: str, got: Tensor, want: Tensor) -> None:
    if not agree(got, want):
        raise EngineError(f"{what} gave a wrong result")


def check_norm(shape: NormShape, kernels: KernelBackend, device: torch.device) -> None:
    x = torch.randn(3, shape.size, device=device)
    weight = torch.randn(shape.size, device=device).to(shape.dtype)
    want = EXACT.rms_norm(x, weight, 1e-5)
    require_agreement("the norm kernel", kernels.rms_norm(x, weight, 1e-5), want)


def check_linear(
    shape: LinearShape, kernels: KernelBackend, device: torch.device, token_counts: Sequence[int]
) -> None:
    randn, k = partial(torch.randn, device=device), shape.forms[0].k
    permutation = torch.randperm(k, device=device).int() if shape.permuted else None
    forms = [replace(f, n=min(f.n, MAX_OUTPUTS + f.n % (2 * BLOCK))) for f in shape.forms]
    weights = [random_weight(form, device, permutation) for form in forms]
    bias = randn(sum(form.n for form in forms)).to(kernels.dtype) if shape.bias else None
    ours = kernels.linear_of(weights, bias, shape.gated)
    assert ours
    reference = JoinedLinear([PlainLinear(weight, None, False) for weight in weights], shape.gated)
    reference.bias = bias
    x = randn(max(token_counts), k).to(kernels.dtype)
    want = reference.project(x.float())
    residual = torch.randn_like(want) if shape.residual else None
    want = want if residual is None else want + residual
    for tokens in token_counts:
        given = x[:tokens].float() if shape.wide else x[:tokens]
        got = ours.project(given, None if residual is None else residual[:tokens])
        require_agreement("the quantized matmul", got, want[:tokens])


def random_weight(
    form: WeightFormat, device: torch.device, permutation: Tensor | None = None
) -> Packed:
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
    return QuantizedWeight(codes, bits or runs, group, scale.half(), zero, levels, permutation)


def check_attention(
    shape: AttentionShape, kernels: KernelBackend, device: torch.device, lengths: Sequence[int]
) -> None:
    """Each of `lengths` is that of a prompt's chunk, beside some sequences that decode."""
    randn = partial(torch.randn, device=device)
    # Block edges, more blocks than splits, and a context past the window if that is within reach.
    window = shape.window if shape.window and shape.window <= 8192 else 0
    ends = (5 + max(lengths), 1, BLOCK_SIZE, BLOCK_SIZE + 1, max(40 * BLOCK_SIZE, window + 20))
    counts = [blocks_for(end) for end in ends]
    tables = [each.tolist() for each in (torch.randperm(sum(counts)) + 1).split(counts)]
    singles = [Chunk([0], end - 1, table) for end, table in zip(ends[1:], tables[1:], strict=True)]
    for length in lengths:
        rows = len(singles) + length
        packed, spans = pack([*singles, Chunk([0] * length, 5, tables[0])], rows)
        batch = partial(Batch.view, torch.from_numpy(packed).to(device), rows, spans)
        qkv = randn(rows, shape.heads + 2 * shape.kv_heads, shape.size).half()
        cache = encode(
            randn(sum(counts) + 1, 2, shape.kv_heads, BLOCK_SIZE, shape.size), kernels.cache_dtype
        )
        angle = randn(rows, shape.rotated // 2).repeat(1, 2) * 3
        norms = (1 + randn(2, shape.size) / 4).half() if shape.norms else None
        rotary = Rotary(angle.cos(), angle.sin(), norms, 1e-6) if shape.rotated else None
        want_qkv, want_cache = qkv.float(), decode(cache, torch.float32)
        EXACT.rotate_and_store(want_qkv, want_cache, batch(), rotary)
        kernels.rotate_and_store(qkv, cache, batch(), rotary)
        require_agreement("the rotary kernel", decode(cache, torch.float32), want_cache)
        # A softcap shows only on scores near it.
        how = ((shape.softcap or 8) / 8 * shape.size**-0.5, shape.window, shape.softcap)
        want = EXACT.attend(qkv.float(), cache, batch(), *how)
        got = kernels.attend(qkv, cache, batch(), *how)
        require_agreement("the rotary kernel", qkv[:, : shape.heads], want_qkv[:, : shape.heads])
        require_agreement("the attention kernel", got, want)
