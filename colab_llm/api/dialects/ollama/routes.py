"""POST /api/chat and /api/generate."""

from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from colab_llm.api.dialects.ollama.answer import OllamaAnswer
from colab_llm.api.dialects.ollama.request import GenerateRequest, Generation, OllamaChatRequest
from colab_llm.api.http.bodies import JsonRoute
from colab_llm.backends.base import Inference
from colab_llm.chat.history import without_old_turns
from colab_llm.concurrency import on_thread
from colab_llm.errors import ContextLengthError
from colab_llm.generation import Chat


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["Ollama"], route_class=JsonRoute)

    @router.post("/api/chat")
    async def ollama_chat(body: OllamaChatRequest) -> Response:
        """The next message, as lines of JSON unless `stream` is false."""
        return await respond(body, is_chat=True)

    @router.post("/api/generate")
    async def ollama_generate(body: GenerateRequest) -> Response:
        """The answer to one prompt, as lines of JSON unless `stream` is false."""
        return await respond(body, is_chat=False)

    async def respond(body: Generation, is_chat: bool) -> Response:
        model = backend.model.named(body.model)
        answer = OllamaAnswer(body.model or model.name, is_chat)
        if (prompt := await on_thread(body.prompt_for_model)) is None:
            reason = "unload" if body.keep_alive in (0, "0", "0s") else "load"
            return JSONResponse(answer.without_text(reason))
        while True:
            try:
                events = await backend.generate(body.request(prompt, model))
                return answer.reply(events, body.stream)
            except ContextLengthError:
                if not (body.truncate and isinstance(prompt, Chat)):
                    raise
                if not (kept := without_old_turns(prompt.messages)):
                    raise
                prompt = replace(prompt, messages=kept)

    return router
