"""POST /v1/chat/completions."""

from collections.abc import Iterable

from fastapi import APIRouter, Response

from colab_llm.api.dialects.openai.answer import Answer, ChoicePart
from colab_llm.api.dialects.openai.chat_request import ChatRequest
from colab_llm.api.fields import logprobs
from colab_llm.api.http.bodies import JsonRoute
from colab_llm.api.http.streaming import Json
from colab_llm.backends.base import Inference
from colab_llm.concurrency import on_thread
from colab_llm.generation import ToolCallDelta


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        # For every choice and in order: the SDK's stream helper lists them as they first appear.
        delta = {"role": "assistant", "content": ""}
        for index in range(self._fields.n):
            yield {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def content(self, part: ChoicePart) -> Json:
        said = self._calls(part) if part.calls else {}
        if part.reasoning:
            said["reasoning_content"] = part.reasoning
        if part.text:
            said["content"] = part.text
        scores = None
        if part.logprobs:
            scores = {"content": list(map(logprobs.entry, part.logprobs)), "refusal": None}
        if self._fields.stream:
            return {"delta": said, "logprobs": scores}
        message = {"role": "assistant", "content": None if part.calls else "", **said}
        return {"message": message, "logprobs": scores}

    def _calls(self, part: ChoicePart) -> Json:
        return {"tool_calls": list(map(self._call, part.calls))}

    def _call(self, call: ToolCallDelta) -> Json:
        place = {"index": call.index} if self._fields.stream else {}
        opening = {"id": call.id, "type": "function"} if call.id else {}
        return {**place, **opening, "function": _function(call)}


class FunctionAnswer(ChatAnswer):
    """For a request with the older `functions`, which has at most one call."""

    def content(self, part: ChoicePart) -> Json:
        called = part.finish and part.finish.reason == "tool_calls"
        return super().content(part) | ({"finish_reason": "function_call"} if called else {})

    def _calls(self, part: ChoicePart) -> Json:
        return {"function_call": _function(part.calls[0])}


def _function(call: ToolCallDelta) -> Json:
    return {**({"name": call.name} if call.name else {}), "arguments": call.arguments}


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/chat/completions", include_in_schema=False)
    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatRequest) -> Response:
        """OpenAI's chat completion, or with `stream` its chunks as server-sent events."""
        model = backend.model.named(body.model)
        events = await backend.generate(await on_thread(body.request, model.sampling))
        answer = FunctionAnswer if body.functions else ChatAnswer
        return answer(body, model.name).reply(events)

    return router
