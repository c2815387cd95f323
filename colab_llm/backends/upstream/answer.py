"""An upstream's chunks as events. A stream that ends before its finish reason is an error."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from colab_llm.backends.outgoing import Outgoing, new_call_id
from colab_llm.backends.upstream.chunks import CallPiece, ChunkChoice, Counts, StreamChunk
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.chat.stops import StopFilter
from colab_llm.chat.thinking import ThinkingSplitter
from colab_llm.errors import RequestError
from colab_llm.generation import (
    Chat,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCallDelta,
    Usage,
)

_ENDS = ("stop", "length", "tool_calls", "eos", "eos_token", "stop_sequence")


async def events_of(
    chunks: AsyncGenerator[Any], request: Request, stops_here: bool = False
) -> AsyncGenerator[Event]:
    """With `stops_here` the upstream knows nothing of the stop strings, and we hang up at one."""
    choices = [_Choice(index, request, stops_here) for index in range(request.n)]
    counts = Counts()
    async with aclosing(chunks):
        async for given in chunks:
            try:
                chunk = StreamChunk.model_validate(given)
                events = [e for each in chunk.choices or [] for e in choices[each.index].feed(each)]
            except (ValueError, IndexError):
                raise UpstreamError("sent a piece of an unknown form") from None
            counts = chunk.usage or counts
            for event in events:
                yield event
            if all(choice.is_cut for choice in choices):
                break
    if not all(choice.reason for choice in choices):
        raise UpstreamError("hung up before the answer was complete")
    # Several choices share one count, which goes to the first.
    made = 0 if request.max_tokens == 0 else counts.completion_tokens  # vLLM counts one
    for choice in choices:
        tokens, made = (choice.pieces, None) if made is None else (made, 0)
        thinking = min(tokens, counts.reasoning_tokens or choice.thoughts)
        usage = Usage(counts.prompt_tokens or 0, tokens, counts.cached_tokens or 0, thinking)
        yield choice.finish(usage)


class _Choice:
    def __init__(self, index: int, request: Request, stops_here: bool) -> None:
        self.reason: str | None = None
        self.is_cut = False  # it was ended here, while the upstream goes on
        self._stop_string: str | None = None
        self.pieces = self.thoughts = 0  # they stand in for counts that the upstream does not give
        self._index, self._request = index, request
        # An upstream with no reasoning parser leaves the thinking in the text.
        self._thinking = ThinkingSplitter(False) if isinstance(request.prompt, Chat) else None
        self._stops = StopFilter(request.stop if stops_here else ())
        self._written = 0
        self._out = Outgoing(index)
        self._has_scores = False
        self._call: CallPiece | None = None  # the first piece of the latest one
        self._calls = 0
        chat = request.prompt
        self._one_call = isinstance(chat, Chat) and (
            not chat.parallel_calls or isinstance(chat.tool_choice, Tool)
        )
        self._has_arguments = True

    def feed(self, piece: ChunkChoice) -> Iterator[Event]:
        if self.reason:
            return
        if piece.finish_reason and piece.finish_reason not in _ENDS:
            raise UpstreamError("gave the answer up")
        text, thought = piece.text or "", piece.reasoning or piece.thought or ""
        self.pieces += bool(text or thought or piece.calls)
        last = bool(piece.finish_reason)
        if self._thinking:
            inline, text = self._thinking.feed(text, last)
            thought += inline
        if thought:
            self.thoughts += 1
            yield Reasoning(self._index, thought)
        if piece.logprobs and self._request.logprobs is not None:
            self._out.scored.extend(piece.logprobs.scored(self._request.logprobs, self._written))
        if self._out.scored and not self._has_scores:
            self._has_scores = True
            if self._request.echo and self._out.scored[0].token.logprob is not None:
                raise _not_given("echo")  # a prompt's first token has none
        if not text and (thought or piece.calls):
            self._out.scored.clear()  # logprobs are the text's alone
        yield from self._send(text, last)
        for call in piece.calls or []:
            yield from () if self.is_cut else self._calling(call)
        if self._stops.stopped or self.is_cut:
            self.reason, self.is_cut = "stop", True
        elif last:
            yield from self._close_call()
            self.reason = piece.finish_reason
            self._stop_string = piece.stop if piece.stop in self._request.stop else None

    def finish(self, usage: Usage) -> Finish:
        if self._request.logprobs is not None and self._out.sent and not self._has_scores:
            raise _not_given("logprobs")
        reason: FinishReason = "tool_calls" if self._calls else "stop"
        reason = "length" if self.reason == "length" else reason
        chat = self._request.prompt
        if reason == "stop" and isinstance(chat, Chat) and chat.tool_choice not in ("auto", "none"):
            raise _not_given("tool_choice")
        return Finish(self._index, reason, usage, self._stops.found or self._stop_string)

    def _send(self, piece: str, last: bool) -> Iterator[Text]:
        text = self._stops.feed(piece, last)
        self._written += len(piece)
        nothing_held = self._written == self._out.sent + len(text)
        return self._out.send(text, everything=nothing_held and (last or bool(text)))

    def _calling(self, piece: CallPiece) -> Iterator[ToolCallDelta]:
        call, name, call_id = self._call, None, None
        # Some servers number every call 0.
        if piece.name and (
            not call or piece.index != call.index or piece.id not in (None, call.id)
        ):
            yield from self._close_call()
            if call and self._one_call:  # not every upstream keeps to it
                self.is_cut = True
                return
            self._call, self._has_arguments = piece, False
            self._calls += 1
            name, call_id = piece.name, piece.id or new_call_id()
        elif not call or piece.index != call.index:
            raise UpstreamError("sent a tool call out of order")
        self._has_arguments |= bool(piece.arguments)
        if name or piece.arguments:
            yield ToolCallDelta(self._index, self._calls - 1, piece.arguments or "", call_id, name)

    def _close_call(self) -> Iterator[ToolCallDelta]:
        if not self._has_arguments:
            yield ToolCallDelta(self._index, self._calls - 1, "{}")


def _not_given(name: str) -> RequestError:
    return RequestError(f"{name}: The upstream server did not honour it. Leave it out.", name)
