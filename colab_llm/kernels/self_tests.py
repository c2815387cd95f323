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
from colab_llm.kernels.backend import KernelBackend, Rotary, SelfTest
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import BLOCK_SIZE, NULL_BLOCK, Chunk, blocks_for
from colab_llm.kernels.experts import Expert, Routing
from colab_llm.kernels.linear import JoinedLinear, Projection, Weight
from colab_llm.kernels.quantized import E4M3_LEVELS, FP4_LEVELS, WIDTHS, QuantizedWeight, Run
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.reference.attention import split_queries
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.shapes import (
    PLAIN_KINDS,
    PLAIN_QKV,
    AttentionShape,
    ExpertsShape,
    GateShape,
    LinearShape,
    NormShape,
    QkvLayout,
    RecurrentShape,
    Shape,
    WeightFormat,
)
from colab_llm.kernels.trellis import BLOCK, MULTIPLIERS, Trellis
from colab_llm.settings import Level

TOLERANCE = 0.02  # of a row's largest value: rounding is near 0.001, a wrong index near 1
# A test has about this many outputs at most, to spare memory. No GPU's launch changes past it.
MAX_OUTPUTS = 1 << 14


def agree(got: Tensor, want: Tensor, tolerance: float = TOLERANCE) -> bool:
    """False for NaN too."""
    error = (got.float() - want.float()).abs().amax(-1)
    return bool((error <= tolerance * want.float().abs().amax(-1)).all())


def require_agreement(what: str, got: Tensor, want: Tensor, tolerance: float = TOLERANCE) -> None:
    if not agree(got, want, tolerance):
        raise EngineError(f"{what} gave a wrong result")


def of_shape(
    level: Level,
    shape: Shape,
    kernels: KernelBackend,
    device: torch.device,
    token_counts: Sequence[int],
    chunk_lengths: Sequence[int],
) -> SelfTest:
    """The counts and lengths are those that reach each variant of the backend's kernels."""
    match shape:
        case LinearShape():
            what, run = "the quantized matmul", partial(check_linear, token_counts=token_counts)
        case ExpertsShape():
            what, run = "the experts' kernels", partial(check_experts, token_counts=token_counts)
        case NormShape():
            what, run = "the norm kernel", partial(check_norm)
        case GateShape():
            what, run = "the gate kernel", partial(check_gate)
        case AttentionShape():
            what, run = "the attention kernel", partial(check_attention, lengths=chunk_lengths)
        case RecurrentShape():
            what, run = "the recurrent kernel", partial(check_recurrent, lengths=chunk_lengths)
    return SelfTest(level, what, partial(run, shape, kernels, device))


def check_norm(shape: NormShape, kernels: KernelBackend, device: torch.device) -> None:
    x, residual = torch.randn(2, 3, shape.size, device=device)
    weights = torch.randn(shape.copies, shape.size, device=device).to(shape.dtype)

    def run(backend: KernelBackend) -> Tensor:
        if shape.of_sum:
            return backend.rms_norm_of_sum(x, x.flip(0), weights, 1e-5, residual, 0.5)
        if shape.residual:
            return backend.rms_norm(x, weights[0], 1e-5, residual, 0.5)
        return torch.stack(list(backend.rms_norms(x, weights, 1e-5)))

    require_agreement("the norm kernel", run(kernels), run(EXACT))


def check_gate(shape: GateShape, kernels: KernelBackend, device: torch.device) -> None:
    operands = torch.randn(3, 40, device=device), torch.randn(3, 80, device=device)[:, 40:]
    got = kernels.gate(*operands, shape.activation)
    require_agreement("the gate kernel", got, shape.activation(*operands))


def check_experts(
    shape: ExpertsShape, kernels: KernelBackend, device: torch.device, token_counts: Sequence[int]
) -> None:
    randn, count = partial(torch.randn, device=device), min(shape.count, shape.top_k + 2)

    def projection(form: WeightFormat, permuted: bool = False) -> Projection:
        order = torch.randperm(form.k, device=device).int() if permuted else None
        return Projection(random_weight(form, device, order), randn(form.n).to(kernels.dtype) / 4)

    experts = [
        Expert([projection(form, shape.permuted) for form in shape.gate_up], projection(shape.down))
        for _ in range(count)
    ]
    routing = Routing(shape.top_k, True, shape.sigmoid, randn(count) / 100, randn(count).abs() + 1)
    ours, reference = (x.experts(experts, shape.activation, routing) for x in (kernels, EXACT))
    x = randn(max(token_counts), shape.down.n).to(kernels.dtype)
    # No two logits are close, so that rounding cannot change a choice.
    logits = (randn(len(x), count).argsort(1) * (2 / count) - 1).to(kernels.dtype)
    residual, mix = randn(x.shape), ours.mix_wide if shape.wide else ours.mix
    want = reference.mix(x.float(), logits, residual)
    for tokens in token_counts:
        got = mix(x[:tokens], logits[:tokens], residual[:tokens])
        require_agreement("the experts' kernels", got, want[:tokens], 2 * TOLERANCE)


