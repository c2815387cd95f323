"""The whole way from a Request to Events, with a model that never saw a tool."""

import asyncio
import json

import jsonschema
import pytest

from colab_llm.backends.local.backend import LocalBackend, _EngineEnded
from colab_llm.engine.messages import SelfTesting
from colab_llm.errors import EngineError, SettingsError
from colab_llm.generation import Chat, JsonSchema, Message, Request, Sampling, Text, Tool
from colab_llm.settings import Settings
from tests.chat.families import calls_of, text_of

PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
ASK = (Message("user", "What is the weather in Paris?"),)


@pytest.mark.once
def test_a_model_with_no_template_gets_a_format_and_gives_valid_calls_and_json(tiny, tmp_path):
    (folder := tmp_path / "mpt-chat").mkdir()
    for file in tiny.iterdir():
        if file.suffix != ".jinja":
            (folder / file.name).symlink_to(file)
    backend = LocalBackend(Settings.parse(repo_id=folder, cache_tokens=1024), None)

    async def answer(chat, **more):
        request = Request(chat, Sampling(temperature=0), max_tokens=100, **more)
        return [event async for event in await backend.generate(request)]

    async def session():
        running = asyncio.create_task(backend.run())
        try:
            while backend.status.stage != "ready":
                if (await asyncio.wait([running], timeout=0.05))[0]:
                    running.result()
            assert await backend.decode(await backend.tokenize("é🦩")) == "é🦩"
            weather = Tool("weather", "The weather in a city.", PLACE)
            return await asyncio.gather(
                answer(Chat(ASK, tools=(weather,), tool_choice="required")),
                answer(Chat(ASK), constraint=JsonSchema(PLACE)),
            )
        finally:
            running.cancel()
            await asyncio.wait([running])

    called, told = asyncio.run(session())
    assert any("chatml format" in note for note in backend.status.notes)
    assert (called[-1].reason, told[-1].reason) == ("tool_calls", "stop")
    [(_, arguments)] = calls_of(called)
    jsonschema.validate([arguments, json.loads(text_of(told, Text))], {"items": PLACE})


@pytest.mark.parametrize("option", ["prompt_format", "raw_prompt_format"])
def test_an_unknown_format_stops_the_start_before_any_download(option):
    backend = LocalBackend(Settings.parse(repo_id="a/b", **{option: "alpacca"}), None)
    with pytest.raises(SettingsError, match="alpaca"):
        asyncio.run(backend.run())


def test_running_out_of_memory_names_the_option_that_helps(monkeypatch):
    async def run_engine(*_):
        return _EngineEnded("CUDA out of memory", SelfTesting("graphs", "serving"), served=True)

    monkeypatch.setattr(LocalBackend, "_run_engine", run_engine)
    with pytest.raises(EngineError, match="--cache-tokens"):
        asyncio.run(LocalBackend(Settings.parse(repo_id="a/b"), None).run())
