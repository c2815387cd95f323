"""Whole steps on the Triton kernels: on a GPU if there is one, else in the interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from colab_llm.engine import graphs
from colab_llm.engine.engine import Engine
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.scheduler import Scheduler
from colab_llm.kernels.backend import kernels_at
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.config import read_config
from colab_llm.model.layers.fused import FusedLayer
from colab_llm.model.loader import load_decoder
from colab_llm.model.quantization import reader_for
from colab_llm.settings import Settings
from tests.conftest import CHECKPOINTS, DEVICE
from tests.engine.rerunner import Rerunner
from tests.local_engine import expected, job, run
from tests.model.tiny_models import FAMILIES, random_model

triton = pytest.importorskip("triton")
import tests.kernels.ptx_on_cpu  # noqa: E402, F401


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def no_overflow_trial(monkeypatch):
    """In the interpreter it would take longer than all the rest."""
    monkeypatch.setattr(FusedLayer, "widen_where_needed", lambda *_: None)


def tuned_decoder(folder, device):
    return load_decoder(
        read_config(folder, Settings()),
        Checkpoint([folder / "model.safetensors"], device),
        reader_for(folder),
        kernels_at("graphs", torch.float16),
    )


@pytest.mark.once
@pytest.mark.parametrize(
    "name", ["awq-gemm-qwen3", "gptq-qwen2"] if DEVICE.type == "cuda" else ["awq-gemm-qwen3"]
)
@torch.inference_mode()
def test_the_triton_kernels_under_graphs_give_the_tools_own_logprobs(name, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerunner)
    runner, want = (
        Runner(tuned_decoder(CHECKPOINTS / name, DEVICE), 4),
        expected(CHECKPOINTS / name),
    )
    runner.record_graphs(context=48)
    engine = Engine(runner, Sampler(320, DEVICE), Scheduler(4, chunk=48))
    [outputs] = run(engine, job(0, want["prompt_ids"], 2, logprobs=0))
    got = [value for output in outputs for value in (output.token, output.score.logprob)]
    assert got == pytest.approx([*want["top5"][0][0], *want["top5"][1][0]], abs=0.05)


def launches_of_a_captured_step(decoder, monkeypatch):
    """It must read nothing back and send nothing up."""
    launches = []
    monkeypatch.setattr(
        triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: launches.append(1)
    )
    seen = Operations()

    class Recorder:
        def record(self, step):
            with seen:
                step()

    monkeypatch.setattr(graphs, "Recorder", Recorder)
    graphs.Graphs(decoder, decoder.new_cache(2), context=64)
    assert "embedding" in seen.names
    assert not seen.names & {"_local_scalar_dense", "item", "nonzero", "equal", "lift_fresh"}
    return len(launches) / len(graphs.SIZES)


@pytest.mark.parametrize("name", ["awq-gemm-qwen3", "gptq-qwen2"])
@torch.no_grad()
def test_a_fused_layer_is_captured_as_nine_launches(name, monkeypatch):
    decoder = tuned_decoder(CHECKPOINTS / name, DEVICE)
    assert launches_of_a_captured_step(decoder, monkeypatch) == decoder.depth * 9 + 1


@pytest.mark.parametrize(
    "family", ["phi3", "gemma2", "gemma3_text", "gemma4_text", "glm4", "gpt_neox", "starcoder2"]
)
@torch.no_grad()
def test_the_other_dense_families_can_be_captured(family, tmp_path, monkeypatch):
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    changes = {"rope_scaling": longrope} if family == "phi3" else FAMILIES[family][1]
    random_model(family, **changes).save_pretrained(tmp_path)
    decoder = tuned_decoder(tmp_path, DEVICE)
    assert decoder.waits is None
    assert launches_of_a_captured_step(decoder, monkeypatch) >= 2 * decoder.depth
