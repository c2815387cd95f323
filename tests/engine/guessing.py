"""Runs an engine with and without guesses."""

from dataclasses import replace

import pytest

from colab_llm.engine.messages import Lexicon
from colab_llm.engine.speculation.cost_model import Pace
from colab_llm.engine.speculation.ngram import Lookup
from colab_llm.generation import Sampling
from tests.local_engine import job, steps_of, tokens

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1, temperature=0.7, top_k=20, repetition_penalty=1.3, repetition_sustain=5),
    Sampling(seed=2, top_p=0.9, frequency_penalty=0.4, presence_penalty=0.2),
]


def lexicon(folder, ready):
    return Lexicon((folder / "tokenizer.json").read_text(), ready.vocabulary, (2,))


def guess_all(monkeypatch, most):
    """As if guesses were free, up to `most` a sequence."""
    monkeypatch.setattr(Pace, "worthwhile", lambda _, n, chances: min(len(chances), most * n))
    monkeypatch.setattr(Pace, "draft_cost", lambda *_: 0)


def assert_guessing_changes_nothing(engine, length=40, **more):
    """The guesses are the plain answer with every fifth token wrong, so both outcomes occur."""
    jobs = [
        job(i, range(3 + i, 20), length, s, logprobs=0, **more) for i, s in enumerate(SAMPLINGS)
    ]
    with pytest.MonkeyPatch.context() as patch:
        guess_all(patch, most=0)
        want, plain_steps = steps_of(engine, *jobs)
        known = {e.prompt[0]: [*e.prompt, *tokens(o)] for e, o in zip(jobs, want, strict=True)}

        def guesses(lookup, count):
            ahead = list(enumerate(known[ord(lookup._text[0])]))[len(lookup._text) :][:count]
            return [token if at % 5 else 9 for at, token in ahead]

        guess_all(patch, most=6)
        patch.setattr(Lookup, "chances", lambda _, most: [0.9**n for n in range(most)])
        patch.setattr(Lookup, "guesses", guesses)
        got, steps = steps_of(engine, *(replace(each, caller="other") for each in jobs))
    assert steps < plain_steps or not engine.scheduler.rewinds
    for ours, plain in zip(got, want, strict=True):
        assert [(o.token, o.finish) for o in ours] == [(o.token, o.finish) for o in plain]
        scores = [[o.score.logprob for o in outputs if o.score] for outputs in (ours, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-3)
