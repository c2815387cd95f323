"""POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Response

from colab_llm.api.dialects.anthropic.answer import MessageAnswer
from colab_llm.api.dialects.anthropic.request import MessageInput, MessageRequest
from colab_llm.api.http.bodies import JsonRoute
from colab_llm.api.http.streaming import JsonReply, SseReply, named_sse
from colab_llm.backends.base import Inference
from colab_llm.concurrency import on_thread


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["Anthropic"], route_class=JsonRoute)

    @router.post("/v1/messages")
    async def create_message(body: MessageRequest) -> Response:
        """Anthropic's message, or with `stream` its events. Errors are in Anthropic's shape."""
        model = backend.model.named(body.model)
        events = await backend.generate(await on_thread(body.request, model.sampling))
        answer = MessageAnswer(model.name)
        if body.stream:
            return SseReply(events, answer.stream, named_sse)
        return JsonReply(events, answer.whole)

    @router.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessageInput) -> dict[str, int]:
        """The size of the prompt that these messages and tools make."""
        return {"input_tokens": len(await backend.tokenize(await on_thread(body.chat)))}

    return router
