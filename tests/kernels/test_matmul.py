"""Every format's Triton kernels and torch twin against its formula."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch

from colab_llm.errors import EngineError
from colab_llm.kernels import self_tests
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.linear import Projection, fold_permutation
from colab_llm.kernels.quantized import QuantizedWeight, Run
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.reference.linear import slow_note
from colab_llm.kernels.self_tests import random_weight
from colab_llm.kernels.shapes import SILU, WeightFormat
from tests.conftest import DEVICE
from tests.kernels.formulas import dense
from tests.kernels.self_testing import run_self_tests

triton = pytest.importorskip("triton")

pytestmark = [pytest.mark.once, pytest.mark.kernels, pytest.mark.usefixtures("gpu")]
LEVELS = ["eager", "dequantize", "torch"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight_of(kind, n, k, bits, group=0, permuted=False):
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)).int().to(DEVICE)
    return random_weight(WeightFormat(kind, n, k, bits, group), DEVICE, order if permuted else None)


def assert_layer(weights, level, tokens, gated=False, extras=True, size=1):
    """`size` above 1 asks for float32 x of that magnitude."""
    x = torch.randn(tokens, weights[0].shape[1], device=DEVICE).half()
    x = x if size == 1 else x.float() * size
    biases = [torch.randn(w.shape[0], device=DEVICE).half() * extras for w in weights]
    want = x.float() @ torch.cat([dense(w) for w in weights]).T + torch.cat(biases)
    if gated:
        gate, factor = want.chunk(2, 1)
        want = gate * gate.sigmoid() * factor
    residual = torch.randn_like(want) if extras else None
    parts = [Projection(w, b if extras else None) for w, b in zip(weights, biases, strict=True)]
    got = (
        kernels_at(level, torch.float16).linear(parts, SILU if gated else None).project(x, residual)
    )
    assert got.dtype == (torch.float32 if extras else x.dtype)
    want = want + residual if extras else want
    torch.testing.assert_close(got.float(), want, atol=3e-3 * want.abs().max(), rtol=0)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "form",
    [
        ("symmetric", 16, 3584, 4, 128),
        ("asymmetric", 40, 576, 4, 128, True),  # a short last group, and a short last tile
        ("asymmetric", 16, 192, 2, 16),
        ("asymmetric", 16, 96, 3, 32),  # half a step is padding
        ("symmetric", 16, 256, 3, 256),
        ("symmetric", 16, 128, 5, 64),
        ("asymmetric", 16, 128, 6, 64),
        ("asymmetric", 16, 192, 8, 96),
        ("symmetric", 16, 100, 8, 100),
        ("symmetric", 16, 608, 0, 0, True),  # all six widths, ending in the middle of steps
        ("tagged", 16, 128, 4, 32),
        ("levels", 16, 128, 4, 64),
        ("mxfp4", 40, 160, 4, 32),
        ("float16", 32, 192, 16),
        ("e4m3", 16, 192, 8, 128),
        ("asymmetric", 16, 60, 4, 20),  # only the plain matmul takes these groups
    ],
    ids=str,
)
def test_each_kind_of_code(level, form):
    assert_layer([weight_of(*form)], level, tokens=3)


@pytest.mark.parametrize("bits", [1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8])
def test_each_width_of_trellis(bits):
    """The bare matmul of one tile, which must be exact."""
    from colab_llm.kernels.triton import dequantize as dequantize_triton
    from colab_llm.kernels.triton import matmul as matmul_triton
    from colab_llm.kernels.triton.tiles import pack_tiles

    weight = weight_of("mul1" if bits % 1 else ("3inst", "mcg", "mul1")[bits % 3], 100, 100, bits)
    assert_layer([weight], "torch", tokens=2)
    tile, want = pack_tiles(weight).some(slice(16, 32)), weight.expand(slice(16, 32), torch.float16)
    want = want.view(16, -1, 4, 4, 2).transpose(2, 3).flatten(1)
    assert torch.equal(dequantize_triton.dequantize(tile), want)
    x, y = torch.randn(2, 128, device=DEVICE).half(), torch.empty(2, 16, device=DEVICE)
    matmul_triton.matmul(tile, x, y)
    torch.testing.assert_close(y, x.float() @ want.float().T, atol=1e-3, rtol=0)


def test_the_codebooks_give_exllamas_values():
    for codebook, values in [
        ("3inst", [0.76807, -0.91943]),
        ("mcg", [1.84375, 0.13452]),
        ("mul1", [-3.45313, 0.64111]),
    ]:
        weight = weight_of(codebook, 128, 128, 8)
        weight.rings[0, 0] = torch.tensor([1 << 16] + [0] * 63)
        got = weight.expand(slice(0, 16), torch.float32)[0, :2]
        assert got.tolist() == pytest.approx(values, abs=1e-5)


LAYERS = {
    "q, k and v alike": ([("symmetric", 16, 128, 4, 128)] * 3, False),
    "widths by part": ([("symmetric", n, 64, b, 64, True) for n, b in ((16, 8), (20, 3))], False),
    "padding between parts": ([("symmetric", 20, 64, 8, 64), ("levels", 16, 64, 4, 64)], False),
    "orders by part": ([("symmetric", 16, 64, 4, 64, o) for o in (True, False)], False),
    "gate and up": ([("asymmetric", 12, 64, 4, 32)] * 2, True),
    "gate and up as one": ([("symmetric", 32, 64, 4, 64)], True),
    "gate wider than up": ([("symmetric", 20, 64, bits, 64) for bits in (5, 4)], True),
}
ROTATED = {
    "padded": ([("mcg", 128, 96, 4), ("mcg", 72, 96, 2)], False),
    "gate and up": ([("mul1", 100, 128, 2)] * 2, True),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_of_several_parts(level, name):
    forms, gated = LAYERS[name]
    weights = [weight_of(*form) for form in forms]
    assert_layer(weights, level, 2, gated)
    assert_layer(weights, level, 1, gated, extras=False, size=1e6)


@pytest.mark.parametrize(
    ("level", "name", "size"),
    [("eager", "gate and up", 1), ("dequantize", "padded", 1e6), ("torch", "padded", 1e6)],
)
def test_rotated_layers(level, name, size):
    forms, gated = ROTATED[name]
    assert_layer([weight_of(*form) for form in forms], level, 2, gated, size=size)


@pytest.mark.parametrize("size", [1, 1e6])
def test_a_dense_part_beside_a_packed_one(size):
    plain = torch.randn(16, 64, device=DEVICE).half()
    assert_layer([plain, weight_of("symmetric", 16, 64, 4, 64)], "eager", 2, size=size)


@pytest.mark.parametrize("level", LEVELS)
def test_float32_rows_do_not_overflow_where_every_product_is_large(level):
    codes = torch.full((16, 512), 15, dtype=torch.uint8, device=DEVICE)
    packed = QuantizedWeight(codes, 4, 512, torch.full((16, 1), 1000.0, device=DEVICE))
    for weight in packed, dense(packed).half():
        layer = kernels_at(level, torch.float16).linear([Projection(weight)])
        got = layer(torch.full((1, 1, 512), 1e6, device=DEVICE))
        torch.testing.assert_close(got, torch.full_like(got, 7000 * 512e6), atol=0, rtol=2e-3)


@pytest.mark.parametrize(("tokens", "multiprocessors"), [(9, 40), (45, 1), (129, 40)])
def test_more_tokens(tokens, multiprocessors, monkeypatch):
    monkeypatch.setattr(
        "colab_llm.kernels.triton.matmul.multiprocessors", lambda _: multiprocessors
    )
    assert_layer([weight_of("asymmetric", 32, 1088, 4, 64)], "eager", tokens, extras=tokens < 99)


@pytest.mark.parametrize(
    ("kind", "n", "k", "gated"),
    [
        ("asymmetric", 2560, 4096, True),  # any more outputs are launched alike
        pytest.param("symmetric", 2560, 14336, False, marks=pytest.mark.slow),
        pytest.param("symmetric", 650, 2200, False, marks=pytest.mark.slow),  # eight warps
    ],
)
def test_matrices_of_a_7bs_width_in_each_of_their_launches(kind, n, k, gated):
    weight = weight_of(kind, n, k, 4, 128)
    for tokens in (1, 11, 35):
        assert_layer([weight], "eager", tokens, gated)


def test_a_head_is_packed_and_dequantized_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr("colab_llm.kernels.triton.tiles.PACKED_ROWS", 64)
    monkeypatch.setattr("colab_llm.kernels.triton.linear.DEQUANTIZED", 128 * 64)
    assert_layer([weight_of("symmetric", 150, 64, 0)], "dequantize", 2, extras=False)


@pytest.mark.parametrize("level", LEVELS)
def test_runs_shorter_than_a_step_and_groups_of_uneven_sizes(level):
    runs = (Run(8, 32), Run(5, 16), Run(3, 48), Run(2, 64))
    codes = torch.cat([torch.randint(1 << bits, (16, inputs)) for bits, inputs in runs], 1)
    group_of = torch.repeat_interleave(torch.tensor([32, 16, 48, 64]))
    scale = (torch.rand(16, 4) / torch.tensor([256, 32, 8, 4])).half()
    weight = QuantizedWeight.from_groups(
        codes.byte().to(DEVICE), runs, group_of.to(DEVICE), scale.to(DEVICE)
    )
    assert torch.equal(weight.scale.repeat_interleave(weight.group, 1).cpu(), scale[:, group_of])
    assert_layer([weight], level, 2)


@pytest.mark.parametrize("sizes", [[64, 64], [128]])
def test_the_order_of_down_folds_into_gate_and_up(sizes):
    def mlp(gate_up, down):
        first = EXACT.linear(gate_up, activation=SILU)
        return EXACT.linear([down])(first(x))

    x, down = torch.randn(3, 32, device=DEVICE), weight_of("asymmetric", 32, 64, 4, 32, True)
    biases = [torch.randn(n, device=DEVICE) for n in sizes]
    gate_up = [Projection(weight_of("symmetric", len(b), 32, 3, 32), b) for b in biases]
    folded = fold_permutation(gate_up, Projection(down))
    assert folded[1].weight.permutation is None
    torch.testing.assert_close(mlp(*folded), mlp(gate_up, Projection(down)))


def test_the_load_time_check_passes_and_catches_one_wrong_order_of_codes(monkeypatch):
    from colab_llm.kernels.triton import linear as tiled_linear

    monkeypatch.setattr(tiled_linear, "FUSED_TOKENS", 2)
    kernels, right = kernels_at("eager", torch.float16), tiled_linear.pack_tiles
    parts = [weight_of("symmetric", 16, 64, 4, 64), torch.randn(16, 64, device=DEVICE)]
    variant, plain = kernels.linear([Projection(part) for part in parts]).shapes(wide=True)
    run_self_tests(kernels, plain, DEVICE)
    run_self_tests(kernels, variant, DEVICE)

    def swapped(weight):
        codes = weight.codes.unflatten(1, (-1, 8))[..., [1, 0, 2, 3, 4, 5, 6, 7]].flatten(1)
        return right(replace(weight, codes=codes))

    monkeypatch.setattr(tiled_linear, "pack_tiles", swapped)
    with pytest.raises(EngineError, match="matmul gave a wrong result"):
        run_self_tests(kernels, variant, DEVICE)


@pytest.mark.parametrize("form", [("mul1", 18944, 128, 2), ("symmetric", 18944, 192, 0)], ids=str)
def test_the_check_of_a_layer_too_wide_for_it_compiles_what_the_layer_runs(form, monkeypatch):
    def launch(kernel, *given, **_):
        arguments = zip(inspect.signature(kernel.fn).parameters.values(), given, strict=True)
        compiled.add(tuple(x for p, x in arguments if p.annotation is triton.language.constexpr))

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda k, _: partial(launch, k))
    monkeypatch.setattr(self_tests, "require_agreement", lambda *_: None)
    monkeypatch.setattr(torch, "mm", lambda *_, out: out)
    kernels, compiled = kernels_at("eager", torch.float16), set()
    layer = kernels.linear([Projection(weight_of(*form)) for _ in range(2)], activation=SILU)
    run_self_tests(kernels, *layer.shapes(), DEVICE)
    checked = set(compiled)
    for tokens in (1, 16, 64, 130):
        layer.project(torch.zeros(tokens, form[2], device=DEVICE).half())
    assert compiled == checked and len(checked) > 3


def test_the_owner_is_told_of_layers_that_miss_the_kernels():
    def note(group):
        parts = [Projection(weight_of("symmetric", 16, 120, 4, group))]
        return slow_note(kernels_at("eager", torch.float16).linear(parts))

    assert note(40) is None
    assert "multiples of 8" in note(20)
