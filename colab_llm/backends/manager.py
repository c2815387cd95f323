"""Changes the model behind a running server. One GPU holds one model, so the old one goes first."""

import asyncio
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from colab_llm.backends.base import Backend, Status
from colab_llm.backends.resolve import open_backend
from colab_llm.backends.wrapper import BackendWrapper
from colab_llm.errors import (
    BusyError,
    ColabLLMError,
    ModelError,
    NotReadyError,
    RequestError,
    SettingsError,
)
from colab_llm.settings import Settings

log = logging.getLogger(__name__)

# The options that describe the machine. All others go back to their defaults, new ones included.
_KEPT = (
    "device",
    "dtype",
    "kernels",
    "cache_tokens",
    "kv_cache",
    "speculate",
    "thinking",
    "engine",
    "replicas",
    "llama_server",
    "vllm",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "ray_address",
    "log_file",
)
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w./+-]{0,254}", re.ASCII)
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Change:
    settings: Settings
    backend: Backend
    leaving: Backend
    outcome: asyncio.Future[ColabLLMError | None]


class ModelManager(BackendWrapper):
    def __init__(
        self, settings: Settings, hub_token: str | None, is_generating: Callable[[], bool]
    ) -> None:
        super().__init__(open_backend(settings, hub_token))
        self.settings = settings  # of the model that is served
        self._hub_token, self._is_generating = hub_token, is_generating
        self._change: _Change | None = None
        self.target: str | None = None  # the model being changed to
        self.failure: str | None = None  # why the last change failed

    @property
    def status(self) -> Status:
        status = self._backend.status
        if self._change and status.stage in ("ready", "failed", "stopped"):
            loaded = status.stage == "ready" and self._backend is not self._change.leaving
            status = Status("warming up" if loaded else "starting", notes=status.notes)
        return replace(status, notes=(*status.notes, self.failure)) if self.failure else status

    @property
    def _serving(self) -> Backend:
        if self._change:
            raise NotReadyError("The model is being changed. GET /health shows the progress.")
        return self._backend

    def require_idle(self) -> None:
        """Raises ColabLLMError if no change can begin now."""
        if self.settings.upstream:
            raise SettingsError("With --upstream the model is the other server's. Change it there.")
        if self.target or not self._is_ready():
            raise BusyError("A model is still loading. Change it once that has ended.")

    async def begin(
        self, repo_id: str, revision: str | None
    ) -> asyncio.Future[ColabLLMError | None]:
        """Check that the model exists, and start the change. Raises ColabLLMError.

        The future ends when a model answers again: with None, or with why it is the old one.
        """
        self.require_idle()
        self.failure = None
        try:
            settings = self._settings_for(repo_id, revision)
            self.target = settings.repo_id
            backend = open_backend(settings, self._hub_token)
            await asyncio.to_thread(_require_repo, settings, self._hub_token)
        except Exception as error:
            failure, self.target = self._report(error), None
            raise failure from None
        log.info("Changing the model to %s.", self.target)
        self._change = _Change(settings, backend, self._backend, asyncio.Future())
        return self._change.outcome

    async def run(self) -> None:
        serving = asyncio.create_task(self._backend.run())
        try:
            while True:
                await _until(lambda: self._change and not self._is_generating(), serving)
                change, failure = self._change, None
                assert change
                await _end(serving)
                serving = self._start(change.backend)
                try:
                    await _until(self._is_ready, serving)
                    self.settings = change.settings
                except Exception as error:
                    failure = self._report(error)
                    serving = self._start(open_backend(self.settings, self._hub_token))
                    await _until(self._is_ready, serving)
                self._change = self.target = None
                change.outcome.set_result(failure)
        finally:
            if self._change:
                self._change.outcome.cancel()
            await _end(serving)

    def _start(self, backend: Backend) -> asyncio.Task[None]:
        self._backend = backend
        return asyncio.create_task(backend.run())

    def _is_ready(self) -> bool:
        return self._backend.status.stage == "ready"

    def _report(self, error: Exception) -> ModelError:
        expected = isinstance(error, ColabLLMError)
        cause = str(error) if expected else f"See {self.settings.log_file}."
        self.failure = f"The model was not changed. {cause}"
        log.error("%s", self.failure, exc_info=not expected)
        return ModelError(self.failure)

    def _settings_for(self, repo_id: str, revision: str | None) -> Settings:
        named = _WithoutEnvironment.parse(repo_id=repo_id, revision=revision)
        if not named.repo_id:
            raise SettingsError("Name the new model, such as Qwen/Qwen3-8B-AWQ.")
        kept = {name: getattr(self.settings, name) for name in _KEPT}
        if self.settings.replicas > 1 or self.settings.engine == "vllm":  # else it was llama.cpp's
            kept["upstream_slots"] = self.settings.upstream_slots
        model = named.model_dump(include={"repo_id", "revision", "model_file"})
        return Settings.model_construct(**model, **kept)


class _WithoutEnvironment(Settings):
    """COLAB_LLM_REVISION is about the first model."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return (sources["init_settings"],)


def require_hub_id(repo_id: str, revision: str | None) -> None:
    """For a name from the network, which must not reach this machine's files."""
    if not _HUB_ID.fullmatch(repo_id) or ".." in repo_id:
        raise RequestError(
            "repo_id: give a Hub id such as Qwen/Qwen3-8B-AWQ, and no URL or folder.", "repo_id"
        )
    if Path(repo_id).exists():
        raise RequestError(
            "repo_id: that is a path on the server, and over HTTP a model comes from the Hub. "
            "The handle's switch_model() takes a folder.",
            "repo_id",
        )
    if revision and (not _REVISION.fullmatch(revision) or ".." in revision):
        raise RequestError("revision: give a branch, a tag or a commit.", "revision")


def _require_repo(settings: Settings, hub_token: str | None) -> None:
    from colab_llm.hub.listing import locate  # the Hub's client is slow to import

    if not Path(repo_id := str(settings.repo_id)).expanduser().is_file():  # a GGUF one
        locate(repo_id, settings.revision, hub_token)


async def _until(condition: Callable[[], object], serving: asyncio.Task[None]) -> None:
    """Raises what `serving` raises meanwhile."""
    while not condition():
        await asyncio.wait([serving], timeout=_POLL_SECONDS)
        if serving.done():
            serving.result()
            raise ModelError("Its engine ended by itself.")


async def _end(serving: asyncio.Task[None]) -> None:
    """Returns once its memory is free. A second cancellation would cut its clean-up short."""
    if not serving.cancelling():
        serving.cancel()
    await asyncio.wait([serving])
