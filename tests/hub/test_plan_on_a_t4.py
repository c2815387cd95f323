"""The plan, made before the download, against the bytes that a start takes on the simulated T4."""

import math
import re

import pytest
import torch
from safetensors import safe_open

from colab_llm.errors import ModelError
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.model import checkpoint
from colab_llm.settings import Settings
from tests.conftest import HAS_GPU
from tests.hub import model_shapes as shapes
from tests.local_engine import start_on_gpu

pytest.importorskip("triton")
from tests.simulated_t4.hollow import SMALL_BYTES, HollowT4, hollow_tensor

pytestmark = [pytest.mark.once, pytest.mark.skipif(HAS_GPU, reason="it needs the simulated T4")]
slow = pytest.mark.slow


class HollowFile:
    """A safetensors file of which only the header is read."""

    def __init__(self, *args, **kwargs):
        opened = safe_open(*args, **kwargs)
        self.keys, self.get_slice = opened.keys, opened.get_slice

    def get_tensor(self, name):
        header = self.get_slice(name)
        dtypes = {"U8": torch.uint8, "I32": torch.int32, "F16": torch.half, "BF16": torch.bfloat16}
        dtype = dtypes[header.get_dtype()]
        with torch._C.DisableTorchFunction():
            tensor = hollow_tensor(header.get_shape(), dtype)
            if name.endswith("qzeros") and tensor.nbytes <= SMALL_BYTES:
                tensor.fill_(0x77777777)  # symmetric, as the large ones are taken to be
            return tensor


@pytest.fixture
def hollow_t4(monkeypatch):
    monkeypatch.setattr(checkpoint, "safe_open", HollowFile)
    monkeypatch.setattr(checkpoint, "PIECE", math.inf)
    with HollowT4().plugged_in() as t4:
        yield t4


def planned(folder, **options):
    settings = Settings.parse(repo_id=folder, **options)
    return plan_model(settings, Device.select("cuda"), torch.float16).fit


@pytest.mark.parametrize(
    ("name", "kv_cache"),
    [
        *(pytest.param(x, "auto", marks=() if x == "Qwen3-8B" else slow) for x in shapes.LISTED),
        pytest.param("Llama-3.1-8B", "8bit", marks=slow),
    ],
)
def test_the_cache_is_a_little_larger_than_planned(hollow_t4, tmp_path, name, kv_cache):
    """The rest is for what a real GPU adds: cuBLAS's workspace, and kernels as they are loaded."""
    folder = shapes.written(shapes.LISTED[name], tmp_path)
    fit = planned(folder, kv_cache=kv_cache)
    engine, ready = start_on_gpu(folder, cache_tokens=None, kv_cache=kv_cache)
    cache = sum(layer.nbytes for layer in set(engine.runner.cache.layers))
    assert ready.context >= fit.context
    state = 0 if engine.runner.cache.recurrent is None else engine.runner.cache.recurrent.nbytes
    assert 0.1e9 < cache + state - fit.room - fit.state < 0.7e9


def test_gpt_oss_20b_has_16000_tokens_of_context(hollow_t4, tmp_path):
    """The test above shows that a start gives at least what is planned."""
    assert planned(shapes.written(shapes.GPT_OSS_20B, tmp_path)).context >= 16_000


@slow
def test_the_context_that_a_refusal_advises_is_served(hollow_t4, tmp_path):
    folder = shapes.written(shapes.GEMMA3_12B, tmp_path)
    hollow_t4.memory.total -= hollow_t4.memory.free - planned(folder).weights - 2_100_000_000
    with pytest.raises(ModelError) as refusal:
        planned(folder, max_seq_len=8192)
    advised = int(re.search(r"--max-seq-len (\d+)", str(refusal.value))[1])
    _, ready = start_on_gpu(folder, max_seq_len=advised, cache_tokens=None)
    assert ready.context == advised > 2048
