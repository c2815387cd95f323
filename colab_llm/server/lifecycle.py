"""Starts and stops backend, app and tunnel, on a thread and event loop of their own."""

import asyncio
import atexit
import contextlib
import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from os import PathLike, fspath
from secrets import token_urlsafe
from typing import Any, Self

from colab_llm.api.app import create_http_server
from colab_llm.api.service import Service
from colab_llm.backends.base import Status
from colab_llm.backends.local.embedder import open_embedder
from colab_llm.backends.manager import ModelManager
from colab_llm.backends.resolve import list_model
from colab_llm.errors import ColabLLMError, EngineError, NotReadyError, SettingsError
from colab_llm.hosting import Secrets
from colab_llm.server.listener import listen, local_url_of
from colab_llm.server.logfile import logging_to
from colab_llm.server.state import State, View
from colab_llm.settings import Settings, default_state_folder, parse_duration
from colab_llm.team.ledger import Activity, KeyUsage, Ledger
from colab_llm.team.members import Invite, link_to
from colab_llm.team.roster import Team
from colab_llm.tunnels.expiry import TimedTunnel
from colab_llm.tunnels.supervisor import plan_tunnel

log = logging.getLogger(__name__)
running: dict[int, "Server"] = {}  # by port. The notebook stops these before it loads other code

_STOPPED = "The server has stopped. Start it again first."
_REFRESH_SECONDS, _SAVE_USAGE_SECONDS = 0.25, 5.0
_NEW_OWNER_KEY = (
    "--state keeps links only together with the owner's key, and this run's is a random one. "
    "Set COLAB_LLM_API_KEY."
)
_EXPIRED = "The public URL has expired. The local server goes on."


