import threading
from dataclasses import replace

import pytest
import torch

from colab_llm.engine.worker import self_tests
from colab_llm.engine.worker.startup import Startup
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.kernels.shapes import PLAIN_KINDS, ExpertsShape, GateShape, LinearShape, NormShape
from colab_llm.settings import Settings
from tests.conftest import CHECKPOINTS
from tests.gptq_writer import write_gptq
from tests.model.test_mxfp4 import write_mxfp4
from tests.model.tiny_models import FAMILIES, random_model

pytest.importorskip("triton")
from colab_llm.kernels.triton.experts import TiledExperts
from colab_llm.kernels.triton.linear import TiledLinear


def zeros(layer, x, residual=None):
    return x.new_zeros(len(x), layer.outputs)


def narrow(shape):
    if isinstance(shape, LinearShape):
        return replace(shape, wide=False, widens=False)
    return replace(shape, wide=False) if isinstance(shape, ExpertsShape) else shape


def takes_long_to_compile(shape):
    if isinstance(shape, LinearShape):
        return shape.forms[0].kind not in PLAIN_KINDS.values()  # cuBLAS serves those
    return not isinstance(shape, NormShape | GateShape)


@pytest.fixture
def tried(monkeypatch):
    """What is tried during the download, and what the load then asks for."""
    asked = []

    def note(_, kernels, device, shapes):
        asked.extend(map(narrow, shapes))
        asked[:] = filter(takes_long_to_compile, asked[:])

    monkeypatch.setattr(self_tests.SelfTests, "run", note)
    monkeypatch.setattr(TiledLinear, "project", zeros)  # so that nothing is compiled
    monkeypatch.setattr(TiledExperts, "mix", lambda _, x, *__: x.float())

    @torch.inference_mode()
    def start(folder, **options):
        settings = Settings.parse(repo_id=folder, dtype="float16", **options)
        plan = plan_model(settings, device := Device.select("cpu"), torch.float16)
        startup = Startup(settings, device, "eager", lambda _: None)
        startup.compile_ahead(plan, threading.Event())
        early = set(asked)
        asked.clear()
        startup.run(plan)
        assert len(set(asked)) >= 3
        return early, set(asked)

    return start


@pytest.mark.parametrize(
    "name",
    [
        *("awq-gemm-qwen3", "gptq-qwen2", "gptq-8bit", "gptq-4bit-g32-actorder-asym", "ct-w4a16"),
        *("exl3-3inst", "exl3-mcg", "exl3-mul1"),
    ],
)
def test_what_is_compiled_during_the_download_is_what_the_load_asks_for(tried, name):
    early, asked = tried(CHECKPOINTS / name)
    assert early == asked


def test_so_it_is_for_a_model_that_is_packed_as_it_loads(tried, tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    early, asked = tried(tmp_path, quantize="4bit")
    assert early == asked


def test_exl2_is_compiled_with_its_matrices_both_joined_and_apart(tried):
    early, asked = tried(CHECKPOINTS / "exl2")
    assert early >= asked


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "qwen3_5_text", "starcoder2"])
def test_other_families_compile_during_the_download_too(tried, tmp_path, family):
    write_gptq(random_model(family, **FAMILIES[family][1]), tmp_path)
    early, asked = tried(tmp_path)
    assert early == asked


@pytest.mark.parametrize("family", ["olmoe", "mixtral", "qwen3_5_moe_text", "glm4_moe"])
def test_so_do_experts(tried, tmp_path, family):
    random_model(family, **FAMILIES.get(family, ("", {}))[1]).save_pretrained(tmp_path)
    early, asked = tried(tmp_path, quantize="4bit")
    assert early == asked


def test_so_does_mxfp4(tried, tmp_path):
    write_mxfp4(random_model("gpt_oss"), tmp_path)
    early, asked = tried(tmp_path)
    assert early == asked
