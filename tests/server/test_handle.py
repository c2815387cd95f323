"""The handle, the model switch and --expires, on scripted models."""

import asyncio
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from colab_llm import serve
from colab_llm.backends import manager
from colab_llm.backends.base import Status
from colab_llm.errors import (
    BusyError,
    CrashError,
    EngineError,
    ModelError,
    NotReadyError,
    SettingsError,
)
from colab_llm.generation import Text
from colab_llm.hub import listing
from colab_llm.processes import supervision
from colab_llm.server import Server
from colab_llm.settings import Settings
from colab_llm.tunnels import expiry
from tests.api.scripted import ScriptedBackend, finish
from tests.clients import wait_for
from tests.tunnels.stand_ins import install_cloudflared, runs

OWNER = "the-owners-own-key"


class Model(ScriptedBackend):
    memory = None

    def __init__(self, settings, loaded):
        super().__init__()
        self.settings, self._loaded, self.status = settings, loaded, Status()
        self.may_end = threading.Event()
        self.may_end.set()
        self.crashes = False

    @property
    def model(self):
        return replace(super().model, name=self.settings.repo_id)

    async def _play(self, request):
        yield Text(0, "From ")
        while not self.may_end.is_set():
            await asyncio.sleep(0.01)
            if self.status.stage != "ready":
                raise EngineError("The engine stopped.")
        assert self.status.stage == "ready"
        yield Text(0, self.settings.repo_id)
        yield finish()

    async def run(self):
        self.others_in_memory = [m for m in self._loaded if m.status.stage == "ready"]
        self._loaded.append(self)
        if self.crashes:
            self.status = Status("failed")
            raise ModelError("/home/owner/model is gone.")
        if self.settings.repo_id == "team/broken":
            self.status = Status("failed")
            raise ModelError("It does not fit.")
        self.status = Status("loading" if self.settings.repo_id == "team/endless" else "ready")
        try:
            while not self.crashes:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            raise CrashError("The engine failed (it hung).")
        finally:
            await asyncio.sleep(0.02)  # as an engine takes time to free its memory
            self.status = Status("stopped")


@pytest.fixture(autouse=True)
def loaded(monkeypatch, tmp_path, tiny):
    """Every model that was run, in order."""

    def locate(repo_id, *_):
        if repo_id == "team/absent":
            raise ModelError("team/absent was not found on the Hub.")
        if Path(repo_id).is_dir():
            return on_disk(repo_id, None)
        source = on_disk(str(tiny), None)
        return replace(source, name=repo_id, sizes={**source.sizes, "m.Q2_K.gguf": 9})

    on_disk = listing.locate

    loaded = []
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(manager, "open_backend", lambda settings, *_: Model(settings, loaded))
    monkeypatch.setattr(listing, "locate", locate)
    return loaded


def start(**options):
    return serve("team/old", port=0, quiet=True, api_key=OWNER, **options)


def call(url, key, path, **body):
    method = "POST" if body else "GET"
    options = {"headers": {"x-api-key": key}, "timeout": 120, "verify": False}
    return httpx.request(method, url + path, json=body or None, **options)


def ask(server, key=OWNER):
    return call(server.local_url, key, "/completion", text="Hi")


def test_the_handle_adds_lists_and_revokes_and_a_second_server_follows():
    with start(teammates="ana, bo") as server, start(teammates="ana") as other:
        ana, bo = server.invites()
        cy = server.add_teammate("cy")
        assert server.link == f"{server.url}/#key={server.guest_key}"
        assert {ask(server, key).status_code for key in (server.guest_key, ana.key, cy.key)} == {
            200
        }
        assert [ask(other, key).status_code for key in (ana.key, bo.key)] == [200, 401]
        wait_for(lambda: not server.activity().running)
        used = [(row.name, row.completion_tokens) for row in server.teammates()]
        assert used == [("owner", 0), ("guest", 4), ("ana", 4), ("bo", 0), ("cy", 4)]
        server.revoke("ana")
        assert ask(server, ana.key).status_code == 401
        wait_for(lambda: server.state.invites == (bo, cy))
        wait_for(lambda: [each.key for each in other.invites()] == [cy.key])
        assert not re.search("sk-|owners-own", f"{server!r} {server.state} {ana}")


def test_activity_gives_the_rate_of_the_last_two_seconds(monkeypatch):
    with start() as server:
        monkeypatch.setattr("colab_llm.team.ledger._RATE_SECONDS", 100)
        ask(server)
        assert server.activity().tokens_per_second == 4 / 100
        monkeypatch.setattr("colab_llm.team.ledger._RATE_SECONDS", 1e-6)
        assert server.activity().tokens_per_second == 0


