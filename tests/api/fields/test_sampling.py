import pytest

from colab_llm.generation import Sampling
from tests.api.live import CALLS

EVERY_FIELD = {
    "temperature": 0,
    "top_k": 7,
    "top_p": 0.9,
    "min_p": 0.05,
    "typical": 0.7,
    "repetition_penalty": 1.1,
    "token_repetition_penalty_sustain": 64,
    "token_repetition_penalty_decay": 32,
    "presence_penalty": -0.5,
    "frequency_penalty": 0.25,
    "logit_bias": {"42": -100},
    "seed": 0,
    "ignore_eos": True,
}


@pytest.fixture
def sent(http, backend):
    def post(fields, call="chat"):
        path, body = CALLS[call]
        http.post(path, json={**body, **fields}).raise_for_status()
        return backend.requests[-1]

    return post


@pytest.mark.parametrize("call", ["chat", "text", "plain"])
def test_every_sampling_field_reaches_the_backend(sent, call):
    assert sent(EVERY_FIELD, call).sampling == Sampling(
        0, 7, 0.9, 0.05, 0.7, 1.1, 64, 32, -0.5, 0.25, {42: -100}, 0, True
    )


@pytest.mark.parametrize("call", ["chat", "text"])
@pytest.mark.parametrize("fields", [{}, dict.fromkeys(EVERY_FIELD)], ids=["unset", "null"])
def test_openai_routes_default_to_the_models_generation_config(sent, call, fields):
    assert sent(fields, call).sampling == Sampling(temperature=0.6, top_k=20)


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 0}, "top_k", 0),
        ({"typical": 0}, "typical", 1),
        ({"typical_p": 0.3}, "typical", 0.3),
        ({"seed": -1}, "seed", None),
    ],
)
def test_other_spellings_mean_the_same(sent, fields, name, expected):
    assert getattr(sent(fields).sampling, name) == expected


@pytest.mark.parametrize(
    ("stop", "expected"), [("END", ("END",)), (["a", "", "\n"], ("a", "\n")), ("", ()), ([], ())]
)
@pytest.mark.parametrize("call", ["chat", "text", "plain"])
def test_stop_is_a_string_or_a_list_and_empty_ones_do_not_count(sent, call, stop, expected):
    assert sent({"stop": stop}, call).stop == expected
