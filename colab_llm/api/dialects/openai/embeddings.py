"""POST /v1/embeddings."""

import base64
import math
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, ConfigDict, Field

from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.http.streaming import Json, JsonReply
from colab_llm.backends.base import EmbeddingInference, Embeddings
from colab_llm.concurrency import on_thread
from colab_llm.errors import RequestError


def _as_texts(given: object) -> object:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "Token ids are of the client's tokenizer, and mean nothing to this model. Send text: "
            "in LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


class EmbeddingRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello!"]}]})

    model: str | None = None
    """Any name, or none, gets the embedding model."""
    input: Annotated[
        list[Annotated[str, Field(max_length=limits.TOKENIZED_CHARACTERS)]],
        Field(min_length=1, max_length=limits.EMBEDDED_TEXTS, fail_fast=True),
        BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keep this many first numbers of each vector, scaled up to its full length."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """As in vLLM: cut each text to this many tokens, or with -1 to all that the model takes."""

    def keep(self) -> int | None:
        return limits.INT32 if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens

    def entry(self, index: int, packed: bytes) -> Json:
        vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
        if self.dimensions:
            vector = _shortened(vector, self.dimensions)
        written: object = vector
        if self.encoding_format == "base64":
            written = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index, "embedding": written}


def _shortened(vector: list[float], size: int) -> list[float]:
    if size > len(vector):
        raise RequestError(
            f"dimensions: This model's vectors have {len(vector)}. Ask for no more.", "dimensions"
        )
    scale = math.hypot(*vector) / (math.hypot(*vector[:size]) or 1)
    return [value * scale for value in vector[:size]]


def routes(embedder: EmbeddingInference | None) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/v1/embeddings")
    async def create_embeddings(body: EmbeddingRequest) -> Response:
        """A vector for each text, from the server's --embedding-model."""
        if embedder is None:
            raise RequestError(
                "This server has no embedding model. Its owner can start it with "
                "--embedding-model sentence-transformers/all-MiniLM-L6-v2, or another.",
                "model",
            )

        async def work() -> AsyncGenerator[Embeddings]:
            yield await embedder.embed(body.input, body.keep())

        async def whole(results: AsyncIterator[Embeddings]) -> Json:
            vectors, tokens = await anext(results)
            data = await on_thread(list, map(body.entry, range(len(vectors)), vectors))
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "model": embedder.name, "data": data, "usage": usage}

        return JsonReply(work(), whole)

    return router
