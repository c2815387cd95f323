"""A tiny gpt-oss in the published layout, against transformers' own expansion of its experts."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.engine.test_graphs import TOLERANCE, assert_greedy
from tests.local_engine import job, run, start, start_on_gpu
from tests.model.tiny_models import assert_matches, prompts, random_model


@torch.no_grad()
def write_mxfp4(model, folder):
    """Its experts get random codes, and `model` is left holding what those stand for."""
    saved = {}
    for name, weight in model.half().float().named_parameters():
        if weight.dim() < 3:
            saved[name] = weight.half()
            continue
        count, k, n = weight.shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, (count, n, k // 32), dtype=torch.uint8)
        scales[:, 0, 0], scales[:, 1, 0] = 0, 105  # as a block of zeros has, and a very small one
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        saved |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    stated = {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | stated))
    return model


@pytest.fixture
def model(tmp_path):
    return write_mxfp4(random_model("gpt_oss"), tmp_path)


def test_on_the_reference(model, tmp_path):
    assert assert_matches(model, tmp_path, lengths=(40, 5)).level == "torch"


def assert_close_to(model, engine):
    [text] = prompts(30)
    [outputs] = run(engine, job(0, text, 3, logprobs=0))
    assert_greedy(model, text, outputs)
    want = model(torch.tensor([text])).logits[0, -1].log_softmax(0)[outputs[0].token]
    assert outputs[0].score.logprob == pytest.approx(want.item(), abs=TOLERANCE)


@pytest.mark.once
def test_on_the_cpu_kernels(model, tmp_path):
    engine, ready = start(tmp_path, dtype="auto")
    assert ready.level == "numba"
    assert_close_to(model, engine)


@pytest.mark.once
@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("level", ["graphs", "dequantize"])
def test_on_a_gpu(gpu, model, tmp_path, level):
    engine, ready = start_on_gpu(tmp_path, level)
    assert ready.level == level
    assert_close_to(model, engine)
