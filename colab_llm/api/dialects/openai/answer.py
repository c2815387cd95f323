"""Events as OpenAI's chunks, or as its one reply. A route says only how to write a choice."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, NamedTuple

from starlette.responses import Response

from colab_llm.api.dialects.openai.fields import SharedFields
from colab_llm.api.http.streaming import Events, Json, JsonReply, SseReply, sse
from colab_llm.concurrency import on_thread
from colab_llm.generation import Event, Finish, Reasoning, ScoredToken, Text, ToolCallDelta


class ChoicePart(NamedTuple):
    """A whole choice, or the next piece of one."""

    text: str = ""
    reasoning: str = ""
    logprobs: Sequence[ScoredToken] = ()
    calls: Sequence[ToolCallDelta] = ()
    finish: Finish | None = None


class Answer:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: SharedFields, model: str) -> None:
        self._fields = fields
        self._finishes: list[Finish] = []
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def reply(self, events: Events) -> Response:
        if self._fields.stream:
            return SseReply(events, self._chunks, sse)
        return JsonReply(events, self._whole)

    def content(self, part: ChoicePart) -> Json:
        """What a choice holds besides its index. It may respell the finish reason."""
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        """The choices to stream ahead of the first event."""
        return ()

    async def _chunks(self, events: AsyncIterator[Event]) -> AsyncGenerator[str]:
        include_usage = self._fields.stream_options.include_usage
        head = {**self._head, "usage": None} if include_usage else self._head
        # It waits for the first event, so that a client's time to the first chunk means something.
        opening = "".join(sse({**head, "choices": [each]}) for each in self.opening())
        async for event in events:
            choice = self._choice(event.choice, self._part(event))
            yield opening + sse({**head, "choices": [choice]})
            opening = ""
        if include_usage:
            yield sse({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _whole(self, events: AsyncIterator[Event]) -> Json:
        parts = defaultdict(list)
        async for event in events:
            parts[event.choice].append(self._part(event))
        joined = (self._choice(index, _join(parts[index])) for index in sorted(parts))
        choices = await on_thread(list, joined)  # a scored batch has a million entries
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _part(self, event: Event) -> ChoicePart:
        if isinstance(event, Text):
            return ChoicePart(event.text, logprobs=event.logprobs)
        if isinstance(event, Reasoning):
            return ChoicePart(reasoning=event.text)
        if isinstance(event, ToolCallDelta):
            return ChoicePart(calls=[event])
        self._finishes.append(event)
        return ChoicePart(finish=event)

    def _choice(self, index: int, part: ChoicePart) -> Json:
        choice: Json = {"index": index, "finish_reason": part.finish and part.finish.reason}
        if part.finish and part.finish.stop_string:
            choice["stop_reason"] = part.finish.stop_string  # vLLM's name
        return choice | self.content(part)

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        prompts = [each.usage for each in self._finishes if each.choice % self._fields.n == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(each.usage.completion_tokens for each in self._finishes)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }


def _join(parts: Sequence[ChoicePart]) -> ChoicePart:
    calls = (piece for part in parts for piece in part.calls)
    return ChoicePart(
        "".join(part.text for part in parts),
        "".join(part.reasoning for part in parts),
        [scored for part in parts for scored in part.logprobs],
        [_whole_call(list(pieces)) for _, pieces in groupby(calls, lambda piece: piece.index)],
        parts[-1].finish,
    )


def _whole_call(pieces: Sequence[ToolCallDelta]) -> ToolCallDelta:
    return replace(pieces[0], arguments="".join(piece.arguments for piece in pieces))
