import openai
import pytest
from openai.types import Completion

from colab_llm.errors import ContextLengthError, EngineError
from colab_llm.generation import ScoredToken, Text, Token
from tests.api.scripted import ANSWER, PIECES, Pause, finish

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
PATH = "/v1/completions"


def test_a_reply_fits_the_sdks_schema_and_keeps_its_leading_space(http):
    reply = Completion.model_validate(http.post(PATH, json={"prompt": "Hi"}).json())
    assert [(c.text, c.finish_reason, c.logprobs) for c in reply.choices] == [
        (ANSWER, "stop", None)
    ]


def test_a_stream_ends_with_the_usage_in_a_chunk_of_its_own(sdk):
    *chunks, last = sdk.completions.create(
        model="", prompt="Hi", stream=True, stream_options={"include_usage": True}
    )
    assert [chunk.choices[0].text for chunk in chunks] == [*PIECES, ""]
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage) == ("stop", None)
    assert (last.choices, last.usage.total_tokens) == ([], 11)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Hi", ["Hi"]),
        ("", [""]),
        ([5, 0], [(5, 0)]),
        (["5", "0"], ["5", "0"]),
        ([[5, 0], [7]], [(5, 0), (7,)]),
    ],
)
def test_a_prompt_is_text_or_token_ids_alone_or_in_a_list(sdk, backend, prompt, expected):
    reply = sdk.completions.create(model="", prompt=prompt)
    assert [request.prompt for request in backend.requests] == expected
    assert len(reply.choices) == len(expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (16, None, False)),
        ({"max_tokens": 0, "logprobs": 0, "echo": True}, (0, 0, True)),
        ({"max_tokens": None, "logprobs": False}, (16, None, False)),
    ],
)
def test_the_length_logprobs_and_echo_reach_the_backend(http, backend, fields, expected):
    http.post(PATH, json={"prompt": "Hi", **fields})
    request = backend.request
    assert (request.max_tokens, request.logprobs, request.echo) == expected


def test_a_batch_numbers_its_choices_by_prompt_and_counts_each_prompt_once(sdk, backend):
    def script(request):
        yield Pause(0.02 if request.prompt == "a" else 0)
        for choice in range(request.n):
            yield from (Text(choice, f"{request.prompt}{choice}"), finish(choice))

    backend.script = script
    reply = sdk.completions.create(model="", prompt=["a", "b"], n=2, best_of=2)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["a0", "a1", "b0", "b1"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (14, 16)
    assert reply.usage.prompt_tokens_details.cached_tokens == 6


def test_a_batch_runs_side_by_side_and_all_of_it_stops_when_the_client_leaves(server, backend):
    backend.script = [Pause()]
    with server.start_post(PATH, {"prompt": ["a", "b", "c"]}):
        assert backend.comes_to_run(3)
    assert backend.comes_to_run(0)


def test_one_bad_prompt_refuses_its_batch_before_any_work(sdk, backend):
    backend.script = [Pause()]
    backend.refusals["long"] = ContextLengthError("Too long.", "prompt")
    with pytest.raises(openai.BadRequestError, match="Too long"):
        sdk.completions.create(model="", prompt=["a", "long"], stream=True)
    assert not backend.running


def test_a_batch_may_ask_for_1024_choices_in_all(http):
    response = http.post(PATH, json={"prompt": ["a"] * 9, "n": 128})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


def test_one_failure_ends_its_whole_batch(sdk, backend):
    backend.script = lambda request: [Pause() if request.prompt == "a" else EngineError("Died.")]
    with pytest.raises(openai.InternalServerError, match="Died"):
        sdk.completions.create(model="", prompt=["a", "b"])
    assert not backend.running


def test_a_scored_prompt_has_no_logprob_first_and_lists_each_chosen_token(sdk, backend):
    first, second = Token("A", b"A", None), Token(" cat", b" cat", -3.0)
    best = (Token(" dog", b" dog", -1.0), Token(" dog", b" dog", -2.0))
    scores = (ScoredToken(first, (), 0), ScoredToken(second, best, 1))
    backend.script = [Text(0, "A cat", scores), finish(reason="length")]
    options = {"model": "", "prompt": "A cat", "echo": True, "logprobs": 2, "max_tokens": 0}
    streamed, _ = sdk.completions.create(**options, stream=True)
    for reply in (sdk.completions.create(**options), streamed):
        assert reply.choices[0].logprobs.to_dict(warnings=False) == {
            "tokens": ["A", " cat"],
            "token_logprobs": [None, -3.0],
            "top_logprobs": [None, {" dog": -1.0, " cat": -3.0}],
            "text_offset": [0, 1],
        }


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({"suffix": "}"}, "suffix", "}"),
        ({"suffix": ""}, "suffix", None),
        ({"max_new_tokens": 3}, "max_tokens", 3),
        ({"prompt_format": " Alpaca"}, "prompt_format", "alpaca"),
        ({}, "dola_layers", None),
        ({"dola_layers": "high"}, "dola_layers", "high"),
        ({"dola_layers": [0, 2]}, "dola_layers", (0, 2)),
        ({"dola_layers": []}, "dola_layers", ()),
    ],
)
def test_fields_beyond_openais_reach_the_backend(http, backend, fields, name, expected):
    http.post(PATH, json={"prompt": "Hi", **fields})
    assert getattr(backend.request, name) == expected


def test_the_copilot_route_alone_cuts_a_prompt_and_needs_no_model_or_content_type(http, backend):
    response = http.post("/v1/engines/codegen/completions", content='{"prompt": "Hi"}')
    http.post(PATH, json={"prompt": "Hi"})
    assert response.json()["choices"][0]["text"] == ANSWER
    assert [request.cut_to_fit for request in backend.requests] == [True, False]