def check_recurrent(
    shape: RecurrentShape, kernels: KernelBackend, device: torch.device, lengths: Sequence[int]
) -> None:
    """Two prompts, then draft tokens of which one sequence keeps two and the other none."""
    randn, heads = partial(torch.randn, device=device), shape.value_heads
    vectors = randn(shape.taps, shape.channels) / 2, -randn(heads).abs(), randn(heads)
    weights = DeltaWeights(shape, *vectors, randn(shape.value_size), 1e-6)
    states = torch.full((2, 2, shape.state_values), torch.nan, device=device)
    short, long = min(lengths), max(lengths)
    for steps in (
        [(0, short, 0, 0), (0, long, 0, 0)],
        [(short, 4, 0, 3), (long, 2, 0, 1)],
        [(short + 3, 1, 2, 0), (long + 1, 1, 0, 0)],
    ):
        table = [NULL_BLOCK] * blocks_for(long + 2)
        batch = _batch(
            device,
            *(
                Chunk([0] * length, position, table, slot, lag=lag, drafts=drafts)
                for slot, (position, length, lag, drafts) in enumerate(steps)
            ),
        )
        qkvz = randn(len(batch.tokens), shape.channels + heads * shape.value_size).to(kernels.dtype)
        ba = randn(len(qkvz), 2 * heads).to(kernels.dtype)
        want = EXACT.gated_delta(qkvz.float(), ba, states[0], batch, weights)
        got = kernels.gated_delta(qkvz, ba, states[1], batch, weights)
        require_agreement("the recurrent kernel", got, want)


def _batch(device: torch.device, *chunks: Chunk) -> Batch:
    rows = sum(len(chunk.tokens) for chunk in chunks)
    packed, spans = pack(chunks, rows)
    return Batch.view(torch.from_numpy(packed).to(device), rows, spans)


def check_linear(
    shape: LinearShape, kernels: KernelBackend, device: torch.device, token_counts: Sequence[int]
) -> None:
    randn, k = partial(torch.randn, device=device), shape.forms[0].k
    permutation = torch.randperm(k, device=device).int() if shape.permuted else None
    forms = [replace(f, n=min(f.n, MAX_OUTPUTS + f.n % (2 * BLOCK))) for f in shape.forms]
    weights = [random_weight(form, device, permutation) for form in forms]
    bias = randn(sum(form.n for form in forms)).to(kernels.dtype) if shape.bias else None
    ours = kernels.linear_of(weights, bias, shape.activation)
    assert ours
    reference = JoinedLinear(
        [EXACT.linear([Projection(each)]) for each in weights], shape.activation
    )
    reference.bias = bias
    x = randn(max(token_counts), k).to(kernels.dtype)
    want = reference.project(x.float())
    residual = torch.randn_like(want) if shape.residual else None
    want = want if residual is None else want + residual
    for tokens in token_counts:
        given = x[:tokens].float() if shape.wide else x[:tokens]
        project = ours.project_wide if shape.widens else ours.project
        got = project(given, None if residual is None else residual[:tokens])
        require_agreement("the quantized matmul", got, want[:tokens])


def random_weight(
    form: WeightFormat, device: torch.device, permutation: Tensor | None = None
) -> Weight:
    """A weight that packs to `form`, and takes inputs near 1 to outputs near 1."""
    n, k = form.n, form.k
    randint = partial(torch.randint, dtype=torch.uint8, device=device)

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device=device) + 0.5

    if form.kind in PLAIN_KINDS.values():
        return torch.randn(n, k, device=device).div(k**0.5).to(dtype=getattr(torch, form.kind))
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
    if form.kind == "mxfp4":
        scale = (scales(n, -(-k // group)) / k**0.5 / 3).log2().round().exp2()
        return QuantizedWeight(codes, 4, group, scale.half(), None, FP4_LEVELS, permutation)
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
    caches = [x.new_cache(shape, sum(counts) + 1, device) for x in (kernels, EXACT)]
    norms = (1 + randn(2, shape.size) / 4).to(kernels.dtype) if shape.norms else None

    def stored(chunks: list[Chunk], layout: QkvLayout) -> list[tuple[Tensor, Tensor, Batch]]:
        """Attention's operands for our kernels and for the reference, after each one's store."""
        batch = _batch(device, *chunks)
        rows, width = len(batch.tokens), layout.width(shape.heads, shape.kv_heads)
        qkv = randn(rows, width, shape.size).to(kernels.dtype)
        angle = randn(rows, shape.rotated // 2).repeat(1, 2) * 3
        options = norms, 1e-6, shape.interleaved, shape.value_norm
        rotary = Rotary(angle.cos(), angle.sin(), *options) if shape.rotated else None
        operands = [
            (qkv, caches[0], batch),
            (qkv.float().clone(), caches[1], replace(batch, memo={})),
        ]
        for backend, own in zip((kernels, EXACT), operands, strict=True):
            backend.rotate_and_store(*own, rotary, layout)
        return operands

    contexts = [Chunk([0] * end, 0, table) for end, table in zip(ends, tables, strict=True)]
    stored(contexts, shape.layout if shape.layout.stored else PLAIN_QKV)
    singles = [Chunk([0], end - 1, table) for end, table in zip(ends[1:], tables[1:], strict=True)]
    # A softcap shows only on scores near it.
    scale: float = min(shape.softcap or 8, 24) / 8 * shape.size**-0.5
    sinks = randn(shape.heads) if shape.sinks else None
    how = scale, shape.window, shape.softcap, sinks, shape.layout
    for length in lengths:
        ours, reference = stored([*singles, Chunk([0] * length, 5, tables[0])], shape.layout)
        got, want = (
            split_queries(x[0], shape.kv_heads, shape.layout)[0] for x in (ours, reference)
        )
        require_agreement("the rotary kernel", got, want)
        got = kernels.attend(ours[0], ours[1], ours[2], *how)
        want = EXACT.attend(reference[0], reference[1], reference[2], *how)
        require_agreement(
            "the attention kernel", got, want, TOLERANCE * (1 + 3 * kernels.eight_bit_cache)
        )
