"""Events as Anthropic's stream, or as its one message."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator

from colab_llm.api.fields.blocks import Block, Closed, Grew, Opened, in_blocks
from colab_llm.api.fields.schemas import object_in
from colab_llm.api.http.streaming import Json, named_sse
from colab_llm.chat.calls.parser import MALFORMED
from colab_llm.generation import Event, Finish, Reasoning, Text, ToolCallDelta, Usage

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCallDelta: ("input_json_delta", "partial_json"),
}


class MessageAnswer:
    def __init__(self, model: str) -> None:
        self._empty: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(0, 0)),
        }

    async def stream(self, events: AsyncIterator[Event]) -> AsyncGenerator[str]:
        yield named_sse({"type": "message_start", "message": self._empty})
        async for step in in_blocks(events):
            yield named_sse(_event(step))
        yield named_sse({"type": "message_stop"})

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        content, ending = [], {}
        async for step in in_blocks(events):
            if isinstance(step, Closed):
                content.append(_content(step.block))
            elif isinstance(step, Finish):
                ending = {**_stop(step), "usage": _usage(step.usage)}
        return {**self._empty, "content": content, **ending}


def _event(step: Opened | Grew | Closed | Finish) -> Json:
    match step:
        case Opened(block):
            content = _content(block)
            return {"type": "content_block_start", "index": block.index, "content_block": content}
        case Grew(block, piece):
            kind, name = _DELTAS[type(block.first)]
            delta = {"type": kind, name: piece}
            return {"type": "content_block_delta", "index": block.index, "delta": delta}
        case Closed(block):
            return {"type": "content_block_stop", "index": block.index}
        case Finish():
            return {"type": "message_delta", "delta": _stop(step), "usage": _usage(step.usage)}


def _content(block: Block) -> Json:
    match block.first:
        case Text():
            return {"type": "text", "text": block.text}
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case ToolCallDelta(id=call_id, name=name):
            fields = object_in(block.text)
            if not fields and MALFORMED in block.text:  # it must not pass for a call with no input
                fields = {"INVALID_JSON": block.text}
            return {"type": "tool_use", "id": call_id, "name": name, "input": fields}


def _stop(finish: Finish) -> Json:
    reason = "stop_sequence" if finish.stop_string else _REASONS[finish.reason]
    return {"stop_reason": reason, "stop_sequence": finish.stop_string}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
