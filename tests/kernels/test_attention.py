"""The attention kernels and their twins against the textbook."""

import pytest
import torch

from colab_llm.errors import EngineError
from colab_llm.kernels import self_tests
from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.kv_cache import decode, encode
from colab_llm.kernels.reference import attention
from colab_llm.kernels.reference.backend import ReferenceBackend
from colab_llm.kernels.shapes import AttentionShape
from tests.conftest import DEVICE
from tests.kernels.self_testing import run_self_tests

pytest.importorskip("triton")

pytestmark = [pytest.mark.once, pytest.mark.kernels, pytest.mark.usefixtures("gpu")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("level", ["eager", "torch"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "norms", "rotated", "softcap", "stored_as"),
    [
        (9, 3, 64, None, False, 64, None, torch.float16),
        (7, 1, 128, None, True, 96, None, torch.float16),
        (12, 1, 80, 20, True, 80, None, torch.uint8),
        (2, 2, 96, 33, False, 96, 1.5, torch.float16),
        (2, 1, 192, None, False, 64, 1.5, torch.uint8),
        (2, 1, 512, 20, False, 512, None, torch.float16),
    ],
)
def test_attention_over_scattered_blocks(
    level, heads, kv_heads, size, window, norms, rotated, softcap, stored_as
):
    """Unwritten slots hold NaN, as a block may after a request that overflowed."""
    kernels, tolerance = (
        kernels_at(level, torch.float16),
        0.05 if stored_as == torch.uint8 else 8e-3,
    )
    cache = encode(torch.full((41, 2, kv_heads, 16, size), torch.nan, device=DEVICE), stored_as)
    weights = (torch.rand(2, size, device=DEVICE) + 0.5).half() if norms else None
    angles = torch.randn(160, rotated // 2, device=DEVICE).repeat(1, 2) * 3
    inputs = torch.randn(4, 160, heads + 2 * kv_heads, size, device=DEVICE).half()
    tables = (torch.randperm(40) + 1).view(4, 10).tolist()

    def textbook(sequence):
        q, k, v = sequence.float().split([heads, kv_heads, kv_heads], 1)
        if norms:
            q, k = (
                x * x.square().mean(2, True).rsqrt() * w
                for x, w in zip((q, k), weights, strict=True)
            )
        for x in (q[..., :rotated], k[..., :rotated]):
            low, high = x.chunk(2, 2)
            x[:] = x * angles.cos()[:, None] + torch.cat([-high, low], 2) * angles.sin()[:, None]
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        age = torch.arange(160, device=DEVICE)[:, None] - torch.arange(160, device=DEVICE)
        scores = torch.einsum("qhd,khd->hqk", q, k) / size**0.5
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores.masked_fill((age < 0) | (age >= (window or 160)), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)

    def step(kernels, ranges, attend=True):
        chunks = [Chunk([0] * (end - start), start, tables[i]) for i, start, end in ranges]
        qkv = torch.cat([inputs[i, start:end] for i, start, end in ranges])
        packed, spans = pack(chunks, len(qkv))
        batch = Batch.view(torch.from_numpy(packed).to(DEVICE), len(qkv), spans)
        at = angles[batch.positions]
        kernels.rotate_and_store(qkv, cache, batch, Rotary(at.cos(), at.sin(), weights, 1e-6))
        if attend:
            want = torch.cat([textbook(inputs[i])[start:end] for i, start, end in ranges])
            got = kernels.attend(qkv, cache, batch, size**-0.5, window, softcap)
            torch.testing.assert_close(got.float(), want, atol=tolerance, rtol=0)

    step(ReferenceBackend(torch.float16), [(1, 0, 15), (2, 0, 150), (3, 0, 7)], attend=False)
    step(kernels, [(0, 0, 1), (2, 150, 151), (1, 15, 17)])
    step(kernels, [(1, 17, 18), (3, 7, 72)])


def test_the_load_time_check_passes_the_attention_kernel_and_catches_a_lost_window():
    class Unwindowed(ReferenceBackend):
        def attend(self, *given):
            return super().attend(*given[:4], None)

    shape = AttentionShape(2, 1, 32, 20, True, rotated=32)
    run_self_tests(kernels_at("eager", torch.float16, eight_bit_cache=True), shape, DEVICE)
    with pytest.raises(EngineError, match="attention kernel gave a wrong result"):
        self_tests.check_attention(shape, Unwindowed(torch.float16), DEVICE, (2, 64))


def test_sdpa_never_gets_heads_with_a_stride_of_zero(monkeypatch):
    """CUDA's memory-efficient kernel then gives a block's lone query the first query's mask."""
    sdpa, strides = attention.scaled_dot_product_attention, []

    def watched(queries, keys, values, *rest, **named):
        strides.extend([keys.stride(1), values.stride(1)])
        return sdpa(queries, keys, values, *rest, **named)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    self_tests.check_attention(
        AttentionShape(8, 2, 32, 20), ReferenceBackend(torch.float16), DEVICE, (2, 64)
    )
    assert strides and all(strides)


@pytest.mark.parametrize("level", ["eager", "torch"])
def test_the_8_bit_cache_rounds_by_half_a_step_and_keeps_an_overflow_visible(level):
    qkv = (
        torch.randn(4, 3, 40, device=DEVICE).half()
        * torch.tensor([1e-2, 1, 1e4, 1], device=DEVICE)[:, None, None].half()
    )
    qkv[3, 1, 7], qkv[3, 2, 5] = torch.nan, torch.inf
    cache = torch.zeros(2, 2, 1, 16, 48, dtype=torch.uint8, device=DEVICE)
    packed, spans = pack([Chunk([0] * 4, 0, [1])], 4)
    batch = Batch.view(torch.from_numpy(packed).to(DEVICE), 4, spans)
    kernels_at(level, torch.float16).rotate_and_store(qkv, cache, batch, None)
    got, want = decode(cache, torch.float32)[1, :, 0, :4].transpose(0, 1), qkv[:, 1:].float()
    assert ((got - want).abs().amax(2) <= want.abs().amax(2) / 250)[:3].all()
    assert not got[3].isfinite().all(1).any()


def test_splits_fill_the_gpu_at_hand():
    from colab_llm.kernels.triton.attention import count_splits

    t4, h100 = 40, 132
    assert [count_splits(users * 8, t4) for users in (1, 4, 8, 64)] == [32, 15, 7, 4]
    assert [count_splits(users * 8, h100) for users in (1, 4, 8, 64)] == [32, 32, 24, 4]
