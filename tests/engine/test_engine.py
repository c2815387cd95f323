"""The whole step loop on real weights, against transformers."""

import pytest
import torch

from colab_llm.engine.messages import Cancel
from colab_llm.generation import Sampling
from tests.local_engine import assert_follows, expected, job, run, start, tokens

TEXTS = ["The capital of France is", "def fibonacci(n):", "It was a dark night. " * 60 + "Then"]


@pytest.fixture(scope="module")
def prompts(smol_tokenizer):
    return smol_tokenizer(TEXTS).input_ids


def test_smollm2_is_greedy_like_transformers_alone_in_a_batch_and_from_the_cache(
    smol_engine, reference, prompts
):
    engine = smol_engine
    jobs = [job(i, prompt, 12, logprobs=0, caller="new") for i, prompt in enumerate(prompts)]
    together, alone = run(engine, *jobs), [run(engine, each)[0] for each in jobs]
    for prompt, *answers in zip(prompts, together, alone, strict=True):
        for outputs in answers:
            assert_follows(reference, prompt, outputs)
    assert (together[2][0].cached_tokens, alone[2][0].cached_tokens) == (0, 352)


def test_a_prompt_is_scored_like_transformers_even_when_it_is_cached(
    smol_engine, reference, prompts
):
    engine, prompt = smol_engine, prompts[2]
    with torch.no_grad():
        logprobs = reference(torch.tensor([prompt])).logits[0].log_softmax(1)
    for _ in range(2):
        [outputs] = run(engine, job(0, prompt, 0, logprobs=1, score_prompt=True))
        got = [score.logprob for output in outputs for score in output.prompt_scores or []]
        assert got == pytest.approx(logprobs[range(len(prompt) - 1), prompt[1:]].tolist(), abs=2e-3)
        assert (tokens(outputs), outputs[-1].finish) == ([], "length")


def test_preemption_changes_no_seeded_answer(tiny):
    prompt = expected(tiny)["prompt_ids"]
    jobs = [job(i, prompt[: 9 + i], 60, Sampling(seed=i, presence_penalty=0.5)) for i in range(6)]
    roomy, tight = start(tiny)[0], start(tiny, cache_tokens=128)[0]
    assert list(map(tokens, run(tight, *jobs))) == [tokens(*run(roomy, each)) for each in jobs]
    assert tight.scheduler.preemptions and tight.scheduler.pool.free == 8


def test_an_end_token_stops_a_job(tiny):
    want = expected(tiny)
    first, second = want["greedy_ids"][:2]
    [outputs] = run(start(tiny)[0], job(0, want["prompt_ids"], end_tokens=frozenset({second})))
    assert [(output.token, output.finish) for output in outputs] == [
        (first, None),
        (second, "stop"),
    ]


@torch.inference_mode()
def test_a_cancelled_job_is_out_of_the_next_step(tiny):
    engine, _ = start(tiny)
    for number in (0, 1):
        engine.receive([job(number, [5, 6, 7], 100)])
    assert [output.id for output in engine.step()] == [0, 1]
    engine.receive(Cancel(0))
    assert [output.id for output in engine.step()] == [1]


@torch.inference_mode()
def test_an_overflow_fails_its_own_job_alone_and_spoils_no_later_one(tiny):
    engine, want = start(tiny)[0], expected(tiny)
    engine.runner.model.embedding[300] = torch.inf
    for sampling in (Sampling(temperature=0), Sampling(seed=1, top_p=0.5, typical=0.5)):
        bad, good = run(engine, job(0, [300] * 40, sampling=sampling), job(1, want["prompt_ids"]))
        assert [(output.token, output.finish) for output in bad] == [(None, "overflow")]
        assert tokens(good) == want["greedy_ids"]
