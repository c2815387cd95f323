"""Real clients against a live server with SmolLM2 and all-MiniLM-L6-v2."""

import contextlib
from typing import Literal

import anthropic
import ollama
import openai
import psutil
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from colab_llm import serve
from colab_llm.processes import worker
from tests.clients import wait_for

pytestmark = pytest.mark.once
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
ASK = {"model": "any", "temperature": 0}
# The start of each vector, from sentence-transformers 6.3.0. It cuts the last text to 256 tokens.
VECTORS = {
    "A cat sleeps on the sofa.": [0.164547, -0.069705, -0.050108, 0.051221],
    "": [-0.118838, 0.048299, -0.002548, -0.011011],
    "  Grüße aus 東京 🦩\n": [0.07964, 0.059984, 0.055408, -0.031497],
    "word " * 300: [-0.008124, -0.095586, -0.038673, 0.049662],
}


class Weather(BaseModel):
    """Look up the weather."""

    city: Literal["Paris", "Oslo"]


@pytest.fixture(scope="module")
def live(smol):
    server = serve(
        smol,
        port=0,
        quiet=True,
        embedding_model="sentence-transformers/all-MiniLM-L6-v2",
        rerank_model="cross-encoder/ms-marco-MiniLM-L6-v2",
    )
    yield server
    server.stop()


@pytest.fixture(scope="module")
def access(live):
    return {"base_url": f"{live.url}/v1", "api_key": live.api_key}


@pytest.fixture(scope="module")
def client(access):
    with openai.OpenAI(**access, max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def embed(client):
    def create(texts, **options):
        return client.embeddings.create(model="any", input=texts, extra_body=options)

    def answers():
        try:
            return create("Hi")
        except openai.InternalServerError:  # it may still be loading
            return None

    wait_for(answers)
    return create


def test_openais_helpers_stream_a_call_and_parse_an_answer(client):
    options = {**ASK, "messages": QUESTION, "max_tokens": 60}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    tools = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(**options, **forced, tools=tools) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    reply = client.chat.completions.parse(**options, response_format=Weather)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_response_carries_on_from_the_one_before(client):
    first = client.responses.parse(**ASK, input=QUESTION, text_format=Weather, max_output_tokens=40)
    assert isinstance(first.output_parsed, Weather)
    after = {"previous_response_id": first.id, "input": "Thanks!", "max_output_tokens": 1}
    second = client.responses.create(**ASK, **after)
    assert second.usage.input_tokens > first.usage.total_tokens


def test_anthropics_helper_streams_a_call_of_as_many_tokens_as_were_counted(live):
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    options = {"model": "any", "messages": QUESTION, "tools": tools}
    options["tool_choice"] = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    with anthropic.Anthropic(base_url=live.url, api_key=live.api_key) as claude:
        counted = claude.messages.count_tokens(**options).input_tokens
        greedy = {"temperature": 0}
        with claude.messages.stream(**options, max_tokens=60, extra_body=greedy) as stream:
            reply = stream.get_final_message()
    assert Weather(**reply.content[0].input)
    assert reply.stop_reason == "tool_use"
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted


def test_langchain_calls_a_tool_and_sends_its_result_back(access):
    llm = ChatOpenAI(**access, **ASK, max_tokens=60)
    asked = llm.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False).invoke(QUESTION)
    [call] = asked.tool_calls
    assert call["name"] == "Weather" and Weather(**call["args"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Snow."}
    answer = llm.bind_tools([Weather], tool_choice="none").invoke(
        [*QUESTION, asked, result], max_tokens=3
    )
    assert answer.content and not answer.tool_calls


def test_vectors_equal_those_of_sentence_transformers(embed):
    reply = embed(list(VECTORS), truncate_prompt_tokens=-1)
    for entry, expected in zip(reply.data, VECTORS.values(), strict=True):
        assert entry.embedding[:4] == pytest.approx(expected, abs=1e-5)
        assert len(entry.embedding) == 384


def test_a_text_past_the_embedding_models_context_is_refused(embed):
    assert embed("word " * 254).usage.prompt_tokens == 256
    with pytest.raises(openai.BadRequestError, match="truncate_prompt_tokens"):
        embed(["Hi", "word " * 255])


def test_scores_equal_those_on_the_rerankers_model_card(client, embed):
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
    ]
    body = {"query": "How many people live in Berlin?", "documents": documents}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [each["index"] for each in results] == [1, 0]
    scores = [each["relevance_score"] for each in results]
    assert scores == pytest.approx([8.607138, -4.320078], abs=1e-4)


@pytest.mark.parametrize(("options", "tokens"), [({}, 512), ({"max_tokens_per_doc": 10}, 14)])
def test_a_long_document_is_scored_by_its_start(client, embed, options, tokens):
    body = {"query": "Berlin", "documents": ["word " * 600], **options}
    assert client.post("/rerank", body=body, cast_to=object)["usage"]["total_tokens"] == tokens


def test_ollamas_client_gets_an_answer_in_its_format(live):
    with ollama.Client(live.url, headers={"Authorization": f"Bearer {live.api_key}"}) as sdk:
        options = {"temperature": 0, "num_predict": 40}
        reply = sdk.chat("any", QUESTION, format=Weather.model_json_schema(), options=options)
    assert Weather.model_validate_json(reply.message.content)


def test_langchain_embeds_text(access, embed):
    text, expected = next(iter(VECTORS.items()))
    vector = OpenAIEmbeddings(**access, check_embedding_ctx_length=False).embed_query(text)
    assert vector[:4] == pytest.approx(expected, abs=1e-5)


def embedder_process():
    children = psutil.Process().children()
    [child] = [each for each in children if "colab_llm.engine.worker.embedder" in each.cmdline()]
    return child


def test_a_request_gets_an_error_and_no_hang_if_the_embedding_model_dies(embed):
    embedder_process().kill()
    with pytest.raises(openai.InternalServerError, match="Send the request again"):
        embed("Hi")


def test_an_embedding_model_that_hangs_is_killed_and_the_server_goes_on(live, embed, monkeypatch):
    def answers():
        with contextlib.suppress(openai.InternalServerError):
            return embed("Hi")

    monkeypatch.setattr(worker, "STILL_SECONDS", 1)
    wait_for(answers)
    embedder_process().suspend()
    with pytest.raises(openai.InternalServerError, match="Send the request again"):
        embed("Hi")
    wait_for(lambda: "embedding model stopped (it hung)" in str(live.state.notes))
    assert live.state.status.stage == "ready"
