"""The real start-up and engine on a GPU, with the compiled kernels, graphs and overlapped steps."""

import pytest
import torch

from colab_llm.generation import Sampling
from tests.conftest import CHECKPOINTS
from tests.gptq_writer import write_gptq
from tests.local_engine import expected, job, run, start_on_gpu, tokens
from tests.model.tiny_models import FAMILIES, prompts, random_model

pytestmark = [pytest.mark.once, pytest.mark.kernels]
TOLERANCE = 0.05  # of a log probability, between float16 and float32
slow = pytest.mark.slow

# AWQ goes through the whole server, in test_levels.py.
ONE_OF_EACH_FORMAT = [
    *("gptq-4bit-g32-actorder-asym", "ct-w4a16", "bnb-nf4", "fp8-block", "exl2", "exl3-mcg"),
]


@slow
@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
def test_each_format_gives_the_tools_own_logprobs_from_graphs(gpu, name):
    (engine, ready), want = start_on_gpu(CHECKPOINTS / name), expected(CHECKPOINTS / name)
    [outputs] = run(engine, job(0, want["prompt_ids"], logprobs=0))
    assert ready.level == "graphs" and tokens(outputs) == want["greedy_ids"]
    logprobs = [top5[0][1] for top5 in want["top5"]]
    assert [output.score.logprob for output in outputs] == pytest.approx(logprobs, abs=TOLERANCE)


def gptq_model(family, folder):
    model = random_model(family, **FAMILIES.get(family, ("", {}))[1])
    write_gptq(model, folder)
    return model


@torch.no_grad()
def assert_greedy(model, prompt, outputs):
    """Each token is transformers' best in float32, or as good as that to within rounding."""
    answer = tokens(outputs)
    logits = model(torch.tensor([[*prompt, *answer[:-1]]]), use_cache=False).logits[0]
    logits = logits[len(prompt) - 1 :]
    assert (logits.amax(1) - logits[range(len(answer)), answer]).max() < TOLERANCE


def assert_serves_a_mixed_load(engine, model):
    """Prefill beside decode, a cached prefix, overlapped steps, and each kind of sampling."""
    texts = prompts(140, 5, 70, 1)
    answers = run(engine, *(job(i, text, 8) for i, text in enumerate(texts)))
    texts.append(texts[0][:40])
    answers += run(engine, job(4, texts[4], 8))
    short, penalties = texts[1], {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
    *drawn, greedy = run(
        engine,
        job(5, short, 4, Sampling(seed=1, top_k=20, top_p=0.95)),
        job(6, short, 4, Sampling(seed=1, top_p=0.99, logit_bias={3: 1.0}, **penalties)),
        job(7, short, 3, Sampling(seed=1, typical=0.5, min_p=0.01), logprobs=3, score_prompt=True),
        job(8, short, 2, dola_layers="high"),
        job(9, short, 4),
    )
    assert [len(tokens(outputs)) for outputs in (*answers, *drawn)] == [8] * 5 + [4, 4, 3, 2]
    for text, outputs in zip([*texts, short], [*answers, greedy], strict=True):
        assert_greedy(model, text, outputs)


@pytest.mark.parametrize(
    ("family", "level"),
    [
        ("qwen3", "graphs"),
        pytest.param("gemma4_text", "graphs", marks=slow),
        pytest.param("qwen3_5_moe_text", "graphs", marks=slow),
        pytest.param("olmoe", "eager", marks=slow),
        pytest.param("starcoder2", "graphs", marks=slow),
        pytest.param("qwen3_next", "eager", marks=slow),
        pytest.param("falcon", "eager", marks=slow),
    ],
)
def test_a_model_of_each_path_serves_a_mixed_load_and_compiles_nothing_more(
    gpu, builds, tmp_path, family, level
):
    model = gptq_model(family, tmp_path)
    engine, ready = start_on_gpu(tmp_path)
    assert ready.level == level, ready.notes
    at_start = set(builds)
    assert_serves_a_mixed_load(engine, model)
    assert builds == at_start


@slow
def test_an_unfused_model_builds_no_matmul_that_serving_never_launches(gpu, builds, tmp_path):
    gptq_model("starcoder2", tmp_path)
    engine, _ = start_on_gpu(tmp_path, "eager")
    at_start = {build for build in builds if "matmul" in build[0]}
    builds.clear()
    for number, text in enumerate(prompts(1, 11, 35)):
        run(engine, job(number, text, 1))
    assert at_start and at_start <= builds


@slow
def test_beams_and_a_draft_model_run_on_a_gpu(gpu, tmp_path):
    model, [text] = gptq_model("qwen3", tmp_path), prompts(9)
    engine, _ = start_on_gpu(tmp_path, draft_model=str(tmp_path))
    assert_greedy(model, text, *run(engine, job(0, text, 12)))
    assert len(tokens(*run(engine, job(1, text, 4, beams=3)))) == 4


def test_decoding_replays_nine_launches_a_layer_and_never_makes_the_host_wait(t4, tmp_path):
    model = gptq_model("qwen3", tmp_path)
    engine, _ = start_on_gpu(tmp_path)
    graphs = [graph for pool in t4.memory.pools for graph in pool.graphs]
    assert {graph.launches for graph in graphs} == {model.config.num_hidden_layers * 9 + 1}
    t4.stream.waits.clear()
    t4.launches.clear()
    answers = run(engine, job(0, [5, 6], 6), job(1, [7], 6, Sampling(seed=1, top_k=20)))
    assert [len(tokens(outputs)) for outputs in answers] == [6, 6]
    assert not t4.stream.waits and not t4.launches


@slow
@pytest.mark.parametrize("family", ["phi3", "gpt_neox", "starcoder2"])
def test_the_other_dense_families_run_from_graphs(gpu, family, tmp_path):
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    changes = {"rope_scaling": longrope} if family == "phi3" else FAMILIES[family][1]
    model, [text] = random_model(family, **changes), prompts(9)
    model.save_pretrained(tmp_path)
    engine, ready = start_on_gpu(tmp_path)
    assert ready.level == "graphs", ready.notes
    assert_greedy(model, text, *run(engine, job(0, text, 3)))
