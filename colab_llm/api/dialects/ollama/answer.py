"""An answer in Ollama's shape: one JSON object, or one on each line."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from fastapi import Response

from colab_llm.api.fields import logprobs
from colab_llm.api.fields.blocks import Closed, Grew, in_blocks
from colab_llm.api.fields.schemas import object_in
from colab_llm.api.http.streaming import Events, Json, JsonLinesReply, JsonReply, json_line
from colab_llm.generation import Event, Finish, Reasoning, ScoredToken, Text, ToolCallDelta


class OllamaAnswer:
    def __init__(self, model: str, is_chat: bool) -> None:
        self._model, self._is_chat = model, is_chat
        self._start = time.monotonic_ns()
        self._first_token = 0

    def reply(self, events: Events, stream: bool) -> Response:
        timed = self._timed(events)
        return JsonLinesReply(timed, self._lines) if stream else JsonReply(timed, self._whole)

    def without_text(self, reason: str) -> Json:
        return self._piece() | {"done": True, "done_reason": reason}

    async def _timed(self, events: Events) -> Events:
        async with aclosing(events):
            async for event in events:
                self._first_token = self._first_token or time.monotonic_ns()
                yield event

    async def _lines(self, events: AsyncIterator[Event]) -> AsyncGenerator[str]:
        """A tool call goes out whole, and not at all if it was cut short."""
        async for step in in_blocks(events):
            match step:
                case Grew(block, piece, scores) if isinstance(block.first, Text):
                    yield json_line(self._piece(text=piece, scores=scores))
                case Grew(block, piece) if isinstance(block.first, Reasoning):
                    yield json_line(self._piece(thinking=piece))
                case Closed() if call := _call(step):
                    yield json_line(self._piece(calls=[call]))
                case Finish():
                    yield json_line(self._piece() | self._ending(step))

    async def _whole(self, events: AsyncIterator[Event]) -> Json:
        *steps, finish = [step async for step in in_blocks(events) if not isinstance(step, Grew)]
        assert isinstance(finish, Finish)
        closed = [step for step in steps if isinstance(step, Closed)]
        blocks = [step.block for step in closed]
        return self._piece(
            "".join(block.text for block in blocks if isinstance(block.first, Text)),
            "".join(block.text for block in blocks if isinstance(block.first, Reasoning)),
            list(filter(None, map(_call, closed))),
            [score for block in blocks for score in block.logprobs],
        ) | self._ending(finish)

    def _piece(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[Json] = (),
        scores: Sequence[ScoredToken] = (),
    ) -> Json:
        said: Json = {"thinking": thinking} if thinking else {}
        said |= {"tool_calls": calls} if calls else {}
        if self._is_chat:
            said = {"message": {"role": "assistant", "content": text, **said}}
        else:
            said["response"] = text
        if scores:
            said["logprobs"] = list(map(logprobs.entry, scores))
        return {"model": self._model, "created_at": timestamp(time.time()), **said, "done": False}

    def _ending(self, finish: Finish) -> Json:
        now = time.monotonic_ns()
        return {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": now - self._start,
            "load_duration": 0,
            "prompt_eval_count": finish.usage.prompt_tokens,
            "prompt_eval_duration": self._first_token - self._start,
            "eval_count": finish.usage.completion_tokens,
            "eval_duration": now - self._first_token,
        }


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _call(closed: Closed) -> Json | None:
    if closed.cut_short or not isinstance(call := closed.block.first, ToolCallDelta):
        return None
    arguments = object_in(closed.block.text)
    return {
        "id": call.id,
        "function": {"index": call.index, "name": call.name, "arguments": arguments},
    }
