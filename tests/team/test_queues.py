from contextlib import ExitStack

from colab_llm.errors import BusyError, RequestError
from colab_llm.generation import Text
from colab_llm.team import ledger
from colab_llm.team.ledger import Ledger
from colab_llm.team.members import Member
from colab_llm.team.record import RequestRecord
from tests.api.live import CALLS, WEBSOCKETS
from tests.api.scripted import Pause, greeting
from tests.clients import wait_for


def test_a_full_queue_is_a_429_for_that_key_alone_until_it_empties(server, backend, owner, ana):
    backend.script = [Pause()]
    with server.client(ana) as client:
        with ExitStack() as queued:
            for _ in range(128):
                queued.enter_context(server.start_post(*CALLS["chat-stream"], key=ana))
            assert backend.comes_to_run(128)
            backend.script = greeting
            for path, body in (*CALLS.values(), ("/v1/embeddings", {"input": "Hi"})):
                refusal = client.post(path, json=body)
                assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "5")
            close = server.converse(WEBSOCKETS[0], {"text": "Hi"}, {"x-api-key": ana})[1]
            assert (close.code, close.reason[:25]) == (1013, "This key has 128 requests")
            assert client.get("/me").json()["queue_place"] == 1
            assert owner.post("/completion", json={"text": "Hi"}).status_code == 200
        wait_for(lambda: not server.ledger.is_generating())
        assert client.post("/completion", json={"text": "Hi"}).status_code == 200


def fill(book, name, choices=1):
    """How many requests of a new key are taken."""
    for count in range(1000):
        book.enter(visit := RequestRecord(), Member(name, "1", ""))
        try:
            book.enqueue(visit, choices)
        except BusyError:
            return count
    return None


def test_heavy_keys_leave_places_for_light_ones_and_the_whole_is_bounded():
    book = Ledger()
    assert [fill(book, f"key {index}") for index in range(36)] == [128] * 3 + [4] * 32 + [0]


def test_many_choices_count_against_a_key():
    assert fill(Ledger(), "ana", choices=128) == 16


def test_a_batch_that_is_refused_halfway_keeps_no_place(server, backend, owner):
    backend.refusals["bad"] = RequestError("No.")
    assert owner.post("/v1/completions", json={"prompt": ["good", "bad"]}).status_code == 400
    wait_for(lambda: not server.ledger.is_generating())


def test_idle_websockets_count_against_their_key_alone(server, owner, ana, monkeypatch):
    monkeypatch.setattr(ledger, "OPEN_PER_KEY", 1)
    with server.websocket(WEBSOCKETS[0], {"x-api-key": ana}), server.client(ana) as client:
        assert (client.get("/me").status_code, owner.get("/me").status_code) == (429, 200)


def test_a_keys_place_counts_the_keys_ahead_and_not_their_requests(server, backend, owner, ana):
    bo = server.team.add("bo").key
    with ExitStack() as queued:
        for count, key in enumerate([server.team.owner.key, bo, bo, ana], 1):
            backend.script = [Text(0, "Running"), Pause()] if count == 1 else [Pause()]
            queued.enter_context(server.start_post(*CALLS["chat"], key=key))
            assert backend.comes_to_run(count)
        places = [owner.get("/me", headers={"x-api-key": k}).json() for k in ("", bo, ana)]
        assert [me["queue_place"] for me in places] == [None, 1, 2]
        activity = server.ledger.activity(None)
        assert (activity.running, activity.waiting) == (1, 3)
