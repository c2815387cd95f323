"""The engine in the test's own process, and transformers as the judge of what it gives."""

import json
from collections import defaultdict

import pytest
import torch

from colab_llm.engine.messages import Job
from colab_llm.engine.worker.startup import Startup
from colab_llm.generation import Sampling
from colab_llm.hub import downloads
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.settings import Settings

GREEDY = Sampling(temperature=0)


@torch.inference_mode()
def start(repo_id, level=None, **options):
    """The engine and its Ready message, in float32 on the CPU unless `options` say otherwise."""
    settings = Settings.parse(**{"repo_id": repo_id, "dtype": "float32", "device": "cpu"} | options)
    device = Device.select(settings.device)
    level = level or ("numba" if settings.dtype == "auto" else "torch")
    plan = plan_model(settings, device, device.dtype(settings.dtype))
    for each in plan.downloads:
        downloads.download(each.source, each.files, lambda _: None)
    return Startup(settings, device, level, lambda _: None).run(plan)


def start_on_gpu(repo_id, level="graphs", **options):
    """For a test that uses the fixture `gpu` or `t4`."""
    return start(
        repo_id, level, **{"device": "cuda", "dtype": "auto", "cache_tokens": 2048} | options
    )


def job(number, prompt, max_tokens=8, sampling=GREEDY, **more):
    return Job(number, tuple(prompt), sampling, 0, max_tokens, **more)


def run(engine, *jobs):
    """Each job's outputs, in the order of `jobs`."""
    return steps_of(engine, *jobs)[0]


@torch.inference_mode()
def steps_of(engine, *jobs):
    """Each job's outputs, and how many steps gave any."""
    outputs, steps = defaultdict(list), 0
    for each in jobs:
        engine.receive([each])
    while not engine.idle:
        steps += bool(made := engine.step())
        for output in made:
            outputs[output.id].append(output)
    return [outputs[each.id] for each in jobs], steps


def tokens(outputs):
    return [output.token for output in outputs if output.token is not None]


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@torch.no_grad()
def assert_follows(reference, prompt, outputs, tolerance=2e-3):
    """The tokens are transformers' greedy ones, with its log probabilities."""
    answer = tokens(outputs)
    text = torch.tensor([[*prompt, *answer[:-1]]])
    logits = reference(text, use_cache=False).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(1).max(1)
    assert answer == best.indices.tolist()
    got = [output.score.logprob for output in outputs if output.score]
    assert got == pytest.approx(best.values.tolist(), abs=tolerance)