class Server:
    """The handle that `serve()` returns. It may be used from any thread."""

    def __init__(self, settings: Settings, secrets: Secrets | None = None) -> None:
        """Reads the notebook's secrets, so call it on the thread that runs the cell."""
        self._settings, secrets = settings, secrets or Secrets()
        hub_token = self._hub_token = secrets.get("HF_TOKEN")
        self._tunnel = _plan_tunnel(settings, secrets)
        self._secret_notes = secrets.notes
        given = settings.api_key.get_secret_value() if settings.api_key else None
        state = (settings.state or default_state_folder()).absolute()
        self._team = Team(given or "sk-" + token_urlsafe(24), settings.teammates, state)
        ledger = Ledger(self._team.earlier_usage)
        self._service = Service(
            ModelManager(settings.of_the_model, hub_token, ledger.is_generating),
            open_embedder(settings.of_the_model, hub_token),
            self._team,
            ledger,
            lambda: self.url,
        )
        self._view: View | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="colab_llm", daemon=True)
        self._resources = contextlib.ExitStack()
        self._claim = threading.Lock()  # whoever takes it frees the resources
        self._settled = threading.Event()
        self._stopping = threading.Event()
        self._ended = threading.Event()
        self._error: ColabLLMError | None = None
        self._shown: State | None = None
        self._listener: socket.socket
        self.state: State

    @property
    def url(self) -> str:
        """The public URL while a tunnel is open, else the local one. OpenAI clients add `/v1`."""
        return self.state.url

    @property
    def local_url(self) -> str:
        return self.state.local_url

    @property
    def settings(self) -> Settings:
        """The server's, with those of the model that is served now."""
        return self._settings.model_copy(update=dict(self._service.models.settings))

    @property
    def api_key(self) -> str:
        """The owner's, which also opens /admin. Share `guest_key` or an invite."""
        return self._team.owner.key

    @property
    def guest_key(self) -> str:
        return self._team.guest.key

    @property
    def link(self) -> str:
        """The chat page, with the guest key."""
        return link_to(self.url, self.guest_key)

    def add_teammate(self, name: str, expires: str | timedelta | None = None) -> Invite:
        """A name that has a key keeps it. `expires`, such as "1h", counts from now."""
        return self._team.add(name, parse_duration(expires) if expires else None).invite(self.url)

    def invites(self) -> tuple[Invite, ...]:
        """Of the teammates with a name."""
        return self._team.invites(self.url)

    def teammates(self) -> list[KeyUsage]:
        """Names and usage, after those of the owner and the guest."""
        return [self._service.ledger.usage(member) for member in self._team.members]

    def revoke(self, name: str) -> None:
        """Ends that key's open requests too. Revoking `guest` replaces the guest key."""
        self._team.revoke(name)

    def activity(self) -> Activity:
        return self._service.ledger.activity(self._service.models.memory)

    def switch_model(
        self,
        repo_id: str | PathLike[str],
        revision: str | None = None,
        *,
        wait: bool = True,
        **options: Any,
    ) -> None:
        """Serve another model behind the same URL and keys. Running answers get a minute to finish.

        `options` are those of the new model, such as `base_model` or `adapters`.
        Raises ColabLLMError if the old model stays. Without `wait`, `state.notes` says that.
        """
        if self._stopping.is_set() or not self._loop:
            raise NotReadyError(_STOPPED)
        self._service.models.require_switchable()
        if wait and threading.current_thread() is self._thread:
            raise RuntimeError("The server's own thread cannot wait for it. Pass wait=False.")
        change = asyncio.run_coroutine_threadsafe(
            self._switch(fspath(repo_id), revision, options), self._loop
        )
        if not wait:
            return
        while not (change.done() or self._ended.wait(0.05)):
            pass
        if change.cancelled() or not change.done():
            self._ended.wait()
            raise self._error or NotReadyError(_STOPPED)
        change.result()

    def cancel_switch(self) -> None:
        """Keep the old model, or load it again, if a switch is under way."""
        self._service.models.cancel_switch()

    def show_in(self, view: View | None) -> None:
        """From now on, in place of the view that it was started with."""
        self._view, self._shown = view, None

    def on_stop(self, clean_up: Callable[[], object]) -> None:
        """It is called once the engine has ended."""
        self._resources.callback(clean_up)

    def start(self, view: View | None = None, replaces: "Server | None" = None) -> Self:
        """Return once the state has settled. An error or an interrupt leaves nothing running."""
        settings, self._view = self._settings, view
        for earlier in filter(None, [replaces, running.get(settings.port)]):
            if not earlier._stopping.is_set():
                self._check_before_replacing()
            earlier.stop()
        with self._stopped_on_error():
            self._resources.enter_context(logging_to(settings.log_file))
            self._listener = self._resources.enter_context(listen(settings.host, settings.port))
            self.state = State(local_url_of(self._listener), self.api_key, not settings.api_key)
            port = self._listener.getsockname()[1]
            self._resources.callback(running.pop, port, None)
            running[port] = self
            atexit.register(self.stop)
            self._thread.start()
            self._block_until(self._settled)
        return self

    def wait(self) -> None:
        """Block until the server stops. An interrupt stops it, and so may an error, raised here."""
        with self._stopped_on_error():
            self._block_until(self._ended)

    def stop(self) -> None:
        """End open requests, the tunnel and the engine, and free the port."""
        self._stopping.set()
        if self._claim.acquire(blocking=False):  # the thread never began, and now will not
            self._resources.close()
            self._ended.set()
        if threading.current_thread() is not self._thread:  # a view's would wait for itself
            self._ended.wait()
        atexit.unregister(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<colab_llm server at {self.url}: {self.state.status.stage}>"

    def _check_before_replacing(self) -> None:
        """A taken port or a mistyped model must not cost the server that is running."""
        from huggingface_hub import constants as hub

        settings = self._settings
        if settings.port not in running:
            listen(settings.host, settings.port).close()
        # This process read HF_ENDPOINT on import, and the engine's will read it anew.
        is_same_hub = os.environ.get("HF_ENDPOINT", hub.ENDPOINT).rstrip("/") == hub.ENDPOINT
        if settings.repo_id and not settings.upstream and is_same_hub:
            list_model(settings.of_the_model, self._hub_token)

    @contextlib.contextmanager
    def _stopped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def _block_until(self, event: threading.Event) -> None:
        while not event.wait(0.2):  # a signal sent to another thread would not end a plain wait
            pass
        if self._error:
            raise self._error

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        # Not asyncio.run(), which would wait for a thread that is still importing transformers.
        loop = self._loop = asyncio.new_event_loop()
        with self._resources, contextlib.closing(loop):
            try:
                loop.run_until_complete(self._serve())
            except ColabLLMError as error:
                if self._secret_notes:  # a token that could not be read may be the true cause
                    error.args = (" ".join([str(error), *self._secret_notes]),)
                log.error("%s", error)
                self._error = error
            except Exception:
                log.exception("The server failed")
                self._error = EngineError(f"The server failed. See {self._settings.log_file}.")
            self._stopping.set()
            failure = str(self._error) if self._error else None
            status = Status("failed" if failure else "stopped")
            ended = replace(self.state, status=status, model=None, tunnel=None, switching_to=None)
            self._show(replace(ended, error=failure))
        self._ended.set()
        self._settled.set()

    async def _serve(self) -> None:
        service = self._service
        http = create_http_server(service)
        answering = asyncio.create_task(http.serve([self._listener]))
        models = [asyncio.create_task(m.run()) for m in (service.models, service.embedder) if m]
        sharing = [asyncio.create_task(self._keep_the_store())]
        if self._tunnel:  # one that gives up or expires leaves the rest running
            sharing.append(asyncio.create_task(self._tunnel.run(self.local_url)))
        done = set[asyncio.Task[None]]()
        try:
            while not (done or self._stopping.is_set()):
                self._show(self._look())
                done, _ = await asyncio.wait(
                    [answering, *models], timeout=0.1, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            self._stopping.set()
            for task in (*models, *sharing):
                task.cancel()
            http.should_exit = True
            await asyncio.wait([answering, *models, *sharing])
            self._team.save_usage(service.ledger.take_unsaved())
            if left := asyncio.all_tasks() - {asyncio.current_task()}:  # a model switch, say
                for task in left:
                    task.cancel()
                await asyncio.wait(left, timeout=1)
        for task in done:
            task.result()

    async def _keep_the_store(self) -> None:
        """On a thread, since the store may be on a network disk."""
        saved_at = time.monotonic()
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await asyncio.to_thread(self._team.refresh)
            if time.monotonic() - saved_at > _SAVE_USAGE_SECONDS:
                saved_at = time.monotonic()
                await self._save_usage()

    async def _save_usage(self) -> None:
        if unsaved := self._service.ledger.take_unsaved():
            await asyncio.shield(asyncio.to_thread(self._team.save_usage, unsaved))

    async def _switch(self, repo_id: str, revision: str | None, options: dict[str, Any]) -> None:
        failure = await (await self._service.models.begin_switch(repo_id, revision, **options))
        self._show(self._look())
        if failure:
            raise failure

    def _look(self) -> State:
        models, tunnel = self._service.models, self._tunnel
        status = models.status
        state = replace(
            self.state,
            status=status,
            model=models.model if status.stage == "ready" else None,
            tunnel=tunnel.status if tunnel else None,
            guest_key=self.guest_key,
            expires_at=tunnel.expires_at if tunnel else None,
            switching_to=models.target,
            switch_failure=models.failure,
            server_notes=tuple(self._notes()),
        )
        return replace(state, invites=self._team.invites(state.url))

    def _notes(self) -> Iterator[str]:
        yield from self._secret_notes
        yield from self._team.notes
        if self._settings.state and not self._settings.api_key:
            yield _NEW_OWNER_KEY
        if self._tunnel and self._tunnel.expired:
            yield _EXPIRED
        if (embedder := self._service.embedder) and embedder.outage:
            yield embedder.outage.details

    def _show(self, state: State) -> None:
        if state != self._shown:
            if self._shown is None or state.status.stage != self._shown.status.stage:
                log.info("Stage: %s", state.status.stage)
                self._spare_the_collector(state.status.stage == "ready")
            self.state = self._shown = state
            try:
                if self._view:
                    self._view(state)
            except Exception:  # a closed terminal is no reason to drop the teammates
                log.exception("The state could not be shown")
        if state.settled:
            self._settled.set()

    def _spare_the_collector(self, ready: bool) -> None:
        """A full collection over transformers' objects would stall every stream for 0.1 s."""
        gc.unfreeze()
        if ready:
            if self._settled.is_set():  # what an earlier model left must not be frozen
                gc.collect()
            gc.freeze()


def _plan_tunnel(settings: Settings, secrets: Secrets) -> TimedTunnel | None:
    if tunnel := plan_tunnel(settings, secrets):
        return TimedTunnel(tunnel, settings.expires)
    if settings.expires:
        raise SettingsError(
            "--expires closes a tunnel, and there is none. Add --tunnel cloudflare, or drop it."
        )
    return None
