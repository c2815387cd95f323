"""The backend whose answers come from other servers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import TypeVar

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.backends.best_of import best_of
from colab_llm.backends.media import as_text
from colab_llm.backends.merge import merged
from colab_llm.backends.upstream.fitting import fit, tokenize_chat
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.backends.upstream.formatting import Formatting, without_first_space
from colab_llm.backends.upstream.peer import Peer
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.backends.upstream.remote import ASSUMED_CONTEXT
from colab_llm.backends.upstream.slots import no_upstream
from colab_llm.chat import formats
from colab_llm.concurrency import CALLER, FairSemaphore
from colab_llm.errors import BusyError, ColabLLMError, ContextLengthError, RequestError
from colab_llm.generation import Chat, Event, Finish, Request, Sampling, Text, Usage
from colab_llm.memory import Memory
from colab_llm.settings import ModelSettings

T = TypeVar("T")
Supply = Callable[[Fleet], Awaitable[None]]  # keeps the fleet in servers until it is cancelled


class UpstreamBackend:
    memory: Memory | None = None

    def __init__(self, settings: ModelSettings, supply: Supply) -> None:
        formats.check_raw_option(settings.raw_prompt_format)
        self._settings, self._supply = settings, supply
        self._fleet = Fleet(settings)
        self._created = int(time.time())
        self._end: Status | None = None
        # One key's many prompts must not all be ahead of another's to be tokenized.
        self._tokenizing = FairSemaphore(64, per_key=8)

    @property
    def status(self) -> Status:
        facts, peers = self._fleet.facts, self._fleet.turns.peers
        notes = tuple(facts.notes.values())
        if not peers:
            return replace(self._end or facts.status, notes=notes)
        for name, trouble in self._fleet.troubles.items():
            notes += (
                f"{name} is {'not ready yet' if trouble.status == 503 else 'not answering'}.",
            )
        return Status("ready", 1, min(peer.path or peer.kind for peer in peers), notes)

    @property
    def model(self) -> ModelInfo:
        facts, peers = self._fleet.facts, self._peers()
        first = min(peers, key=lambda peer: peer.link.base)
        lacks = frozenset(name for peer in peers for name in peer.lacks if hasattr(Sampling, name))
        neutral = {name: getattr(Sampling(), name) for name in lacks}
        sampling = replace(facts.sampling or first.sampling, **neutral)
        name, context = facts.name or first.model, self._context() or ASSUMED_CONTEXT
        sees = self._settings.images and not facts.chat_format
        sees = sees and all(peer.sees is not False for peer in peers)
        device = facts.device or "upstream server"
        return ModelInfo(name, device, context, sampling, self._created, lacks, sees)

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        if request.best_of:
            return await best_of(self.generate, request)
        given, request = request.prompt, self._formatted(request)
        for peer in self._peers():
            peer.check(request)
        async with self._tokenizing.turn(request.caller):
            request, count = await self._ask(lambda peer: fit(peer, request, self._context()))
        echo = None
        if request.echo and request.logprobs is None:
            prompt, request = request.prompt, replace(request, echo=False)
            echo = await self.decode(prompt) if isinstance(prompt, tuple) else str(prompt)
        # A request for each choice, so that each takes its own turn and has its own usage.
        each = [request] if request.beams > 1 else [_choice(request, n) for n in range(request.n)]
        events = merged({n: self._answer(one, echo, count) for n, one in enumerate(each)})
        is_new_turn = isinstance(given, Chat) and not given.continues
        sent_as_text = not isinstance(request.prompt, Chat)
        return without_first_space(events) if is_new_turn and sent_as_text else events

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        given = self._formatted(Request(prompt, prompt_format="none")).prompt
        async with self._tokenizing.turn(CALLER.get()):
            if isinstance(given, Chat):
                return (await self._ask(lambda peer: tokenize_chat(peer, given)))[1]
            return await self._ask(lambda peer: peer.tokenize(str(given)))

    async def decode(self, tokens: Sequence[int]) -> str:
        async with self._tokenizing.turn(CALLER.get()):
            return await self._ask(lambda peer: peer.decode(tokens))

    async def run(self) -> None:
        self._end, self._fleet.has_served = None, False
        try:
            if name := self._settings.prompt_format:
                self._fleet.facts.chat_format = formats.from_option(name)
            await self._supply(self._fleet)
        except ColabLLMError:
            self._end = Status("failed")
            raise
        except asyncio.CancelledError:
            self._end = Status("stopped")
            raise

    def _peers(self) -> list[Peer]:
        if not (peers := self._fleet.turns.peers):
            raise no_upstream()
        return peers

    def _context(self) -> int | None:
        limits = [self._fleet.facts.context, *(peer.context for peer in self._peers())]
        return min(filter(None, limits), default=None)

    def _formatted(self, request: Request) -> Request:
        facts, settings = self._fleet.facts, self._settings
        formatting = Formatting(facts.chat_format, facts.has_template, settings.raw_prompt_format)
        request = formatting.apply(request)
        chat = request.prompt
        if isinstance(chat, Chat) and chat.thinking is None and settings.thinking:
            return replace(request, prompt=replace(chat, thinking=not chat.continues))
        return request

    async def _ask(self, question: Callable[[Peer], Awaitable[T]]) -> T:
        """The first answer of any server. A lone one is asked twice: a connection may go stale."""
        peers = self._peers()
        *earlier, last = peers if len(peers) > 1 else peers * 2
        for peer in earlier:
            try:
                return await question(peer)
            except (UpstreamError, BusyError):
                self._fleet.report(peer)
        return await question(last)

    async def _answer(
        self, request: Request, echo: str | None, count: int
    ) -> AsyncGenerator[Event]:
        if echo:
            for choice in range(request.n):
                yield Text(choice, echo)
        if request.max_tokens == 0 and not request.echo:
            for choice in range(request.n):
                yield Finish(choice, "length", Usage(count, 0))
            return
        turns, tried = self._fleet.turns, list[Peer]()
        while True:
            async with turns.turn(request, tried) as turn:
                peer, begun = turn.granted.result(), False
                peer.check(request)  # it may have come since, and be of another kind
                try:
                    async with aclosing(peer.answer(request)) as events:
                        async for event in events:
                            if not begun:
                                begun = True
                                turns.begun(turn)
                            yield event if peer.keeps_callers_apart else _without_cache_hits(event)
                    return
                except RequestError as refusal:
                    if begun or peer.sees is not None:
                        raise
                    request = _without_images(request, refusal)
                except (UpstreamError, BusyError) as error:
                    self._fleet.report(peer)
                    tried.append(peer)
                    # A lone server that gave no status may only have closed an idle connection.
                    no_status = isinstance(error, UpstreamError) and not error.status
                    may_retry = (no_status and len(tried) == 1) or set(turns.peers) - set(tried)
                    if begun or not may_retry:
                        raise


def _without_images(request: Request, refusal: RequestError) -> Request:
    """For a second try at a server that may not see. Raises `refusal` where that cannot help."""
    if isinstance(chat := request.prompt, Chat) and chat.has_images:
        with suppress(RequestError):  # the question itself has an image
            if not isinstance(refusal, ContextLengthError):
                return replace(request, prompt=as_text(chat))
    raise refusal


def _without_cache_hits(event: Event) -> Event:
    """In a shared cache, their count would tell how much of a guess another key has sent."""
    if not isinstance(event, Finish):
        return event
    return replace(event, usage=replace(event.usage, cached_tokens=0))


def _choice(request: Request, number: int) -> Request:
    seed = request.sampling.seed
    if seed is not None and number:
        seed = hash((seed, number)) % 2**31
    return replace(request, n=1, sampling=replace(request.sampling, seed=seed))
