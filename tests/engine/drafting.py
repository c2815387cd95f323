"""Runs an engine with and without drafts."""

from dataclasses import replace

import pytest

from colab_llm.engine.messages import GrammarVocabulary
from colab_llm.engine.speculation.cost_model import CostModel
from colab_llm.engine.speculation.ngram import NgramProposer
from colab_llm.generation import Sampling
from tests.local_engine import job, steps_of, tokens

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1, temperature=0.7, top_k=20, repetition_penalty=1.3, repetition_sustain=5),
    Sampling(seed=2, top_p=0.9, frequency_penalty=0.4, presence_penalty=0.2),
]


def vocabulary(folder, ready):
    return GrammarVocabulary((folder / "tokenizer.json").read_text(), ready.vocabulary, (2,))


def draft_all(monkeypatch, most):
    """As if drafts were free, up to `most` a sequence."""
    monkeypatch.setattr(CostModel, "worthwhile", lambda _, n, chances: min(len(chances), most * n))
    monkeypatch.setattr(CostModel, "proposer_cost", lambda *_: 0)


def assert_drafts_change_nothing(engine, length=40, **more):
    """The drafts are the plain answer with every fifth token wrong, so both outcomes occur."""
    jobs = [
        job(i, range(3 + i, 20), length, s, logprobs=0, **more) for i, s in enumerate(SAMPLINGS)
    ]
    with pytest.MonkeyPatch.context() as patch:
        draft_all(patch, most=0)
        want, plain_steps = steps_of(engine, *jobs)
        known = {e.prompt[0]: [*e.prompt, *tokens(o)] for e, o in zip(jobs, want, strict=True)}

        def drafts(ngram, count):
            ahead = list(enumerate(known[ord(ngram._text[0])]))[len(ngram._text) :][:count]
            return [token if at % 5 else 9 for at, token in ahead]

        draft_all(patch, most=6)
        patch.setattr(NgramProposer, "chances", lambda _, most: [0.9**n for n in range(most)])
        patch.setattr(NgramProposer, "propose", drafts)
        got, steps = steps_of(engine, *(replace(each, caller="other") for each in jobs))
    assert steps < plain_steps or not engine.scheduler.blocks.supports_prefix_cache
    for ours, plain in zip(got, want, strict=True):
        assert [(o.token, o.finish) for o in ours] == [(o.token, o.finish) for o in plain]
        scores = [[o.score.logprob for o in outputs if o.score] for outputs in (ours, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-3)
