"""The checks at load that run on a model's own weights, tried on trained ones in float16.

A false alarm there costs the user a faster path, and random weights round too kindly to raise one.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from colab_llm.engine.cuda_graphs import SIZES
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.worker import self_tests
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.blocks import CacheSize
from colab_llm.kernels.device import Device, kernels_at
from colab_llm.model import loader
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.fused import FusedModel
from colab_llm.model.layers import spec
from colab_llm.settings import Settings
from tests.local_engine import start
from tests.model.tiny_models import path_of

pytestmark = pytest.mark.once


@pytest.fixture
def shallow_smol(smol, tmp_path):
    """Its first four layers."""
    AutoModelForCausalLM.from_pretrained(smol, num_hidden_layers=4).save_pretrained(tmp_path)
    return tmp_path


@torch.inference_mode()
def load(folder, device, level, seed=0):
    settings, device = Settings.parse(repo_id=folder), Device.select(device)
    plan = plan_model(settings, device, torch.float16)
    checkpoint = Checkpoint([plan.source.folder / name for name in plan.files], device.where)
    torch.manual_seed(seed)
    return loader.load_model(plan.config, checkpoint, plan.reader, kernels_at(level, torch.float16))


def test_the_fused_layer_is_accepted_whatever_input_is_drawn(shallow_smol):
    models = (load(shallow_smol, "cpu", "torch", seed) for seed in range(10))
    assert all(isinstance(model, FusedModel) for model in models)


@pytest.mark.slow
def test_unfused_layers_keep_the_paged_cache_and_our_norms(smol_gptq, monkeypatch):
    monkeypatch.setattr(spec, "FAMILIES", ())
    model = load(smol_gptq, "cpu", "torch")
    norms = [each for each in model.tree.modules() if type(each).__name__.endswith("RMSNorm")]
    assert model.attention and model.no_graphs_reason is None
    assert norms and all("forward" in vars(norm) for norm in norms)


@pytest.mark.slow
def test_gpt2_keeps_the_paged_cache():
    _, ready = start("openai-community/gpt2", dtype="float16", cache_tokens=64)
    assert path_of(ready) == "paged"


@pytest.mark.slow
@torch.inference_mode()
def test_a_replay_and_the_step_that_it_is_held_to_agree_to_the_bit(shallow_smol, t4, monkeypatch):
    """So no depth or outlier can add a difference up to the tolerance."""
    agreed = []
    monkeypatch.setattr(self_tests, "require_agreement", lambda _, a, b: agreed.append(a.equal(b)))
    runner = ModelRunner(load(shallow_smol, "cuda", "graphs"), CacheSize(self_tests.REPLAY_BLOCKS))
    runner.capture_graphs(context=64)
    eager_rows = []
    runner.model.layers[0].register_forward_pre_hook(lambda _, x: eager_rows.append(len(x[0])))
    self_tests.check_replay(runner)
    assert agreed and all(agreed)
    assert eager_rows and set(eager_rows) <= set(SIZES), "a GPU sums other counts in another order"
