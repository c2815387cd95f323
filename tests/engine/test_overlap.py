"""Steps that are launched before the last one's tokens have been read, as on a GPU."""

import random
from collections import defaultdict

import pytest
import torch
from llguidance import LLMatcher

from colab_llm.engine.messages import Cancel
from colab_llm.engine.sampling import sampler
from colab_llm.engine.speculation.speculator import DORMANT_AFTER
from colab_llm.generation import Sampling
from tests.engine.drafting import SAMPLINGS, draft_all, vocabulary
from tests.local_engine import expected, job, run, start, tokens

FLAT = Sampling(seed=3, temperature=50, top_p=0.99)  # needs more than the sampler's candidates


def overlapping(folder, **options):
    """An engine, and a list that gets a word for each launch. Results last as a graph's do."""
    engine, ready = start(folder, **options)
    engine.receive(vocabulary(folder, ready))
    engine.runner.overlaps = True
    launch, launches, last = engine.runner.hidden_states, [], torch.zeros(1)

    def watched(chunks, eager=False, sampled=None):
        nonlocal last
        launches.append("scheduled" if sampled is None else "ahead")
        last.fill_(torch.nan)
        last = launch(chunks, eager, sampled)
        return last

    engine.runner.hidden_states = watched
    return engine, launches


def test_the_next_step_is_launched_before_the_tokens_are_read(tiny, monkeypatch):
    engine, events = overlapping(tiny, speculate=False)
    monkeypatch.setattr(sampler, "fetch", lambda t: lambda: events.append("read") or t.tolist())
    want = expected(tiny)
    assert tokens(*run(engine, job(0, want["prompt_ids"], 4))) == want["greedy_ids"][:4]
    assert " ".join(events) == "scheduled read scheduled ahead read ahead read read"


@torch.inference_mode()
def test_a_new_prompt_waits_for_one_step_and_a_cancelled_job_for_none(tiny):
    engine, launches = overlapping(tiny, speculate=False)
    for number in (0, 1):
        engine.receive([job(number, [5, 6, 7], 100)])
    engine.step(), engine.step()
    assert launches[-1] == "ahead"
    engine.receive(Cancel(0))
    engine.receive([job(2, [8, 9], 100)])
    assert [[output.id for output in engine.step()] for _ in range(2)] == [[1], [1, 2]]


@pytest.mark.parametrize("more", [{"sampling": FLAT}, {"dola_layers": (1,)}, {"logprobs": 0}])
def test_a_job_that_cannot_use_a_step_ahead_wastes_none(tiny, more):
    engine, launches = overlapping(tiny, speculate=False)
    run(engine, job(0, [5, 6, 7], 20, **more))
    assert launches == ["scheduled"] * 20


@torch.inference_mode()
def test_speculation_takes_over_when_it_pays(tiny, monkeypatch):
    engine, launches = overlapping(tiny)
    engine.receive([job(0, [5, 6], 200, Sampling(temperature=0, logit_bias={7: 100}))])
    draft_all(monkeypatch, most=0)
    for _ in range(DORMANT_AFTER + 1):
        engine.step()
    assert launches[-2:] == ["scheduled", "ahead"]
    draft_all(monkeypatch, most=4)
    assert [len(engine.step()) for _ in range(3)] == [1, 5, 5]


def random_job(number, chance):
    more = chance.choice(
        [
            *({}, {}, {}, {}),
            {"end_tokens": frozenset(chance.sample(range(320), 20))},
            {"grammar": LLMatcher.grammar_from_regex("[a-m ]+")},
            chance.choice([{"logprobs": 1}, {"dola_layers": (1,)}, {"beams": 2}]),
        ]
    )
    sampling = chance.choice([*SAMPLINGS, Sampling(seed=4, temperature=2.5, top_p=0.96)])
    prompt = chance.choices(range(3, 320), k=chance.randint(1, 30))
    return job(10 * number, prompt, chance.randint(1, 45), sampling, **more)


@pytest.mark.parametrize("options", [{"speculate": False}, {"cache_tokens": 112}])
@torch.inference_mode()
def test_overlapping_changes_no_answer_whatever_comes_and_goes(tiny, options):
    chance, (plain, ready) = random.Random(0), start(tiny, speculate=False)
    plain.receive(vocabulary(tiny, ready))
    engine, launches = overlapping(tiny, **options)
    jobs = [random_job(number, chance) for number in range(24)]
    coming, cancelled, got = jobs[::-1], set(), defaultdict(list)
    while coming or not engine.idle:
        if coming and (engine.idle or chance.random() < 0.05):
            engine.receive([coming.pop()])
        if engine.scheduler.running and chance.random() < 0.01:
            cancelled.add(number := chance.choice([*engine.scheduler.running.values()]).job.id)
            engine.receive(Cancel(number))
        for output in engine.step():
            got[output.id].append((output.token, output.finish))
    for each in jobs:
        want = [(output.token, output.finish) for output in run(plain, each)[0]]
        assert got[each.id] == (want[: len(got[each.id])] if each.id in cancelled else want)
    assert launches.count("ahead") > 20 and not engine.scheduler.pool.held
