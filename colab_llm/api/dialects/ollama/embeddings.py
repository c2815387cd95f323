"""POST /api/embed, and the older /api/embeddings."""

import time

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from colab_llm.api.fields.vectors import Texts, embedding_reply, unpacked
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.http.streaming import Json
from colab_llm.backends.base import EmbeddingInference, Embeddings


class EmbedRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello!"]}]})

    input: Texts
    truncate: bool = True
    """Cut each text to what the model takes."""
    dimensions: int | None = Field(None, ge=0)


class PromptRequest(Body):
    prompt: str = Field(max_length=limits.TOKENIZED_CHARACTERS)


def routes(embedder: EmbeddingInference | None) -> APIRouter:
    router = APIRouter(tags=["Ollama"], route_class=JsonRoute)

    @router.post("/api/embed")
    async def ollama_embed(body: EmbedRequest) -> Response:
        """A vector of length 1 for each text, from the server's --embedding-model."""
        start = time.monotonic_ns()

        def render(name: str, result: Embeddings) -> Json:
            return {
                "model": name,
                "embeddings": [unpacked(each, body.dimensions, 1) for each in result.vectors],
                "total_duration": time.monotonic_ns() - start,
                "load_duration": 0,
                "prompt_eval_count": result.tokens,
            }

        return embedding_reply(
            embedder, body.input, limits.INT32 if body.truncate else None, render
        )

    @router.post("/api/embeddings", include_in_schema=False)
    async def ollama_embeddings(body: PromptRequest) -> Response:
        def render(_: str, result: Embeddings) -> Json:
            return {"embedding": unpacked(result.vectors[0])}

        return embedding_reply(embedder, [body.prompt], limits.INT32, render)

    return router
