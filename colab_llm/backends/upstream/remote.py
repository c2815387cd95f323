"""--upstream: servers that someone else runs."""

import asyncio
import time
from typing import NoReturn

from colab_llm.backends.upstream.client import base_url, connect
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.backends.upstream.peer import Ollama, Peer
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.concurrency import together
from colab_llm.errors import SettingsError
from colab_llm.settings import ModelSettings

PATIENCE_SECONDS = 20.0  # at the start, for a server that is not even loading
ASSUMED_CONTEXT = 4096


class Remotes:
    def __init__(self, settings: ModelSettings) -> None:
        self._urls = list(dict.fromkeys(map(base_url, settings.upstream)))
        self._key = settings.upstream_key.get_secret_value() if settings.upstream_key else None
        self._models: dict[str, str] = {}

    async def run(self, fleet: Fleet) -> None:
        await together(self._await_first(fleet), *(self._attend(fleet, url) for url in self._urls))

    async def _attend(self, fleet: Fleet, url: str) -> NoReturn:
        while True:
            async with connect(url, self._key) as link:
                await fleet.attend(url, link, lambda peer: self._describe(fleet, url, peer))

    def _describe(self, fleet: Fleet, url: str, peer: Peer) -> None:
        said = []
        if not peer.keeps_callers_apart:
            said.append("Its prefix cache is shared: speed may tell a teammate what another sent.")
        if not peer.context and not fleet.facts.context:
            said.append(
                f"Clients are told of {ASSUMED_CONTEXT} tokens of context: set --max-seq-len."
            )
        if isinstance(peer, Ollama):
            said.append("It cuts a prompt that is too long, and wraps raw text as a chat.")
        fleet.facts.notes[url] = " ".join(
            [f"{url}: {peer.kind}, --upstream-slots {peer.slots}.", *said]
        )
        self._models[url] = peer.model
        if len(names := set(self._models.values())) > 1:
            fleet.facts.notes["models"] = (
                f"The upstreams name different models: {', '.join(sorted(names))}. "
                "A request may go to any of them."
            )

    async def _await_first(self, fleet: Fleet) -> None:
        """Raises SettingsError if no server answers, or is about to."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._models:
            troubles = fleet.troubles
            statuses = [trouble.status for trouble in troubles.values()]
            if 503 in statuses:
                deadline = time.monotonic() + PATIENCE_SECONDS
            refused = all(status and status < 500 for status in statuses)
            if len(troubles) == len(self._urls) and (refused or time.monotonic() > deadline):
                raise SettingsError(" ".join(_advice(*each) for each in troubles.items()))
            await asyncio.sleep(0.05)


def _advice(url: str, trouble: UpstreamError) -> str:
    if trouble.status in (401, 403):
        return (
            f"{url} refuses our key (HTTP {trouble.status}). Set COLAB_LLM_UPSTREAM_KEY to its own."
        )
    if trouble.status == 404:
        return f"{url}/models was not found (HTTP 404). Give --upstream the URL before /models."
    check = "" if trouble.status == 400 else " Check that it runs, and that --upstream is its URL."
    return f"{url} {trouble.what}.{check}"
