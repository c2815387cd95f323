"""One upstream: what is sent, what is refused, and what comes back."""

import asyncio
import itertools
import json
from codecs import BOM_UTF8
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colab_llm.backends.upstream import remote
from colab_llm.backends.upstream.client import base_url, connect
from colab_llm.backends.upstream.payloads import Payloads
from colab_llm.errors import BusyError, ContextLengthError, EngineError, RequestError, SettingsError
from colab_llm.generation import (
    Chat,
    Finish,
    JsonSchema,
    Message,
    OneOf,
    Reasoning,
    Regex,
    Request,
    Sampling,
    ScoredToken,
    Text,
    Token,
    Tool,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from tests.api import live, scripted
from tests.backends.upstream.stand_in import (
    CUT,
    HOLD,
    KEY,
    LONG,
    USAGE,
    StandIn,
    before,
    delta,
    events,
    running,
    said,
    text,
    until,
)

pytestmark = pytest.mark.anyio
HI = Request(said("Hi"))
TOOL = Tool("weather", "By city.", {"type": "object"})
EVERY_FIELD = Sampling(0.5, 3, 0.9, 0.1, 0.8, 1.1, 7, 2, 0.3, 0.4, {5: 1.0}, 11, True)


@pytest.fixture(scope="module")
def ours():
    with live.LiveServer(backend := scripted.ScriptedBackend()) as server:
        yield backend, {"upstream": server.url, "upstream_key": live.KEY}


HISTORY = (
    Message("system", "Be brief."),
    Message("user", "Oslo?"),
    Message("assistant", "", (ToolCall("c1", "weather", '{"a": 1}'),), "Hmm."),
    Message("tool", "Cold.", answers="c1"),
)


@pytest.mark.parametrize(
    "request_",
    [
        Request(Chat(HISTORY, True, (TOOL,), parallel_calls=False), EVERY_FIELD, 9, stop=("x",)),
        Request(said("a", "b", thinking=False, continues=True, template_options={"x": 1})),
        Request(said("a", thinking=False), constraint=JsonSchema({"type": "object"})),
        Request("a", constraint=Regex("a+"), dola_layers=(0, 2)),
        Request("a", constraint=OneOf(("a", "b")), dola_layers=()),
        Request("a", suffix="b"),
        Request((1, 2), n=2, beams=3),
    ],
)
async def test_another_colab_llm_gets_the_very_request(ours, request_):
    inner, options = ours
    inner.reset()
    request_ = replace(request_, max_tokens=9)
    async with running(**options) as backend:
        assert await text(backend, request_)
    assert replace(inner.request, caller="", prompt_format=None, model=None) == request_


async def test_another_colab_llms_events_come_back_as_they_were_and_callers_stay_apart(ours):
    inner, options = ours
    inner.reset()
    inner.script = [*scripted.TWO_CALLS[:-1], Finish(0, "tool_calls", Usage(7, 9, 3, 2))]
    async with running(**options) as backend:
        assert (backend.model.name, backend.model.context) == ("acme/tiny", 2048)
        assert backend.model.sampling == scripted.MODEL.sampling
        for caller in ("ana", "bo", "ana"):
            request = Request(said("Hi", tools=(TOOL,)), caller=caller)
            assert await events(backend, request) == inner.script
    ana, bo, ana_again = (request.caller for request in inner.requests)
    assert ana == ana_again != bo


async def test_another_colab_llms_refusal_comes_back_as_it_was(ours):
    inner, options = ours
    inner.reset()
    inner.refusals = {"a": RequestError("Do this instead.", "suffix")}
    async with running(**options) as backend:
        with pytest.raises(RequestError, match=r"^Do this instead\.$") as refusal:
            await events(backend, Request("a"))
    assert refusal.value.param == "suffix"


async def test_a_plain_server_gets_openais_fields_and_our_key_alone():
    async with before(server := StandIn()) as backend:
        got = await events(backend, replace(HI, caller="ana", max_tokens=5, stop=("x",)))
    assert got == [Text(0, "Hi"), Text(0, " you"), Finish(0, "stop", Usage(7, 2))]
    assert server.bodies == [
        {
            "model": "tiny",
            "messages": [{"role": "user", "content": "Hi"}],
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 1,
            "top_p": 1,
            "max_tokens": 5,
            "stop": ["x"],
        }
    ]
    assert {head["authorization"] for head in server.heads} == {f"Bearer {KEY}"}


@pytest.mark.parametrize(
    ("owner", "request_", "name"),
    [
        ("acme", replace(HI, sampling=Sampling(top_k=5)), "top_k"),
        ("acme", replace(HI, sampling=Sampling(repetition_penalty=2)), "repetition_penalty"),
        ("acme", replace(HI, constraint=Regex("a")), "regex"),
        ("acme", Request(said("a", "b", continues=True)), "continue_final_message"),
        ("acme", replace(HI, logprobs=0), "logprobs"),  # it passes over the field
        ("acme", Request(said("a", tools=(TOOL,), tool_choice="required")), "tool_choice"),
        ("library", replace(HI, sampling=Sampling(logit_bias={1: 1})), "logit_bias"),
        ("library", Request("a", echo=True, logprobs=0), "echo"),
        ("sglang", Request("a", suffix="b"), "suffix"),
        ("vllm", replace(HI, sampling=Sampling(typical=0.5)), "typical"),
        ("vllm", replace(HI, beams=2), "num_beams"),
        ("vllm", replace(HI, dola_layers="high"), "dola_layers"),
    ],
)
async def test_what_an_upstream_cannot_do_is_refused_by_name(owner, request_, name):
    async with before(StandIn(owner)) as backend:
        with pytest.raises(RequestError, match=f"^{name}: ") as refusal:
            await events(backend, request_)
    assert refusal.value.param == name


@pytest.mark.parametrize(("owner", "shown"), [("acme", 0), ("library", 0), ("sglang", 5)])
async def test_cache_hits_are_told_only_where_callers_are_kept_apart(owner, shown):
    async with before(server := StandIn(owner)) as backend:
        usage = USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 5}}
        server.script = [delta("stop", content="Hi"), USAGE | {"usage": usage}]
        assert (await events(backend, HI))[-1].usage == Usage(7, 2, shown)


