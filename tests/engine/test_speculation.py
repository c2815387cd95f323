"""Speculation saves steps and changes no answer."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from colab_llm.engine.speculation.cost_model import Candidate, CostModel
from colab_llm.engine.speculation.ngram import NgramProposer
from colab_llm.generation import Sampling
from tests.conftest import CHECKPOINTS
from tests.engine.drafting import assert_drafts_change_nothing, draft_all, vocabulary
from tests.local_engine import expected, job, start, steps_of, tokens


@given(st.lists(st.sampled_from([0, 1, 2, 0xD800, 151_000]), min_size=1, max_size=60), st.data())
def test_an_ngram_proposer_drafts_what_followed_an_earlier_use_of_the_last_token(text, data):
    ngram = NgramProposer(text[: data.draw(st.integers(1, len(text)))])
    for end in range(len(ngram._text), len(text) + 1):
        ngram.follow(seen := text[:end])
        chances = ngram.chances(4)
        assert bool(chances) == (seen[-1] in seen[:-1]) and chances == sorted(chances)[::-1]
        if chances:
            assert (seen[-1], ngram.propose(4)[0]) in itertools.pairwise(seen)


def test_an_ngram_proposer_takes_the_longest_match_and_resumes_a_quotation_after_an_edit():
    text = [1, 2, 3, 4, 5, 6, 7, 8, 50, 7, 9, 2, 3, 99, 1, 2, 3]
    ngram = NgramProposer(text)
    ngram.follow(text)
    assert ngram.propose(3) == [4, 5, 6]
    for token in (4, 5, 66, 7):
        text.append(token)
        ngram.follow(text)
    assert ngram.propose(2) == [8, 50]


@pytest.mark.parametrize(("cost", "drafts"), [(0.0, 4), (0.25, 2), (1.0, 0)])
def test_the_cost_model_settles_on_the_drafts_that_pay(cost, drafts):
    costs, chances = CostModel(), [*map(Candidate, (0.8, 0.6, 0.2, 0.1))]
    costs.timed(1, 0, 1.0)
    for _ in range(60):
        taken = costs.worthwhile(1, chances)
        costs.timed(1, taken, 1 + cost * taken)
    assert taken == drafts


@pytest.mark.parametrize(("seconds", "alone", "for_two"), [(0.1, 3, 6), (0.4, 1, 2), (0.9, 0, 0)])
def test_a_draft_is_asked_for_what_pays_for_its_own_steps(seconds, alone, for_two):
    """At 0.4, one draft token gives 1.7 tokens in 1.4 steps' time, and two give 2.1 in 1.8."""
    costs, drafts = (
        CostModel(),
        [Candidate(0.7, 1), Candidate(0.4, 2), Candidate(0.2, 3), Candidate(0.1, 4)],
    )
    assert not costs.worthwhile(1, drafts)  # until there is a plain step to compare with
    for sequences in (1, 2):
        costs.timed(sequences, 0, 1.0)
        costs.timed(sequences, 1, 1.0)
    costs.timed_proposer(seconds)
    assert costs.worthwhile(1, drafts) == alone
    assert costs.worthwhile(2, sorted(2 * drafts, reverse=True)) == for_two


@pytest.mark.parametrize("cache_tokens", [None, 160])
def test_answers_are_the_same_with_penalties_a_grammar_and_preemption(tiny, cache_tokens):
    engine, ready = start(tiny, cache_tokens=cache_tokens)
    engine.receive(vocabulary(tiny, ready))
    grammar = LLMatcher.grammar_from_regex("([ab]{3},){30}")
    assert_drafts_change_nothing(engine, grammar=grammar)
    assert_drafts_change_nothing(engine)


def test_a_model_that_drafts_for_itself_is_always_right_and_another_does_no_harm(tiny, monkeypatch):
    draft_all(monkeypatch, most=4)
    prompt = expected(tiny)["prompt_ids"]
    jobs = [job(i, prompt[i:], 41, Sampling(seed=i, frequency_penalty=2)) for i in range(2)]
    want, plain_steps = steps_of(start(tiny, speculate=False)[0], *jobs)
    for draft, most_steps in ((tiny, 12), (CHECKPOINTS / "gptq-qwen2", plain_steps)):
        engine = start(tiny, draft_model=str(draft))[0]
        for _ in ("cold", "from the prefix cache"):
            got, steps = steps_of(engine, *jobs)
            assert list(map(tokens, got)) == list(map(tokens, want)) and steps <= most_steps


@torch.inference_mode()
def test_a_quotation_takes_under_half_the_steps(smol_engine, smol_tokenizer, monkeypatch):
    # Its first costs, and none from the clock: other tests have run on this engine.
    monkeypatch.setattr(smol_engine._speculator, "_costs", CostModel())
    monkeypatch.setattr(CostModel, "timed", lambda *_: None)
    text = "The committee met on Tuesday and agreed to postpone the harbour project until spring."
    prompt = smol_tokenizer.encode(f"Original: {text}\nExact copy: The committee")
    [outputs], steps = steps_of(smol_engine, job(0, prompt, 14))
    assert smol_tokenizer.decode(tokens(outputs)) in text and steps <= 7
