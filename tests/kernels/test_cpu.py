"""The Numba kernels against each format's formula and the reference. `test_cpu_targets.py` runs
this file again for other instruction sets."""

import pytest
import torch

from colab_llm.errors import EngineError
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.cpu import panels
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.quantized import FP4_LEVELS, QuantizedWeight, Run
from colab_llm.kernels.self_tests import random_weight
from colab_llm.kernels.shapes import (
    GELU,
    SILU,
    Activation,
    AttentionShape,
    ExpertsShape,
    GateShape,
    LinearShape,
    NormShape,
    QkvLayout,
    RecurrentShape,
    WeightFormat,
)
from tests.kernels.formulas import dense
from tests.kernels.self_testing import run_self_tests

CPU, KERNELS = torch.device("cpu"), kernels_at("numba", torch.float16)
ROUNDED, EXACT = 0.02, 1e-3  # of the largest output: with int8 activations, and with float32
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    KERNELS.use_threads(3)
    yield
    KERNELS.use_threads(1)
    torch.set_num_threads(threads)


def weight_of(kind, n, k, bits, group=0, permuted=False):
    permutation = torch.randperm(k).int() if permuted else None
    return random_weight(WeightFormat(kind, n, k, bits, group), CPU, permutation)


def assert_multiplies(weights, tolerance, activation=None):
    """At each size of tile, and with each token's result the same bit for bit in any batch."""
    x, biases = torch.randn(131, weights[0].shape[1]), [torch.randn(w.shape[0]) for w in weights]
    want = x @ torch.cat([dense(w) for w in weights]).T + torch.cat(biases)
    if activation:
        gate, factor = want.chunk(2, 1)
        want = torch.nn.functional.gelu(gate, approximate="tanh") * factor
    residual = torch.randn_like(want)
    layer = KERNELS.linear([*map(Projection, weights, biases)], activation)
    whole = layer.project(x, residual)
    torch.testing.assert_close(whole, want + residual, atol=tolerance * want.abs().max(), rtol=0)
    for count in (1, 2, 3, 7):
        assert torch.equal(layer.project(x[5:][:count], residual[5:][:count]), whole[5:][:count])


@pytest.mark.parametrize(
    "form",
    [
        ("symmetric", 64, 3584, 4, 128),
        ("asymmetric", 40, 576, 4, 128, True),  # a short last group, and a short last panel
        ("tagged", 16, 128, 4, 32),
        ("asymmetric", 19, 60, 4, 20),
        ("asymmetric", 16, 192, 2, 16),
        ("asymmetric", 16, 96, 3, 32),
        ("symmetric", 16, 128, 5, 64),
        ("asymmetric", 16, 128, 6, 64),
        ("asymmetric", 16, 192, 8, 96),
        ("symmetric", 16, 100, 8, 100),
        ("symmetric", 16, 608, 0, 0, True),  # all six widths
        ("levels", 16, 128, 4, 64),
    ],
    ids=str,
)
def test_each_kind_of_integer_code(form):
    assert_multiplies([weight_of(*form)], ROUNDED)


@pytest.mark.parametrize(
    "form",
    [
        ("e4m3", 40, 200, 8, 128),
        ("float16", 33, 70, 16),
        ("bfloat16", 64, 96, 16),
        ("float32", 5, 64, 32),
        ("3inst", 100, 200, 3),
        ("mul1", 256, 128, 2.5),
        ("mcg", 128, 128, 4),
        *(pytest.param(("mul1", 128, 128, x), marks=slow) for x in (1, 1.5, 3.5, 5, 8)),
    ],
    ids=str,
)
def test_each_kind_of_float(form):
    assert_multiplies([weight_of(*form)], EXACT)


def test_mxfp4s_levels_lose_nothing():
    codes = torch.randint(16, (32, 64), dtype=torch.uint8)
    weight = QuantizedWeight(codes, 4, 32, torch.full((32, 2), 0.25), levels=FP4_LEVELS)
    got = KERNELS.linear([Projection(weight)]).project(torch.eye(64) * 127)
    assert torch.equal(got.T, torch.tensor(FP4_LEVELS)[codes.long()] * 0.25 * 127)