async def test_a_server_with_no_tokenizer_says_so():
    async with before(StandIn()) as backend:
        with pytest.raises(RequestError, match="cannot tokenize"):
            await backend.tokenize("a")
        with pytest.raises(RequestError, match="cannot decode"):
            await backend.decode([1])


async def test_a_prompt_format_turns_a_chat_into_text():
    async with before(server := StandIn(), prompt_format="mistral") as backend:
        server.script = [delta(content=" Hi"), delta(content=" you"), delta("stop")]
        assert await text(backend, HI) == "Hi you"
        with pytest.raises(RequestError, match=r"^tools"):
            await events(backend, Request(said("Hi", tools=(TOOL,))))
    assert server.bodies[0]["prompt"] == "[INST] Hi [/INST]"


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def test_thinking_in_the_text_and_calls_all_numbered_0_are_put_right():
    async with before(server := StandIn()) as backend:
        server.script = [
            *(delta(content=piece) for piece in ("<thi", "nk>Hm</think>a\u2028b")),
            *(call("f", id="1"), call("g", '{"a"', id="2"), call(arguments=":1}"), delta("stop")),
            USAGE,
        ]
        assert await events(backend, HI) == [
            Reasoning(0, "Hm"),
            Text(0, "a\u2028b"),
            ToolCallDelta(0, 0, "", "1", "f"),
            ToolCallDelta(0, 0, "{}"),
            ToolCallDelta(0, 1, '{"a"', "2", "g"),
            ToolCallDelta(0, 1, ":1}"),
            Finish(0, "tool_calls", Usage(7, 2, reasoning_tokens=1)),
        ]
        one = await events(backend, Request(said("Hi", parallel_calls=False)))
    assert {event.index for event in one if isinstance(event, ToolCallDelta)} == {0}


async def test_a_prompts_scores_come_through_or_their_absence_is_an_error():
    def scored(text, first):
        logprobs = {"tokens": ["a", "bytes:\\xe2"], "token_logprobs": [first, -2]}
        logprobs |= {"top_logprobs": [None, {"bytes:\\xe2": -2, "c": -1}], "text_offset": [0, 1]}
        return [{"choices": [{"text": text, "logprobs": logprobs, "finish_reason": "length"}]}]

    request = Request("ab", echo=True, logprobs=1, max_tokens=0)
    async with before(server := StandIn()) as backend:
        server.script = scored("ab", None)
        assert (await events(backend, request))[0].logprobs == (
            ScoredToken(Token("a", b"a", None), (), 0),
            ScoredToken(Token("bytes:\\xe2", b"\xe2", -2), (Token("c", b"c", -1),), 1),
        )
        server.script = scored("new text", -1)
        with pytest.raises(RequestError, match=r"^echo"):
            await events(backend, request)


@pytest.mark.parametrize(
    "ending",
    [[CUT], [], [delta("abort")], [{"error": {"message": "MARKED"}}], [{"choices": 3}], ["MARKED"]],
)
async def test_a_stream_that_is_cut_is_an_error_and_is_not_tried_again(ending, caplog):
    caplog.set_level("INFO")
    async with before(server := StandIn()) as backend:
        server.script = [delta(content="Hi"), *ending]
        stream = await backend.generate(HI)
        assert await anext(stream) == Text(0, "Hi")
        with pytest.raises(EngineError) as failure:
            await anext(stream)
    assert len(server.bodies) == 1
    assert "MARKED" not in f"{failure.value} {caplog.text}"


