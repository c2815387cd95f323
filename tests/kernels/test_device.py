import pytest
import torch

from colab_llm.errors import ModelError, SettingsError
from colab_llm.kernels.device import Device
from tests.local_engine import start


def gpu(name="Tesla T4", capability=(7, 5), has_triton=True):
    return Device(torch.device("cuda", 0), name, capability, has_triton)


def test_a_t4_gets_the_awq_default_in_float16_on_every_level():
    t4 = gpu()
    assert (t4.default_model, t4.dtype("auto")) == ("Qwen/Qwen3-8B-AWQ", torch.float16)
    assert t4.levels(torch.float16) == (["graphs", "eager", "dequantize", "torch"], None)
    assert t4.cache_bytes(free=8_000) == 7_200


def test_bfloat16_goes_by_compute_capability():
    with pytest.raises(SettingsError, match="Tesla T4 has no bfloat16"):
        gpu().dtype("bfloat16")
    assert gpu("L4", (8, 9)).dtype("bfloat16") == torch.bfloat16


@pytest.mark.parametrize(
    ("device", "dtype", "best", "why"),
    [
        (gpu("V100", (7, 0)), torch.float16, "dequantize", "older than a T4"),
        (gpu(has_triton=False), torch.float16, "torch", "not installed"),
        (gpu(), torch.float32, "torch", "need float16"),
    ],
)
def test_a_slower_level_comes_with_its_reason(device, dtype, best, why):
    levels, reason = device.levels(dtype)
    assert levels[0] == best and why in reason


def test_a_cpu_gets_the_small_default_and_at_most_2_gb_of_cache():
    cpu = Device.select("cpu")
    assert cpu.default_model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (cpu.cache_bytes(free=100 * 10**9), cpu.cache_bytes(free=10**9)) == (2e9, 5e8)


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(SettingsError, match="no GPU cuda:99"):
        Device.select("cuda:99")


def test_a_small_cache_shortens_the_context_and_says_so(tiny):
    _, ready = start(tiny, cache_tokens=64)
    assert (ready.context, ready.notes) == (64, ("The cache holds 64 tokens of the model's 512.",))
    with pytest.raises(SettingsError, match="Lower --max-seq-len"):
        start(tiny, cache_tokens=64, max_seq_len=128)


def test_weights_past_the_free_memory_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 100_000)
    with pytest.raises(ModelError, match=r"too large for the CPU.*What would fit"):
        start(tiny)