def test_the_largest_products_do_not_saturate():
    for bits in (4, 6, 8):
        codes = torch.full((32, 64), 2**bits - 1, dtype=torch.uint8)
        weight = QuantizedWeight(codes, bits, 64, torch.ones(32, 1), torch.zeros(32, 1).byte())
        got = KERNELS.linear([Projection(weight)]).project(torch.full((1, 64), -1e6))
        torch.testing.assert_close(got, torch.full_like(got, -64e6 * (2**bits - 1)))


def test_runs_shorter_than_a_step_and_groups_of_uneven_sizes():
    runs = (Run(8, 32), Run(5, 16), Run(3, 48), Run(2, 64))
    codes = torch.cat([torch.randint(1 << bits, (16, inputs)) for bits, inputs in runs], 1)
    group_of = torch.repeat_interleave(torch.tensor([32, 16, 48, 64]))
    scale = (torch.rand(16, 4) / torch.tensor([256, 32, 8, 4])).half()
    assert_multiplies([QuantizedWeight.from_groups(codes.byte(), runs, group_of, scale)], ROUNDED)


def test_a_gated_layer_of_parts_that_have_nothing_in_common():
    parts = [weight_of("asymmetric", 20, 96, 4, 32, True), weight_of("bfloat16", 20, 96, 16)]
    assert_multiplies(parts, ROUNDED, GELU)


def test_an_overflow_reaches_its_own_token_alone():
    x = torch.randn(3, 64)
    x[1, 7] = torch.nan
    got = KERNELS.linear([Projection(weight_of("symmetric", 32, 64, 4, 32))]).project(x)
    assert got.isnan().all(1).tolist() == got.isnan().any(1).tolist() == [False, True, False]


FOUR_BITS = WeightFormat("asymmetric", 64, 64, 4, 32)
SHAPES = [
    NormShape(100, torch.float32),
    NormShape(576, torch.float32, residual=True),
    GateShape(Activation(slope=1.702, limit=0.7, shift=1)),
    AttentionShape(9, 3, 64, rotated=64),
    AttentionShape(12, 1, 40, window=20, norms=True, rotated=12, softcap=1.5, sinks=True),
    AttentionShape(2, 2, 16, rotated=8, interleaved=True, layout=QkvLayout(gated=True)),
    AttentionShape(2, 1, 512, 270, True, rotated=512, layout=QkvLayout(stored=1), value_norm=True),
    AttentionShape(4, 2, 32, norms=True, rotated=32, layout=QkvLayout(stored=0)),
    RecurrentShape(2, 4, 16, 32, 4),
    ExpertsShape((FOUR_BITS, FOUR_BITS), FOUR_BITS, SILU, 8, 3),
    ExpertsShape((FOUR_BITS,), FOUR_BITS, GELU, 4, 1, sigmoid=True),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: type(shape).__name__)
def test_each_kernel_agrees_with_the_reference(shape):
    run_self_tests(KERNELS, shape, CPU)


def test_the_8_bit_cache_agrees_with_the_reference():
    run_self_tests(kernels_at("numba", torch.float16, eight_bit_cache=True), SHAPES[4], CPU)


@pytest.mark.parametrize("window", [None, 40])
def test_attention_is_the_same_bit_for_bit_in_a_chunk_and_token_by_token(window):
    """Unwritten slots hold NaN, as a block may after a request that overflowed."""
    cache = KERNELS.new_cache(AttentionShape(6, 2, 32), 21, CPU).fill_(torch.nan)
    qkv, table = torch.randn(300, 10, 32), (torch.randperm(20) + 1).tolist()

    def attend(start, end):
        packed, spans = pack([Chunk([0] * (end - start), start, table)], end - start)
        batch = Batch.view(torch.from_numpy(packed), end - start, spans)
        KERNELS.rotate_and_store(qkv[start:end], cache, batch, None)
        return KERNELS.attend(qkv[start:end], cache, batch, 0.2, window)

    one_by_one = torch.cat([attend(at, at + 1) for at in range(300)])
    assert torch.equal(torch.cat([attend(0, 7), attend(7, 300)]), one_by_one)


def test_the_self_test_catches_one_wrong_order_of_codes(monkeypatch):
    right = panels._pack_quads
    monkeypatch.setattr(panels, "_pack_quads", lambda codes, bits: right(codes.roll(1, 2), bits))
    with pytest.raises(EngineError, match="matmul gave a wrong result"):
        run_self_tests(KERNELS, LinearShape((FOUR_BITS,)), CPU)
