"""The owner's routes, /me, and what is counted and logged."""

import re
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from colab_llm.backends.base import Status
from colab_llm.errors import EngineError
from colab_llm.generation import Text
from tests.api.live import CALLS, KEY, WEBSOCKETS
from tests.api.scripted import Pause
from tests.clients import wait_for
from tests.team.test_who_gets_in import body_for, every_route


def test_the_owner_adds_lists_and_revokes(server, owner):
    added = owner.post("/admin/keys", json={"name": "Ana B"}, headers={"Host": "forged.invalid"})
    key = added.json()["key"]
    assert added.json() == {"name": "Ana B", "key": key, "link": f"{server.url}/#key={key}"}
    assert added.headers["Cache-Control"] == "no-store"
    with server.client(key) as client:
        client.post("/v1/completions", json={"prompt": ["a", "b"], "n": 3})
        client.post("/v1/embeddings", json={"input": "a"})
        wait_for(lambda: owner.get("/admin/keys").json()[2]["requests"] == 2)
        listed = owner.get("/admin/keys").json()
        assert [row["name"] for row in listed] == ["owner", "guest", "Ana B"]
        used = {"requests": 2, "prompt_tokens": 2 * 7 + 5, "completion_tokens": 6 * 4}
        assert listed[2].pop("last_seen") == pytest.approx(time.time(), abs=300)
        assert listed[2] == {"name": "Ana B", "open_requests": 0, "expires_at": None, **used}
        assert owner.delete("/admin/keys/ana b").status_code == 200
        assert client.get("/me").status_code == 401
    assert [owner.delete(f"/admin/keys/{n}").status_code for n in ("ana b", "owner")] == [404, 400]
    assert owner.post("/admin/keys", json={"name": "a/b"}).json()["error"]["param"] == "name"
    assert owner.post("/admin/keys", json={"name": "Ana B"}).json()["key"] != key


def test_a_key_gets_the_expiry_that_was_asked_for(owner):
    added = owner.post("/admin/keys", json={"name": "cy", "expires": "1h"}).json()
    assert added["expires_at"] == pytest.approx(time.time() + 3600, abs=300)
    assert owner.get("/admin/keys").json()[2]["expires_at"] == added["expires_at"]


@pytest.mark.parametrize(
    ("query", "more"),
    [("", {"expires": "soon"}), ("", {"expires": 60}), ("", {"ttl": "1h"}), ("?expires=1h", {})],
)
def test_an_expiry_that_is_not_understood_makes_no_key(owner, query, more):
    assert owner.post(f"/admin/keys{query}", json={"name": "cy", **more}).status_code == 400
    assert len(owner.get("/admin/keys").json()) == 2


def test_me_tells_a_key_of_itself_even_while_the_model_loads(server, backend, owner, ana):
    mine = owner.get("/me").json()
    assert (mine["owner"], mine["guest_key"]) == (True, server.team.guest.key)
    assert (mine["model"], mine["context"], mine["sampling"]["top_k"]) == ("acme/tiny", 2048, 20)
    backend.status = Status("loading")
    with server.client(ana) as client:
        known = {"name": "ana", "owner": False, "lacks": [], "sees": False}
        assert client.get("/me").json() == dict.fromkeys(mine) | known


def lines(log_file, count):
    wait_for(lambda: log_file.read_text().count(" key=") >= count)
    found = re.findall(r"INFO (.* key=.*) first_token_seconds=\S+ seconds=", log_file.read_text())
    return sorted(found)


def test_each_request_is_one_log_line_and_shows_in_the_metrics(
    server, backend, owner, ana, log_file
):
    with server.client(ana) as client:
        client.get("/me")
        client.post("/v1/engines/any/completions", json={"prompt": "Hi"})
        client.post("/completion", json={})
        server.converse(WEBSOCKETS[0], {"text": "Hi", "api_key": ana}, {})
        backend.script = [Text(0, "a"), EngineError("It fell over.")]
        client.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    backend.script = [Text(0, "a"), Text(0, "b"), Pause()]
    with server.start_post(*CALLS["plain-stream"], key=ana) as leaving:
        wait_for(lambda: b"\r\nb\r\n" in leaving.recv(999, socket.MSG_PEEK))
    tokens = "prompt_tokens={} cached_tokens={} completion_tokens={}".format
    assert lines(log_file, 5) == [
        f'POST /completion key="ana" status=400 ending=refused {tokens(0, 0, 0)}',
        f'POST /completion_stream key="ana" status=200 ending=cancelled {tokens(0, 0, 2)}',
        f'POST /v1/completions key="ana" status=200 ending=failed {tokens(0, 0, 1)}',
        f'POST /v1/engines/{{engine}}/completions key="ana" status=200 ending=complete '
        f"{tokens(7, 3, 4)}",
        f'WS /ws/completion key="ana" status=1000 ending=complete {tokens(7, 3, 4)}',
    ]
    samples = {
        (sample.name.removeprefix("colab_llm_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(owner.get("/metrics").text)
        for sample in family.samples
    }
    expected = {
        ("requests_total", "failed", "ana", "/v1/completions", "200"): 1,
        ("prompt_tokens_total", "ana"): 14,
        ("cached_tokens_total", "ana"): 6,
        ("completion_tokens_total", "ana"): 11,
        ("first_token_seconds_count",): 4,
        ("ready",): 1,
        ("running_requests",): 0,
        ("memory_used_bytes",): 3,
        ("preemptions_total",): 1,
    }
    assert {name: samples.get(name) for name in expected} == expected


def test_nothing_that_a_client_sends_reaches_the_log_the_metrics_or_an_error(
    server, backend, owner, ana, log_file
):
    mark = "MARKED"
    bad = [{mark: mark}, {"messages": [{"role": mark}], "temperature": mark}, [mark]]
    errors = []
    for script in (backend.script, [Text(0, mark), ValueError(mark)]):
        backend.script = script
        for key in (KEY, ana, mark):
            with server.client(key) as client:
                for method, path in every_route(server):
                    good = body_for(path, mark)
                    if method == "WS":
                        errors.append(server.converse(path, good | {"api_key": key}, {})[1].reason)
                    for body in [good, *bad] if method == "POST" else []:
                        try:
                            reply = client.post(f"{path}?{mark}", json=body)
                        except Exception:  # a raw stream that fails is cut
                            assert path == "/completion_stream"
                        else:
                            errors += [reply.text] * reply.is_error
                errors += [client.request(mark, f"/{mark}").text, client.get(f"/{mark}").text]
    public = "\n".join([*errors, owner.get("/metrics").text, log_file.read_text()])
    assert "ValueError" in public and "invalid_api_key" in public
    assert [re.findall(f".*{secret}.*", public) for secret in (mark, KEY, ana)] == [[], [], []]
