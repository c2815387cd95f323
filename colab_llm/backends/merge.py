"""Several requests, or several streams of events, as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from colab_llm.backends.backlog import Backlog
from colab_llm.backends.base import Inference
from colab_llm.generation import Event, Request


async def merged(streams: Mapping[int, AsyncGenerator[Event]]) -> AsyncGenerator[Event]:
    """`streams` are by the number of their first choice. Each runs on, however slow the reader."""
    arrived: asyncio.Queue[Event | Exception | None] = asyncio.Queue()  # None ends a stream
    backlog = Backlog()

    async def forward(first: int, events: AsyncGenerator[Event]) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    moved = replace(event, choice=first + event.choice) if first else event
                    backlog.add(moved)
                    arrived.put_nowait(moved)
            arrived.put_nowait(None)
        except Exception as error:
            arrived.put_nowait(error)

    tasks = [asyncio.create_task(forward(*stream)) for stream in streams.items()]
    try:
        for _ in tasks:
            while (item := await arrived.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                backlog.remove(item)
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def generate_all(backend: Inference, requests: Sequence[Request]) -> AsyncGenerator[Event]:
    """Check every request, then run them side by side. Choices are numbered on through them."""
    streams = {}  # by the number of the first choice
    first_choice = 0
    for request in requests:
        streams[first_choice] = await backend.generate(request)
        first_choice += request.n
    return streams[0] if len(streams) == 1 else merged(streams)
