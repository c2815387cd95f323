"""The sampler against transformers' logits processors and OpenAI's formula."""

from dataclasses import replace

import pytest
import torch
import transformers

from colab_llm.engine.messages import Job
from colab_llm.engine.sampling.penalties import penalize
from colab_llm.engine.sampling.sampler import OVERFLOW, Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import Sampling
from colab_llm.kernels.device import kernels_at

VOCABULARY, DRAWS = 600, 4000
SETTINGS = [
    Sampling(),
    Sampling(temperature=0.5),
    Sampling(top_k=5),
    Sampling(top_k=300, temperature=4),
    Sampling(top_p=0.6),
    Sampling(top_p=0.9, temperature=4),  # more tokens than the first candidates
    Sampling(min_p=0.2),
    Sampling(typical=0.3),
    Sampling(temperature=1.3, top_k=30, top_p=0.8, min_p=0.05, typical=0.5),
]


@pytest.fixture(scope="module", params=["torch", "numba"])
def sampler(request):
    return Sampler(VOCABULARY, torch.device("cpu"), kernels_at(request.param, torch.float32))


@pytest.fixture(scope="module")
def logits():
    return torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0)) * 2.5


def sequence(sampling, prompt=(1,), output=(), choice=0, **changes):
    made = Sequence(Job(0, tuple(prompt), replace(sampling, **changes), choice, 9))
    made.tokens.extend(output)
    return made


def draw(sampler, logits, sequences):
    return sampler.sample(logits.repeat(len(sequences), 1), sequences).read()


def distribution(logits, sampling):
    for wanted, warper, value in [
        (True, transformers.TemperatureLogitsWarper, float(sampling.temperature)),
        (sampling.top_k, transformers.TopKLogitsWarper, sampling.top_k),
        (sampling.top_p < 1, transformers.TopPLogitsWarper, sampling.top_p),
        (sampling.min_p, transformers.MinPLogitsWarper, sampling.min_p),
        (sampling.typical < 1, transformers.TypicalLogitsWarper, sampling.typical),
    ]:
        logits = warper(value)(None, logits) if wanted else logits
    return logits[0].softmax(0)


@pytest.mark.parametrize("sampling", SETTINGS)
def test_draws_follow_transformers_distribution(sampler, logits, sampling):
    want = distribution(logits, sampling) * DRAWS
    drawn = draw(sampler, logits, [sequence(sampling, seed=seed) for seed in range(DRAWS)])
    got = torch.tensor(drawn).bincount(minlength=VOCABULARY)
    assert not got[want == 0].any()
    assert ((got - want).abs() <= 4.5 * want.sqrt() + 3).all()
    rare = want <= want[want > 0].median()
    assert abs(got[rare].sum() - want[rare].sum()) <= 4.5 * want[rare].sum().sqrt()


def test_a_draw_is_the_same_alone_and_among_other_settings(sampler, logits):
    batch = [sequence(each, seed=seed) for seed in range(8) for each in [*SETTINGS, Sampling(0)]]
    assert draw(sampler, logits, batch) == [draw(sampler, logits, [each])[0] for each in batch]


def test_rows_that_are_filtered_a_few_at_a_time_draw_the_same(sampler, logits, monkeypatch):
    batch = [sequence(each, seed=seed) for each in SETTINGS for seed in range(3)]
    at_once = draw(sampler, logits, batch)
    monkeypatch.setattr("colab_llm.engine.sampling.sampler.FILTERED_LOGITS", 2 * VOCABULARY)
    assert draw(sampler, logits, batch) == at_once


def test_a_draw_depends_on_seed_choice_and_position_and_nothing_else(sampler):
    def token(**how):
        return draw(sampler, torch.zeros(1, VOCABULARY), [sequence(Sampling(seed=0), **how)])[0]

    assert len({token(), token(seed=-1), token(choice=1), token(output=[4])}) == 4
    assert token(prompt=[9, 9]) == token(output=[4])


@pytest.mark.parametrize(
    "sampling", [Sampling(1e-300), Sampling(top_p=0), Sampling(top_k=1), Sampling(min_p=1)]
)
def test_the_narrowest_settings_are_greedy(sampler, logits, sampling):
    drawn = draw(sampler, logits, [sequence(sampling, seed=seed) for seed in range(20)])
    assert set(drawn) == {logits.argmax().item()}


@pytest.mark.parametrize(
    "sampling", [Sampling(0), Sampling(), Sampling(top_k=5), Sampling(min_p=0.1)]
)
@pytest.mark.parametrize(("place", "value"), [(3, "nan"), (599, "inf"), (slice(None), "-inf")])
def test_logits_that_are_not_finite_give_no_token(sampler, logits, sampling, place, value):
    both = logits.repeat(2, 1)
    both[0, place] = float(value)
    bad, good = sampler.sample(both, [sequence(sampling, seed=0)] * 2).read()
    assert (bad, good) == (OVERFLOW, *draw(sampler, logits, [sequence(sampling, seed=0)]))


def penalized(logits, *sequences):
    result = logits.repeat(len(sequences), 1)
    penalize(result, list(sequences))
    return result


@pytest.mark.parametrize("penalty", [1.3, 0.7])
def test_the_repetition_penalty_is_transformers(logits, penalty):
    history = [3, 5, 3, 8, 13, 21]
    got = penalized(
        logits,
        sequence(Sampling()),
        sequence(Sampling(repetition_penalty=penalty), history[:4], history[4:]),
    )
    want = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([history]), logits)
    torch.testing.assert_close(got, torch.cat([logits, want]))


def test_the_repetition_penalty_holds_then_falls_linearly():
    sampling = Sampling(repetition_penalty=2, repetition_sustain=2, repetition_decay=4)
    [got] = penalized(-torch.ones(1, 9), sequence(sampling, [8, 0, 1, 2, 3, 4, 5, 6, 8]))
    assert got.tolist() == [-1, -1, -1.25, -1.5, -1.75, -2, -2, -1, -2]


def test_presence_frequency_and_bias_count_the_output_alone():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={1: 10, 3: -100})
    fresh, later = sequence(sampling, [0]), sequence(sampling, [0], [1, 2, 1])
    assert penalized(torch.zeros(1, 4), fresh, later).tolist() == [
        [0, 10, 0, -100],
        [0, 9, -0.75, -100],
    ]
