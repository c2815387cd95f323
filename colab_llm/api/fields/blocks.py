"""One choice's events as blocks that open, grow and close: Anthropic's and Responses' form."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

from colab_llm.generation import Event, Finish, Reasoning, ScoredToken, Text, ToolCallDelta


@dataclass
class Block:
    """A run of text, a run of thinking, or one tool call."""

    index: int
    first: Text | Reasoning | ToolCallDelta
    pieces: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Opened(NamedTuple):
    block: Block


class Grew(NamedTuple):
    block: Block
    piece: str
    logprobs: tuple[ScoredToken, ...]


class Closed(NamedTuple):
    block: Block
    cut_short: bool


async def in_blocks(
    events: AsyncIterator[Event],
) -> AsyncGenerator[Opened | Grew | Closed | Finish]:
    block, count = None, 0
    async for event in events:
        is_new_call = isinstance(event, ToolCallDelta) and event.name is not None
        if block and (is_new_call or type(event) is not type(block.first)):
            yield Closed(block, isinstance(event, Finish) and event.reason == "length")
            block = None
        if isinstance(event, Finish):
            yield event
            continue
        if block is None:
            block, count = Block(count, event), count + 1
            yield Opened(block)
        piece = event.arguments if isinstance(event, ToolCallDelta) else event.text
        logprobs = event.logprobs if isinstance(event, Text) else ()
        if piece or logprobs:
            block.pieces.append(piece)
            block.logprobs += logprobs
            yield Grew(block, piece, logprobs)