def test_running_answers_finish_on_the_old_model_and_the_keys_stay(loaded):
    with start() as server, ThreadPoolExecutor() as pool:
        loaded[0].may_end.clear()
        running = pool.submit(ask, server, server.guest_key)
        wait_for(lambda: server.activity().running)
        begun = call(server.url, OWNER, "/admin/model", repo_id=" team/new ")
        assert (begun.status_code, begun.json()["switching_to"]) == (202, "team/new")
        assert ask(server).status_code == call(server.url, "", "/health").status_code == 503
        for path, body in [("/tokenize", {"text": "a"}), ("/v1/models", {})]:
            assert "being changed" in call(server.url, OWNER, path, **body).text
        with pytest.raises(BusyError):
            server.switch_model("team/another")
        loaded[0].may_end.set()
        assert running.result().json() == "From team/old"
        wait_for(lambda: call(server.url, OWNER, "/admin/model").json()["model"])
        assert ask(server, server.guest_key).json() == "From team/new"
        assert loaded[1].others_in_memory == []


def test_no_option_of_the_old_model_reaches_the_new_one(loaded, monkeypatch):
    monkeypatch.setenv("COLAB_LLM_TRUST_REMOTE_CODE", "true")
    monkeypatch.setenv("COLAB_LLM_REVISION", "old-branch")
    monkeypatch.setenv("CONTEXT_LENGTH", "99")
    old = {"safetensor": False, "model_basename": "old", "engine_args": "--trust-remote-code"}
    with start(dtype="float32", draft_model="team/draft", **old) as server:
        server.switch_model("team/new")
        assert (server.state.model.name, server.state.switching_to) == ("team/new", None)
        changed = loaded[1].settings.model_dump(exclude_defaults=True, exclude={"log_file"})
        assert changed == {"repo_id": "team/new", "dtype": "float32"}
        server.switch_model("https://huggingface.co/team/next/tree/4bit")
        assert (server.settings.repo_id, server.settings.revision) == ("team/next", "4bit")
        server.switch_model("https://huggingface.co/team/next/blob/main/m.Q2_K.gguf")
        assert server.settings.model_file == "m.Q2_K.gguf"


def test_the_old_model_comes_back_with_its_own_options_if_the_new_one_fails(loaded):
    with start(trust_remote_code=True) as server:
        with pytest.raises(ModelError, match=r"not changed\. It does not fit"):
            server.switch_model("team/broken")
        assert ask(server).json() == "From team/old"
        assert loaded[2].settings == loaded[0].settings
        assert "It does not fit" in call(server.url, OWNER, "/admin/model").json()["error"]
        server.switch_model("team/absent", wait=False)
        wait_for(lambda: "not found" in str(server.state.notes))
        assert len(loaded) == 3


