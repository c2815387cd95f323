"""The model manager: resolves the backend, loads it, restarts it, and switches to another model."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from colab_llm.backends.base import Backend, ModelInfo, Status
from colab_llm.backends.media import ImageReader, as_text
from colab_llm.backends.resolve import list_model, open_backend, require_model, suggests_gguf
from colab_llm.concurrency import on_daemon_thread
from colab_llm.errors import BusyError, ColabLLMError, ModelError, NotReadyError, SettingsError
from colab_llm.generation import Chat, Event, Request
from colab_llm.memory import Memory
from colab_llm.processes.supervision import Outage, supervise
from colab_llm.settings import ModelSettings

log = logging.getLogger(__name__)

DRAIN_SECONDS = 60.0  # how long running answers may hold up a switch
_POLL_SECONDS = 0.05
# A switch keeps the options that describe the machine. All others go back to their defaults.
_KEPT = (
    *("device", "dtype", "kernels", "cache_tokens", "kv_cache", "speculate", "thinking"),
    *("engine", "replicas", "llama_server", "vllm", "log_file"),
    *("tensor_parallel_size", "pipeline_parallel_size", "ray_address"),
)


@dataclass
class _Switch:
    settings: ModelSettings
    backend: Backend
    drained_by: float | None  # the deadline for running answers, and None once they are over
    outcome: asyncio.Future[ColabLLMError | None] = field(default_factory=asyncio.Future)


class ModelManager:
    """To the API it is one backend that never goes away."""

    def __init__(
        self, settings: ModelSettings, hub_token: str | None, is_generating: Callable[[], bool]
    ) -> None:
        """Raises SettingsError for options that cannot go together."""
        self.settings = settings  # of the model that is served
        self.target: str | None = None  # the model being switched to
        self.failure: str | None = None  # why the last switch failed
        self._hub_token, self._is_generating = hub_token, is_generating
        self._backend = open_backend(settings, hub_token)
        self._running: asyncio.Task[None] | None = None
        self._has_served = False  # the present backend, which is then restarted whenever it fails
        self._outage: Outage | None = None
        self._switch: _Switch | None = None
        self._cancelled = False  # the switch to `target`
        self._images = ImageReader()

    @property
    def status(self) -> Status:
        status = self._backend.status
        outage = None if status.stage == "ready" else self._outage or status.outage
        notes = (*status.notes, *filter(None, [outage.details if outage else None, self.failure]))
        if switch := self._switch:
            if status.stage in ("ready", "failed", "stopped"):
                status = Status("switching")
            outage = _while_switching(switch)
        elif self._has_served and status.stage in ("failed", "stopped"):
            status = Status("restarting")
        return replace(status, notes=notes, outage=outage)

    @property
    def memory(self) -> Memory | None:
        return self._backend.memory

    @property
    def model(self) -> ModelInfo:
        return self._serving.model

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        if isinstance(request.prompt, Chat):
            request = replace(request, prompt=await self._as_model_takes(request.prompt))
        return await self._serving.generate(request)

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            prompt = await self._as_model_takes(prompt)
        return await self._serving.tokenize(prompt)

    async def _as_model_takes(self, chat: Chat) -> Chat:
        if self.model.sees:
            chat = await self._images.with_images(chat)
        return chat if self.model.sees else as_text(chat)  # it may have been switched meanwhile

    async def decode(self, tokens: Sequence[int]) -> str:
        return await self._serving.decode(tokens)

    @property
    def _serving(self) -> Backend:
        if (self._switch or self._outage) and (outage := self.status.outage):
            raise NotReadyError(f"{outage.summary} GET /health shows the progress.")
        return self._backend

    async def run(self) -> None:
        """Serve until cancelled. Raises ColabLLMError only if the first model never serves."""
        try:
            await self._load_first()
            while True:
                await self._until(lambda: self._switch)
                switch = self._switch
                assert switch
                failure = await self._carry_out(switch)
                self._switch = self.target = None
                switch.outcome.set_result(failure)
        finally:
            if self._switch:
                self._switch.outcome.cancel()
            await self._unload()

    def require_switchable(self) -> None:
        """Raises ColabLLMError if no switch can begin now."""
        if self.settings.upstream:
            raise SettingsError("With --upstream the model is the other server's. Change it there.")
        if self.target:
            raise BusyError("Another model is still loading. Wait for it, or cancel that switch.")
        if not (self._has_served or self._is_ready()):
            raise BusyError("A model is still loading. Change it once that has ended.")

    async def begin_switch(
        self, repo_id: str, revision: str | None, **options: Any
    ) -> asyncio.Future[ColabLLMError | None]:
        """Check the new model while the old one serves, and begin. Raises ColabLLMError.

        The future ends with None once the new model answers, or with why the old one stays.
        """
        self.require_switchable()
        self.failure, self._cancelled = None, False
        try:
            settings = self._settings_for(repo_id, revision, options)
            self.target = settings.repo_id
            backend = await on_daemon_thread(self._checked_backend, settings)
        except Exception as error:
            failure, self.target = self._not_switched(error), None
            raise failure from None
        log.info("Changing the model to %s.", self.target)
        self._switch = _Switch(settings, backend, time.monotonic() + DRAIN_SECONDS)
        return self._switch.outcome

    def cancel_switch(self) -> None:
        """Keep the old model, or load it again. With no switch under way, it does nothing."""
        self._cancelled = self.target is not None

    async def _load_first(self) -> None:
        settings = self.settings
        if settings.upstream or settings.engine == "vllm" or not settings.repo_id:
            await self._load(self._backend)
            return
        # Our engine takes seconds to import torch, so it starts while the repo is being listed.
        if head_start := not suggests_gguf(settings):
            await self._load(self._backend)
        try:
            listing = await on_daemon_thread(list_model, settings, self._hub_token)
        except ModelError:
            if not head_start:
                raise
            return  # the engine lists the repo too, and says what is wrong with it
        if listing.is_gguf or not head_start:
            backend = await asyncio.to_thread(open_backend, settings, self._hub_token, listing)
            await self._load(backend)

    async def _carry_out(self, switch: _Switch) -> ColabLLMError | None:
        """One GPU holds one model, so the old one goes before the new one loads."""
        deadline, old = switch.drained_by or 0, self._backend
        await self._until(
            lambda: self._cancelled or not self._is_generating() or time.monotonic() > deadline
        )
        switch.drained_by = None
        try:
            self._raise_if_cancelled()
            await self._load(switch.backend)
            await self._until(lambda: self._cancelled or self._is_ready())
            self._raise_if_cancelled()
        except Exception as error:
            failure = self._not_switched(error)
            if self._backend is not old:
                await self._load(old, has_served=True)
                await self._until(lambda: self._is_ready() or self._outage)
            return failure
        self.settings = switch.settings
        return None

    def _raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise ModelError("The switch was cancelled.")

    async def _load(self, backend: Backend, has_served: bool = False) -> None:
        await self._unload()
        self._backend, self._has_served, self._outage = backend, has_served, None
        supervised = supervise("The model", backend.run, lambda: self._has_served, self._report)
        self._running = asyncio.create_task(supervised)

    async def _unload(self) -> None:
        """Returns once its memory is free. A second cancellation would cut its clean-up short."""
        if running := self._running:
            if not running.cancelling():
                running.cancel()
            await asyncio.wait([running])
            if not running.cancelled():
                running.exception()  # of no more interest

    async def _until(self, condition: Callable[[], object]) -> None:
        """Raises the error of a backend that fails before it has served."""
        assert self._running
        while True:
            if self._is_ready():
                self._has_served, self._outage = True, None
            if condition():
                return
            await asyncio.wait([self._running], timeout=_POLL_SECONDS)
            if self._running.done():
                self._running.result()

    def _is_ready(self) -> bool:
        return self._backend.status.stage == "ready"

    def _report(self, outage: Outage) -> None:
        self._outage = outage

    def _not_switched(self, error: Exception) -> ModelError:
        expected = isinstance(error, ColabLLMError)
        cause = str(error) if expected else f"See {self.settings.log_file}."
        self.failure = f"The model was not changed. {cause}"
        log.error("%s", self.failure, exc_info=not expected)
        return ModelError(self.failure)

    def _checked_backend(self, settings: ModelSettings) -> Backend:
        listing = list_model(settings, self._hub_token)
        require_model(listing, settings)
        return open_backend(settings, self._hub_token, listing)

    def _settings_for(
        self, repo_id: str, revision: str | None, options: dict[str, Any]
    ) -> ModelSettings:
        kept = {name: getattr(self.settings, name) for name in _KEPT}
        if self.settings.replicas > 1 or self.settings.engine == "vllm":  # else it was llama.cpp's
            kept["upstream_slots"] = self.settings.upstream_slots
        settings = ModelSettings.parse(repo_id=repo_id, revision=revision, **kept | options)
        if not settings.repo_id:
            raise SettingsError("Name the new model, such as Qwen/Qwen3-8B-AWQ.")
        return settings


def _while_switching(switch: _Switch) -> Outage:
    summary = "The model is being changed."
    if switch.drained_by:
        seconds = max(0, math.ceil(switch.drained_by - time.monotonic()))
        summary += f" Running answers have up to {seconds} s to finish."
    return Outage(summary, summary)
