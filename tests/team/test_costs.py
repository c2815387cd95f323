"""What one request, and one key's requests together, may make the server hold."""

import asyncio
from contextlib import ExitStack

import pytest

from colab_llm.api.http import limits
from colab_llm.backends import backlog
from colab_llm.backends.merge import merged
from colab_llm.errors import BusyError, RequestError
from colab_llm.generation import Text
from colab_llm.team.ledger import Ledger
from colab_llm.team.members import Member
from colab_llm.team.record import RequestRecord
from tests.api.scripted import Pause, finish, greeting
from tests.clients import wait_for

PATH = "/v1/completions"
SCORED = {"echo": True, "logprobs": 20, "max_tokens": 0}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, {"prompt": [7] * 1500, "n": 128, **SCORED}),
        (PATH, {"prompt": "a" * 1500, "best_of": 128, **SCORED}),
        (PATH, {"prompt": ["a" * 1500] * 64, **SCORED}),
        (PATH, {"prompt": ["a" * 2000] * 8, "n": 128, "echo": True}),
        (
            "/process",
            {
                "prompt": "a" * 1500,
                "echo_prompt": True,
                "top_k_per_token": 20,
                "num_return_sequences": 128,
            },
        ),
    ],
)
def test_an_echo_past_the_limit_is_refused_before_any_work(owner, backend, path, body):
    backend.script = [Pause()]
    reply = owner.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "echo")


def test_a_keys_echoes_share_a_budget_that_other_keys_do_not(server, owner, backend, ana):
    ask = {"prompt": [7] * 2000, "n": 16, **SCORED}  # 672,000 entries
    backend.script = [Pause()]
    with server.start_post(PATH, ask, key=ana), server.client(ana) as client:
        assert backend.comes_to_run(1)
        backend.script = greeting
        assert client.post(PATH, json=ask).status_code == 429
        assert owner.post(PATH, json=ask).status_code == 200
    with server.client(ana) as client:
        wait_for(lambda: client.post(PATH, json=ask).status_code == 200)


def test_a_keys_bodies_share_a_budget(server, owner, backend, ana, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES_PER_KEY", 25_000)
    ask, backend.script = {"prompt": "a" * 10_000}, [Pause()]
    with ExitStack() as held, server.client(ana) as client:
        for _ in range(2):
            held.enter_context(server.start_post(PATH, ask, key=ana))
        assert backend.comes_to_run(2)
        backend.script = greeting
        assert [each.post(PATH, json=ask).status_code for each in (client, owner)] == [429, 200]


def test_heavy_keys_cannot_use_up_a_budget_for_a_light_one():
    ledger = Ledger()

    def reserve(name, amount):
        ledger.enter(record := RequestRecord(), Member(name, "1", ""))
        ledger.reserve(record, "bytes", amount, budget=160)

    for name in "abcd":
        reserve(name, 160)
    with pytest.raises(BusyError, match="server's"):
        reserve("e", 11)
    reserve("e", 10)


def test_an_answer_too_large_to_hold_is_refused_whole_and_served_as_a_stream(
    owner, backend, monkeypatch
):
    monkeypatch.setattr(backlog, "HELD_ENTRIES", 50)
    backend.script = [*[Text(0, "a")] * 60, finish()]
    reply = owner.post(PATH, json={"prompt": "Hi"})
    assert reply.status_code == 400 and "stream it" in reply.text
    assert "[DONE]" in owner.post(PATH, json={"prompt": "Hi", "stream": True}).text


def test_a_reader_that_falls_far_behind_gets_an_error_and_its_work_ends(monkeypatch):
    async def endless():
        while True:
            yield Text(0, "a")

    async def read():
        return [event async for event in merged({0: endless()})]

    monkeypatch.setattr(backlog, "HELD_ENTRIES", 50)
    with pytest.raises(RequestError, match="waiting to be sent"):
        asyncio.run(read())