def test_over_http_only_a_hub_id_that_exists_is_taken(loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team" / "folder").mkdir(parents=True)
    names = [str(tmp_path), "team/folder", "team", "..", "../x", "~/x", "a/b/c", "", "team/absent"]
    bodies = [{"repo_id": name} for name in (*names, "https://huggingface.co/team/new")]
    for more in ({"revision": "../../x"}, {"trust_remote_code": True}, {"safetensor": False}):
        bodies.append({"repo_id": "team/new"} | more)
    with start() as server:
        for body in bodies:
            assert call(server.url, OWNER, "/admin/model", **body).status_code == 400, body
        assert ask(server).json() == "From team/old" and len(loaded) == 1


def test_a_stop_ends_a_switch_and_whoever_waits_for_it(loaded):
    with start() as server, ThreadPoolExecutor() as pool:
        switching = pool.submit(server.switch_model, "team/endless")
        wait_for(lambda: server.state.status.stage == "loading")
        server.stop()
        assert isinstance(switching.exception(), NotReadyError)
        assert loaded[1].status.stage == "stopped"
        with pytest.raises(NotReadyError):
            server.switch_model("team/new")


def health(server):
    return call(server.url, "", "/health").json()


def test_a_long_answer_holds_up_a_switch_only_until_the_deadline(loaded, monkeypatch):
    monkeypatch.setattr(manager, "time", clock := SimpleNamespace(monotonic=lambda: 1000))
    with start() as server, ThreadPoolExecutor() as pool:
        loaded[0].may_end.clear()
        running = pool.submit(ask, server)
        wait_for(lambda: server.activity().running)
        call(server.url, OWNER, "/admin/model", repo_id="team/new")
        assert health(server)["stage"] == "switching" and "up to 60 s" in health(server)["reason"]
        assert "up to 60 s" in ask(server).text
        clock.monotonic = lambda: 1061
        assert running.result().status_code == 500
        wait_for(lambda: health(server)["stage"] == "ready")
        assert ask(server).json() == "From team/new"


def test_a_switch_that_is_cancelled_while_answers_run_never_stops_the_old_model(loaded):
    with start() as server, ThreadPoolExecutor() as pool:
        loaded[0].may_end.clear()
        running = pool.submit(ask, server)
        wait_for(lambda: server.activity().running)
        call(server.url, OWNER, "/admin/model", repo_id="team/new")
        assert httpx.delete(f"{server.url}/admin/model", auth=("", OWNER)).status_code == 202
        wait_for(lambda: health(server)["stage"] == "ready")
        loaded[0].may_end.set()
        assert running.result().json() == "From team/old" and len(loaded) == 1


def test_a_switch_that_is_cancelled_while_it_loads_brings_the_old_model_back():
    with start() as server, ThreadPoolExecutor() as pool:
        switching = pool.submit(server.switch_model, "team/endless")
        wait_for(lambda: server.state.status.stage == "loading")
        server.cancel_switch()
        assert "cancelled" in str(switching.exception())
        assert ask(server).json() == "From team/old"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"*": None}, "no model's weights"),
        ({"config.json": None}, "no config.json"),
        ({"config.json": "{"}, "not JSON"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "LFS pointer"),
        ({"tokenizer*": None, "*template*": None, "generation*": None}, "no tokenizer"),
    ],
)
def test_a_folder_that_cannot_load_is_refused_before_the_old_model_stops(
    loaded, tiny, tmp_path, damage, words
):
    folder = shutil.copytree(tiny, tmp_path / "model", copy_function=shutil.copyfile)
    for pattern, content in damage.items():
        for file in folder.glob(pattern):
            file.unlink() if content is None else file.write_text(content)
    with start() as server:
        with pytest.raises(ModelError, match=words):
            server.switch_model(folder)
        assert len(loaded) == 1 and ask(server).json() == "From team/old"


def test_a_model_that_cannot_come_back_keeps_the_url_says_why_and_can_be_switched(
    loaded, monkeypatch
):
    monkeypatch.setattr(supervision, "FIRST_PAUSE_SECONDS", 0.01)
    with start() as server:
        loaded[0].crashes = True
        wait_for(lambda: "is gone" in str(server.state.notes))
        assert health(server)["stage"] == "restarting"
        assert "failed to load" in health(server)["reason"] and "/home" not in str(health(server))
        assert ask(server).status_code == 503 and "/home" not in ask(server).text
        server.switch_model("team/new")
        assert ask(server).json() == "From team/new" and "reason" not in health(server)


def test_added_teammates_and_their_usage_are_there_after_a_restart(tmp_path):
    with start(state=tmp_path / "kept") as server:
        cy = server.add_teammate("cy", expires="2h")
        ask(server, cy.key)
    with start(state=tmp_path / "kept") as server:
        [*_, row] = server.teammates()
        assert (row.name, row.requests, row.completion_tokens) == ("cy", 1, 4)
        assert row.expires_at - row.last_seen == pytest.approx(7200, abs=300)
        assert ask(server, cy.key).status_code == 200
    with start(state=tmp_path / "fresh", teammates="cy") as server:
        assert ask(server, cy.key).status_code == 401


def test_a_view_may_use_the_handle_from_its_first_state_on():
    server, seen = Server(Settings.parse(repo_id="team/old", port=0)), []
    with server.start(lambda state: seen.append((state.link, server.add_teammate("ana").link))):
        assert seen[0] == (server.link, server.invites()[0].link)


def test_the_public_url_closes_by_itself_and_the_local_one_goes_on(tmp_path, monkeypatch):
    program = install_cloudflared(tmp_path)
    monkeypatch.setattr(expiry, "time", clock := SimpleNamespace(time=lambda: 1000))
    with start(tunnel="cloudflare", cloudflared=program, expires="2h", teammates="ana") as server:
        [tunnel] = runs(program)
        assert wait_for(lambda: server.state.expires_at) == 1000 + 7200
        assert server.state.invites[0].link.startswith(f"{tunnel.public_url}/#key=sk-")
        clock.time = lambda: 1000 + 7200
        wait_for(lambda: "expired" in str(server.state.notes))
        wait_for(lambda: not tunnel.alive)
        assert server.url == server.local_url and ask(server, server.api_key).status_code == 200


def test_expires_is_refused_without_a_tunnel():
    with pytest.raises(SettingsError, match="--tunnel"):
        start(expires="2h")
