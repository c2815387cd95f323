"""The Numba backend as the engine uses it, on real weights."""

import pytest
import torch

from colab_llm.engine.worker.threads import threads_for
from colab_llm.generation import Sampling
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.cpu.jit import Kernel
from tests.conftest import CHECKPOINTS
from tests.engine.drafting import draft_all
from tests.local_engine import job, run, start
from tests.model.tiny_models import HYBRID, prompts, random_model

TEXT = (
    "The harbour was quiet that winter. Ships came in twice a week, and the men who unloaded them "
    "spent the other days mending nets, arguing about the price of coal, and waiting for spring.\n"
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n"
    "    return sum(values) / len(values)\n"
)


@torch.inference_mode()
def logprobs_of(engine, *texts):
    chunks = [Chunk(text, 0, range(1 + 8 * slot, 99), slot) for slot, text in enumerate(texts)]
    return engine.runner.logits(engine.runner.hidden_states(chunks)).log_softmax(1)


def test_four_bits_stay_near_float32_on_the_same_weights_and_ignore_the_batch(
    smol_gptq, smol_tokenizer
):
    text, (engine, ready) = smol_tokenizer.encode(TEXT), start(smol_gptq, dtype="auto")
    want, got = logprobs_of(start(smol_gptq)[0], text), logprobs_of(engine, text)
    assert ready.level == "numba" and (want.exp() * (want - got)).sum(1).mean() < 0.01
    assert torch.equal(logprobs_of(engine, [5] * 9, text[:3])[9:], got[:3])


@pytest.mark.parametrize("model", ["exl2", "qwen3_5_moe_text", "starcoder2"])
def test_nothing_is_compiled_under_a_request(model, tmp_path, monkeypatch):
    folder = CHECKPOINTS / model
    if not folder.exists():
        random_model(model, **HYBRID if "qwen" in model else {}).save_pretrained(folder := tmp_path)
    loaded, load = [], Kernel.__init__
    monkeypatch.setattr(Kernel, "__init__", lambda *given: loaded.append(given[2]) or load(*given))
    engine, _ = start(folder, dtype="auto")
    loaded.clear()
    draft_all(monkeypatch, most=3)
    [text] = prompts(300)
    answers = run(
        engine,
        job(0, text, 9, Sampling(seed=0), logprobs=2, score_prompt=True),
        job(1, [5, 6] * 4, 9, Sampling(seed=0, top_k=4), dola_layers="high"),
    )
    assert all(outputs[-1].finish == "length" for outputs in answers) and not loaded


@pytest.mark.parametrize(
    ("most", "cores", "taken", "threads"),
    [
        (2, 2, 0.0, 2),
        (2, 2, 0.3, 2),
        (2, 2, 0.6, 1),
        (2, 2, 2.0, 1),
        (8, 16, 7.0, 8),
        (8, 8, 3.0, 5),
    ],
)
def test_the_cores_that_other_programs_keep_busy_are_left_to_them(most, cores, taken, threads):
    assert threads_for(most, cores, taken) == threads
