"""The API through the real llama-server. Expected values come from the tiny model's own table."""

import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from colab_llm import serve
from colab_llm.errors import EngineError
from tests.api.fields.test_images import URL, part, user
from tests.backends.launchers import tiny_gguf
from tests.backends.launchers.tiny_gguf import ANSWER, CONTEXT, GREETING, ID, LOGPROBS
from tests.clients import wait_for
from tests.command import Command
from tests.hub.stand_in_hub import Hub
from tests.tunnels.stand_ins import install_cloudflared

pytestmark = [
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore:deprecated"),  # the SDK, of text completions
    pytest.mark.skipif(
        not shutil.which("llama-server"),
        reason="llama-server is not on PATH: conda install -c conda-forge llama.cpp",
    ),
]
HI = [{"role": "user", "content": "Hi"}]
ONE_THREAD = "--threads 1"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def server(folder):
    model, log = tiny_gguf.write(folder / "tiny.gguf"), folder / "log"
    options = {"engine_args": ONE_THREAD, "teammates": "ana,bo", "log_file": log}
    with serve(model, port=0, quiet=True, **options) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key, max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def http(server):
    headers = {"Authorization": f"Bearer {server.api_key}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as http:
        yield http


def chat(sdk, messages=HI, **options):
    return sdk.chat.completions.create(model="m", messages=messages, **{"temperature": 0} | options)


def complete(sdk, prompt, **options):
    return sdk.completions.create(model="m", prompt=prompt, **{"temperature": 0} | options)


def table(tokens):
    return [LOGPROBS[before, after] for before, after in itertools.pairwise(tokens)]


def child():
    [found] = (p for p in psutil.Process().children() if p.name() == "llama-server")
    return found


def test_a_chat_is_answered_whole_and_streamed_with_its_logprobs(sdk):
    reply = chat(sdk, logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == ("tiny", ANSWER, "stop")
    assert reply.usage.completion_tokens == len(GREETING)
    expected = table([ID[token] for token in ["<|answer|>", *GREETING[:-1]]])
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected, abs=1e-3)
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
    pieces = [chunk.choices[0].delta.content for chunk in chat(sdk, stream=True)]
    assert list(filter(None, pieces)) == ["Hello", ",", " wörld", "!"]


def test_limits_stops_and_choices(sdk):
    [cut] = complete(sdk, "a:", max_tokens=2).choices
    assert (cut.text, cut.finish_reason) == ("Hello,", "length")
    reply = complete(sdk, "a:", stop=", w", n=12, logprobs=0)
    assert [(c.index, c.text, c.logprobs.tokens) for c in reply.choices] == [
        (index, "Hello", ["Hello"]) for index in range(12)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 12 * 3)
    assert reply.choices[0].stop_reason == ", w"


def test_a_seed_repeats_and_its_choices_differ(sdk):
    def sample():
        reply = complete(sdk, "a", temperature=3, seed=-7, n=3, extra_body={"ignore_eos": True})
        return [choice.text for choice in reply.choices]

    assert sample() == sample()
    assert len(set(sample())) == 3


def test_best_of_gives_the_likeliest(sdk):
    options = {"temperature": 1, "seed": 1, "max_tokens": 1, "logprobs": 0}
    options["logit_bias"] = {ID["</s>"]: -100}
    made = complete(sdk, "a", n=4, **options).choices
    [best] = complete(sdk, "a", best_of=4, **options).choices
    likeliest = max(choice.logprobs.token_logprobs for choice in made)
    assert best.logprobs.token_logprobs == pytest.approx(likeliest, abs=1e-3)


def test_thinking_is_off_until_asked_for_and_then_kept_apart(sdk):
    message = chat(sdk, reasoning_effort="low").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm", ANSWER)


def test_an_assistants_message_is_carried_on(sdk):
    begun = [*HI, {"role": "assistant", "content": "Well,"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(sdk, begun, extra_body=extra).choices[0].message.content == " wörld!"
    assert chat(sdk, begun).choices[0].message.content == ANSWER


def test_a_history_that_the_template_refuses_is_repaired(sdk):
    assert chat(sdk, HI * 2).choices[0].message.content == ANSWER


def test_a_named_tool_is_called_and_its_result_is_taken(sdk):
    tools = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in "ab"]
    bias = {ID["<tool_call>"]: 30}
    named = {"type": "function", "function": {"name": "b"}}
    [choice] = chat(sdk, tools=tools, tool_choice=named, logit_bias=bias, max_tokens=99).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("b", {"city": "Oslo"})
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
    reply = chat(sdk, [*HI, choice.message, result], tools=tools)
    assert reply.choices[0].message.content == ANSWER


def test_constraints_hold(sdk):
    schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
    schema["json_schema"]["schema"] = CITY | {"additionalProperties": False}
    assert json.loads(chat(sdk, response_format=schema).choices[0].message.content) == {
        "city": "Oslo"
    }
    text = complete(sdk, "a", max_tokens=99, extra_body={"response_format": schema}).choices[0].text
    assert json.loads(text) == {"city": "Oslo"}
    options = ['"né\\"', "[x]"]
    reply = chat(sdk, extra_body={"structured_outputs": {"choice": options}})
    assert reply.choices[0].message.content in options


def test_a_gap_is_filled_and_a_format_wraps(sdk):
    assert complete(sdk, "a", suffix="b").choices[0].text == " wörld!"
    reply = complete(sdk, "a", extra_body={"prompt_format": "vicuna-1.1"})
    assert reply.choices[0].text == ANSWER  # the format ends with a colon


def test_helms_routes_tokenize_decode_generate_and_score(http):
    text = "ab ✓?"
    ids = [ID[t] for t in ["<s>", "▁", "a", "b", "▁", "<0xE2>", "<0x9C>", "<0x93>", "?"]]
    assert http.post("/tokenize", json={"text": text}).json()["tokens"] == ids
    ending = [ID["<think>"], ID["<|turn|>"], ID["</s>"]]
    assert http.post("/decode", json={"tokens": ids + ending}).json()["text"] == text + "<think>"
    greedy = {"temperature": 1e-7, "top_k_per_token": 1}
    reply = http.post("/process", json={"prompt": "a:", "max_new_tokens": 9, **greedy}).json()
    assert reply["text"] == ANSWER
    scoring = {"prompt": text, "echo_prompt": True, "max_new_tokens": 0, **greedy}
    reply = http.post("/process", json=scoring).json()
    assert reply["text"] == text
    assert reply["logprob"] == pytest.approx(sum(table(ids)), abs=0.01)


def test_an_echo_is_scored_and_then_continued(sdk):
    [choice] = complete(sdk, "a:", echo=True, logprobs=1, max_tokens=2).choices
    ids = [ID[token] for token in ["<s>", "▁", "a", ":", "Hello", ","]]
    assert choice.text == "a:Hello,"
    assert choice.logprobs.token_logprobs == pytest.approx([None, *table(ids)], abs=1e-3)
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 2, 7]
    assert complete(sdk, ids[:4], echo=True, max_tokens=1).choices[0].text == "a:Hello"


def test_the_other_dialects_work_with_their_own_defaults(http):
    assert http.post("/completion", json={"text": "a:"}).json() == ANSWER
    body = {"model": "m", "messages": HI, "max_tokens": 9, "stop_sequences": ["!"]}
    reply = http.post("/v1/messages", json=body | {"temperature": 0}).json()
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == (ANSWER[:-1], "!")
    long = {"prompt": "a" * 2 * CONTEXT + ":", "max_tokens": 9, "temperature": 0}
    reply = http.post("/v1/engines/any/completions", json=long).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (ANSWER, CONTEXT - 9)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"dola_layers": "high"}, "dola_layers"),
        ({"structured_outputs": {"regex": "a+"}}, "regex"),
        ({"structured_outputs": {"json": {"items": {"uniqueItems": True}}}}, "response_format"),
        (
            {"repetition_penalty": 1.2, "token_repetition_penalty_decay": 9},
            "token_repetition_penalty_decay",
        ),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"prompt": [9999]}, "prompt"),
        ({"prompt": "a" * CONTEXT}, "prompt"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_before_a_stream_begins(http, fields, param):
    reply = http.post(
        "/v1/completions", json={"prompt": "a", "stream": "num_beams" not in fields} | fields
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_server_in_front_leaves_out_the_defaults_that_this_one_lacks(server):
    with serve(upstream=server.url, upstream_key=server.api_key, port=0, quiet=True) as front:
        body, headers = {"text": "Hi", "max_new_tokens": 2}, {"x-api-key": front.api_key}
        assert httpx.post(f"{front.url}/completion", json=body, headers=headers).status_code == 200


def test_full_contexts_side_by_side_all_end_well(sdk):
    def fill(letter):
        extra = {"ignore_eos": True}
        return complete(sdk, letter * (CONTEXT - 20), max_tokens=999, extra_body=extra)

    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(fill, "abcdefghij"))
    assert {reply.choices[0].finish_reason for reply in replies} == {"length"}
    assert {reply.usage.total_tokens for reply in replies} == {CONTEXT}


def test_a_cached_prefix_serves_its_own_key_alone(http):
    def cached(name):
        key = {"Authorization": f"Bearer {keys[name]}"}
        body = {"prompt": "a secret " * 9 + ":", "n": 1}
        usage = http.post("/v1/completions", json=body, headers=key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    keys = {name: http.post("/admin/keys", json={"name": name}).json()["key"] for name in "xy"}
    assert cached("x") == 0
    assert cached("x") > 80
    assert cached("y") == 0


def test_the_child_is_private_and_comes_back_with_no_prompt_in_the_log(sdk, http, folder):
    first = child()
    [address] = (c.laddr for c in first.net_connections() if c.status == psutil.CONN_LISTEN)
    key = first.environ()["LLAMA_API_KEY"]
    assert address.ip == "127.0.0.1"
    assert key not in " ".join(first.cmdline())
    url = f"http://127.0.0.1:{address.port}/completion"
    assert httpx.post(url, json={"prompt": "a"}).status_code == 401
    bad = {"type": "object", "properties": {"a": {"$ref": "#/MARKED"}}}
    reply = http.post(
        "/v1/completions", json={"prompt": "MARKED", "structured_outputs": {"json": bad}}
    )
    assert reply.status_code == 400
    first.kill()
    wait_for(lambda: (folder / "log").read_text().count("llama-server answers") == 2)
    assert chat(sdk).choices[0].message.content == ANSWER
    assert child().environ()["LLAMA_API_KEY"] != key
    assert not re.search(f"MARKED|{key}", reply.text + (folder / "log").read_text())


def test_a_repo_of_split_files_is_recognised_and_the_child_ends_with_the_server(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    tiny_gguf.write(repo / "vicuna-v1.1.Q4_K_M.gguf", template=None, split=True)
    tiny_gguf.write(repo / "vicuna-v1.1.F16.gguf")
    hub, key = Hub(repo), "a-key-of-enough-length"
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "CONTEXT_LENGTH": "100"}
    variables |= {"DEFAULT_MODEL_HG_REPO_ID": "team/model", "GPU_LAYERS": "0"}
    with Command(tmp_path, COLAB_LLM_API_KEY=key, **variables) as command:
        url = wait_for(lambda: re.search(r"http://127.0.0.1:\d+", command.output))[0]
        wait_for(lambda: httpx.get(f"{url}/health", timeout=120).is_success)
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as sdk:
            assert chat(sdk).choices[0].message.content == ANSWER
            assert sdk.models.list().data[0].max_model_len == 100
        assert {name for name, _ in hub.downloads} == {p.name for p in repo.glob("*Q4_K_M*")}
        assert len(hub.downloads) == 2
        command.end(9)
    hub.go_away()


def test_a_projector_beside_the_model_lets_it_see(tmp_path):
    tiny_gguf.write(tmp_path / "tiny-Q4_0.gguf")
    tiny_gguf.write_projector(tmp_path / "mmproj-F16.gguf")
    with (
        serve(tmp_path, port=0, quiet=True, engine_args=ONE_THREAD) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as sdk,
    ):
        assert sdk.models.list().data[0].sees
        one, two, three = (
            sdk.chat.completions.create(
                model="any", messages=[user(*[part(URL)] * count, "Hi")], temperature=0
            )
            for count in (1, 2, 3)
        )
    assert one.choices[0].message.content == ANSWER
    counts = [each.usage.prompt_tokens for each in (one, two, three)]
    assert counts[2] - counts[1] == counts[1] - counts[0] >= 4


def test_a_killed_server_leaves_no_llama_server_tunnel_or_embedder(tmp_path):
    model, program, hub = tiny_gguf.write(tmp_path / "a.gguf"), install_cloudflared(tmp_path), Hub()
    hub.may_list.clear()  # the embedder waits for it
    options = ("--repo-id", model, "--embedding-model", "team/model")
    options += ("--tunnel", "cloudflare", "--cloudflared", program)
    with Command(tmp_path, *options, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path)) as command:
        command.shown("Ready")
        listed = str([child.cmdline() for child in command.process.children()])
        assert all(name in listed for name in ("llama-server", "cloudflared", "worker.embedder"))
        command.end(9)
    hub.go_away()


def test_a_start_that_fails_says_why(tmp_path):
    model = tiny_gguf.write(tmp_path / "tiny.gguf")
    with pytest.raises(EngineError, match=r"llama-server exited .* invalid argument: --nonsense"):
        serve(model, port=0, quiet=True, engine_args="--nonsense")
