"""Experts routed on the GPU, against each format's formula and a plain loop over the choices."""

import pytest
import torch

from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.experts import Expert, Routing
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.quantized import QuantizedWeight, Run
from colab_llm.kernels.self_tests import random_weight
from colab_llm.kernels.shapes import SILU, WeightFormat
from tests.conftest import DEVICE
from tests.kernels.formulas import dense

pytestmark = [pytest.mark.once, pytest.mark.kernels, pytest.mark.usefixtures("gpu")]
slow = pytest.mark.slow
GPTQ, MXFP4, PLAIN = ("asymmetric", 4, 32), ("mxfp4", 4, 32), ("float16", 16, 0)
EXL2, EXL3, ODD_GROUPS = ("symmetric", 0, 0), ("mcg", 3, 0), ("asymmetric", 4, 4)
TOP_K = 2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def expert_of(form, size=64, inner=128, permuted=False):
    def projection(n, k):
        order = torch.randperm(k, device=DEVICE).int() if permuted else None
        weight = random_weight(WeightFormat(form[0], n, k, *form[1:]), DEVICE, order)
        return Projection(weight, randn(n).half() / 4)

    return Expert([projection(inner, size), projection(inner, size)], projection(size, inner))


def layer_of(experts, sigmoid=False):
    count = len(experts)
    routing = Routing(TOP_K, not sigmoid, sigmoid, randn(count) / 4 * sigmoid, randn(count).abs())
    return kernels_at("eager", torch.float16).experts(iter(experts), SILU, routing), routing


def assert_mixes(experts, token_counts=(3,), sigmoid=False, shared=False, magnitude=1):
    (layer, routing), count = layer_of(experts, sigmoid), len(experts)
    assert not layer.waits_for_device
    for tokens in token_counts:
        x = (randn(tokens, experts[0].down.weight.shape[0]) * magnitude).half()
        logits, residual, extra = randn(tokens, count + shared).half(), randn(*x.shape), x / 2
        scores = logits[:, :count].float().sigmoid() if sigmoid else logits[:, :count].float().exp()
        chosen = (scores + routing.bias).topk(TOP_K).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = shares / (1 if sigmoid else shares.sum(1, keepdim=True)) * routing.scale
        want = residual + (extra * logits[:, -1:].float().sigmoid() if shared else 0)
        for share, (gate_up, down) in zip(shares.T, experts, strict=True):
            gate, factor = (x.float() @ dense(weight).T + bias for weight, bias in gate_up)
            inner = gate * gate.sigmoid() * factor
            want += share[:, None] * (inner @ dense(down.weight).T + down.bias)
        mix = layer.mix if magnitude == 1 else layer.mix_wide
        got = mix(x, logits, residual, extra if shared else None)
        torch.testing.assert_close(got, want, atol=4e-3 * want.abs().max(), rtol=0)


def test_one_token_a_full_job_and_several_jobs_an_expert():
    assert_mixes([expert_of(GPTQ) for _ in range(4)], (1, 12, 70, 2))


def test_sigmoid_scores_with_a_bias_and_a_shared_expert():
    assert_mixes([expert_of(GPTQ) for _ in range(5)], sigmoid=True, shared=True)


def test_inner_values_past_float16():
    assert_mixes([expert_of(GPTQ) for _ in range(3)], magnitude=1000)


def test_each_expert_has_its_own_act_order():
    assert_mixes([expert_of(GPTQ, permuted=True) for _ in range(3)])


@pytest.mark.parametrize("form", [MXFP4, PLAIN, pytest.param(EXL3, marks=slow)], ids=str)
def test_other_formats_at_sizes_that_need_padding(form):
    assert_mixes([expert_of(form, size=96, inner=160) for _ in range(3)])


@slow
def test_exl2_experts_whose_widths_differ():
    experts = [expert_of(EXL2, 128, 128, permuted=True) for _ in range(3)]
    down = experts[1].down.weight
    narrow = QuantizedWeight(down.codes & 3, (Run(2, 128),), 32, down.scale)
    experts[1] = experts[1]._replace(down=experts[1].down._replace(weight=narrow))
    assert_mixes(experts)


def test_experts_of_different_forms_in_one_layer():
    assert_mixes([expert_of(form) for form in (GPTQ, PLAIN, MXFP4, GPTQ, ODD_GROUPS)], (9,))


def test_logits_that_are_not_numbers_spoil_only_their_own_token():
    layer, _ = layer_of([expert_of(GPTQ) for _ in range(4)])
    x, logits, residual = randn(3, 64).half(), randn(3, 4).half(), randn(3, 64)
    want = layer.mix(x, logits, residual)
    logits[1] = torch.nan
    got = layer.mix(x, logits, residual)
    assert got[1].isnan().all() and torch.equal(got[::2], want[::2])
