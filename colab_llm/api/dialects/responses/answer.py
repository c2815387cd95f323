"""Events as a response's stream, whose last event holds the whole response."""

import itertools
import pickle
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from colab_llm.api.dialects.responses.items import Item, item_id
from colab_llm.api.dialects.responses.request import History, ResponseRequest
from colab_llm.api.dialects.responses.store import Store, Stored
from colab_llm.api.fields import logprobs
from colab_llm.api.fields.blocks import Block, Closed, Grew, Opened, in_blocks
from colab_llm.api.http.streaming import Json, dumps, named_sse
from colab_llm.generation import Event, Finish, Reasoning, Text, ToolCallDelta, Usage

_ECHOED = {
    *("instructions", "previous_response_id", "store", "metadata", "truncation", "background"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
    *("max_output_tokens", "temperature", "top_p", "top_logprobs"),
}
# How an item's id starts, and the name of its text's events.
_KINDS = {
    Text: ("msg", "output_text"),
    Reasoning: ("rs", "reasoning_text"),
    ToolCallDelta: ("fc", "function_call_arguments"),
}


class ResponseAnswer:
    def __init__(self, body: ResponseRequest, model: str, history: History, store: Store) -> None:
        self._body, self._history, self._store = body, history, store
        self._id = f"resp_{uuid.uuid4().hex}"
        self._numbers = itertools.count()
        self._offers = {offer.tool.name: offer for offer in history.offered}
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **body.model_dump(include=_ECHOED, by_alias=True),
        }

    async def stream(self, events: AsyncIterator[Event]) -> AsyncGenerator[str]:
        for kind in ("created", "in_progress"):
            yield self._numbered(_event(kind, response=self._response))
        async for event in self._events(events):
            yield self._numbered(event)

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for _ in self._events(events):
            pass
        return self._response

    def failure(self, reply: Json) -> str:
        """Both events, as from OpenAI: its SDK raises on the first, and agents read the second."""
        error = reply["error"]
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": error["message"]}
        first = self._numbered({**error, "type": "error", "error": error})
        return first + self._numbered(_event("failed", response=self._response))

    def _numbered(self, event: Json) -> str:
        return named_sse({**event, "sequence_number": next(self._numbers)})

    async def _events(self, events: AsyncIterator[Event]) -> AsyncGenerator[Json]:
        async for step in in_blocks(events):
            if isinstance(step, Finish):
                self._finish(step)
                yield _event(self._response["status"], response=self._response)
            else:
                for event in self._about_item(step):
                    yield event

    def _about_item(self, step: Opened | Grew | Closed) -> Iterator[Json]:
        block = step.block
        prefix, kind = _KINDS[type(block.first)]
        name, has_part = (
            item_id(prefix, self._id, block.index),
            type(block.first) is not ToolCallDelta,
        )
        where: Json = {"output_index": block.index}
        within = {**where, "item_id": name, **({"content_index": 0} if has_part else {})}
        match step:
            case Opened():
                item = self._item(block, name, "in_progress", [])
                yield _event("output_item.added", **where, item=item)
                if has_part:
                    yield _event("content_part.added", **within, part=_part(block))
            case Grew(_, piece, scores) if not self._comes_whole(block.first):
                if type(block.first) is Text:
                    within["logprobs"] = list(map(logprobs.entry, scores))
                yield _event(f"{kind}.delta", **within, delta=piece)
            case Closed(_, cut_short):
                part = _part(block)
                item = self._item(block, name, "incomplete" if cut_short else "completed", [part])
                if has_part:
                    said = {key: part[key] for key in ("text", "logprobs") if key in part}
                    yield _event(f"{kind}.done", **within, **said)
                    yield _event("content_part.done", **within, part=part)
                elif item["type"] == "function_call":
                    yield _event(f"{kind}.done", **within, name=item["name"], arguments=block.text)
                elif item["type"] == "custom_tool_call":
                    yield _event("custom_tool_call_input.delta", **within, delta=item["input"])
                    yield _event("custom_tool_call_input.done", **within, input=item["input"])
                self._response["output"].append(item)
                yield _event("output_item.done", **where, item=item)

    def _item(self, block: Block, name: str, status: str, parts: list[Json]) -> Json:
        item = {"id": name, "status": status}
        match block.first:
            case Text():
                return {**item, "type": "message", "role": "assistant", "content": parts}
            case Reasoning():
                return {**item, "type": "reasoning", "summary": [], "content": parts}
            case ToolCallDelta(id=call_id, name=tool):
                call = {"type": "function_call", "name": tool, "arguments": block.text}
                if offer := self._offers.get(tool or ""):
                    call = offer.call(block.text, is_whole=status == "completed")
                return {**item, "call_id": call_id, **call}

    def _comes_whole(self, first: Text | Reasoning | ToolCallDelta) -> bool:
        offer = self._offers.get(first.name or "") if isinstance(first, ToolCallDelta) else None
        return offer is not None and offer.given.type != "function"

    def _finish(self, finish: Finish) -> None:
        cut_short = finish.reason == "length"
        self._response |= {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "usage": _usage(finish.usage),
        }
        if self._body.store:
            items = map(Item.model_validate, self._response["output"])
            output = tuple(item.piece(self._store, "output") for item in items)
            asked, added = self._history.pieces, pickle.dumps(self._history.added)
            self._store.put(self._id, Stored(dumps(self._response), asked, output, added))


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _part(block: Block) -> Json:
    if not isinstance(block.first, Text):
        return {"type": "reasoning_text", "text": block.text}
    scores = list(map(logprobs.entry, block.logprobs))
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
