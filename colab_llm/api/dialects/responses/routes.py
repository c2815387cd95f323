"""The routes under /v1/responses."""

from fastapi import APIRouter, HTTPException, Response

from colab_llm.api.dialects.responses.answer import ResponseAnswer
from colab_llm.api.dialects.responses.items import FORGOTTEN
from colab_llm.api.dialects.responses.request import ResponseRequest
from colab_llm.api.dialects.responses.store import Store, Stored
from colab_llm.api.http.bodies import JsonRoute, unsupported
from colab_llm.api.http.streaming import Json, JsonReply, SseReply
from colab_llm.backends.base import Inference
from colab_llm.chat.history import without_old_turns
from colab_llm.concurrency import on_thread
from colab_llm.errors import ContextLengthError


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)
    store = Store()

    @router.post("/v1/responses")
    async def create_response(body: ResponseRequest) -> Response:
        """OpenAI's response, or with `stream` its events."""
        model = backend.model.named(body.model)
        history = await on_thread(body.history, store)
        while True:
            request = await on_thread(body.request, history, model.sampling)
            try:
                events = await backend.generate(request)
                break
            except ContextLengthError:
                if body.truncation != "auto" or not (kept := without_old_turns(history.pieces)):
                    raise
                history = history._replace(pieces=kept)
        answer = ResponseAnswer(body, model.name, history, store)
        if body.stream:
            return SseReply(events, answer.stream, answer.failure)
        return JsonReply(events, answer.whole)

    @router.post("/v1/responses/input_tokens")
    async def count_input_tokens(body: ResponseRequest) -> Json:
        """The size of the prompt that this request makes."""
        chat = await on_thread(lambda: body.chat(body.history(store)))
        count = len(await backend.tokenize(chat))
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        """A stored response of this key's."""
        if stream:
            raise unsupported("stream", "streaming a stored response")
        return Response(stored(response_id).json, media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Json:
        """Forget a stored response. Later ones that followed it keep its turns."""
        stored(response_id)
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    def stored(response_id: str) -> Stored:
        if found := store.get(response_id):
            return found
        raise HTTPException(404, FORGOTTEN)

    return router