@pytest.mark.parametrize(
    ("status", "words", "kind", "param"),
    [
        (400, "This model's maximum context length is 9", ContextLengthError, "messages"),
        (400, "temperature must be in [0, 2]", RequestError, "temperature"),
        (422, "no", RequestError, None),
        (429, "slow down", BusyError, None),
        (500, "broken", EngineError, None),
    ],
)
async def test_an_upstreams_error_is_told_in_our_own_words(status, words, kind, param, caplog):
    caplog.set_level("INFO")
    async with before(server := StandIn()) as backend:
        server.script = status, f"{words}: MARKED {KEY}"
        with pytest.raises(kind) as failure:
            await events(backend, HI)
        assert backend.status.stage == "ready"
    assert getattr(failure.value, "param", None) == param
    assert not {"MARKED", KEY} & set(f"{failure.value} {caplog.text}".split())


WHOLE = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
LAST = b"data:" + json.dumps(delta("stop", content="Hi")).encode()


@pytest.mark.parametrize(
    "script",
    [
        [b"\n" + json.dumps(WHOLE, indent=1).encode(), CUT],
        [BOM_UTF8 + LAST, CUT],
        [LAST + b"\n\ndata: [DONE]\n\n", HOLD],
        [delta("stop", content="Hi") | {"usage": {"prompt_tokens": None}}],
    ],
    ids=["no stream", "a BOM and no last line end", "left open", "null counts"],
)
async def test_a_minimal_servers_answer_is_read(script):
    async with before(server := StandIn()) as backend, asyncio.timeout(120):
        server.script = script
        assert await events(backend, HI) == [Text(0, "Hi"), Finish(0, "stop", Usage(0, 1))]


async def test_a_server_that_refuses_stream_options_is_asked_without_them():
    async with before(server := StandIn()) as backend:
        server.unknown_field = "stream_options"
        assert await text(backend, HI) == "Hi you"


@given(cuts=st.lists(st.integers(0, 50)))
def test_events_are_the_same_wherever_the_body_breaks(cuts):
    body = BOM_UTF8 + "\r\ndata: 1\u2028\r\n\r\n: data: 2\n\nevent: a\ndata:3\n\ndata: 4".encode()
    ends = sorted({0, *cuts, len(body)})
    payloads, pieces = Payloads(), [body[a:b] for a, b in itertools.pairwise(ends)]
    found = [data.decode() for piece in [*pieces, b""] for data in payloads.feed(piece)]
    assert found == ["1\u2028", "3", "4"]


async def test_closing_a_stream_hangs_up_on_each_of_its_choices():
    async with before(server := StandIn()) as backend:
        server.script = LONG
        stream = await backend.generate(replace(HI, n=3))
        await anext(stream)
        await until(lambda: len(server.open) == 3)
        await stream.aclose()
        await until(lambda: not server.open)


async def test_a_server_that_is_still_loading_is_not_said_to_have_failed():
    (late := StandIn()).is_loading = True
    async with before(StandIn(), late) as backend:
        await until(lambda: f"{late.url}/v1 is not ready yet." in backend.status.notes)


async def test_a_proxy_is_used_beyond_loopback_and_is_not_shown_the_key(monkeypatch):
    await (proxy := StandIn()).start()
    monkeypatch.setenv("https_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "elsewhere.invalid")
    async with connect("https://gpu.invalid/v1", KEY) as link:
        with pytest.raises(EngineError):
            await link.call(link.base)
    proxy.die()
    assert proxy.heads[0]["host"].startswith("gpu.invalid") and KEY not in str(proxy.heads)


async def test_a_start_that_cannot_succeed_says_what_to_change(monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.05)
    server = StandIn(models=("a:latest", "b"))
    async with before(server, repo_id="a") as backend:
        assert backend.model.name == "a:latest"
    with pytest.raises(SettingsError, match=r"--repo-id .*: a:latest, b"):
        await before(server).__aenter__()
    with pytest.raises(SettingsError, match="COLAB_LLM_UPSTREAM_KEY") as failure:
        await before(server, upstream_key="MARKED").__aenter__()
    assert "MARKED" not in str(failure.value)
    with pytest.raises(SettingsError, match="could not be reached"):
        await running(upstream=server.url).__aenter__()


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("localhost:8001", "http://localhost:8001/v1"),
        ("a.example", "https://a.example/v1"),
        ("HTTPS://A.example/v1/", "https://a.example/v1"),
        ("http://[::1]:9/llm/v1/chat/completions", "http://[::1]:9/llm/v1"),
        ("https://a.example/v1beta/openai", "https://a.example/v1beta/openai"),
    ],
)
def test_a_url_is_read_as_people_paste_it(url, base):
    assert base_url(url) == base


@pytest.mark.parametrize("url", ["http://x:MARKED@a", "http://a/#key=MARKED", "ftp://a", "a:99999"])
def test_a_url_with_a_key_or_of_another_kind_is_refused(url):
    with pytest.raises(SettingsError, match="--upstream") as failure:
        base_url(url)
    assert "MARKED" not in str(failure.value)
