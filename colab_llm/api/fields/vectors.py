"""Texts to embed and their vectors, as OpenAI's and Ollama's routes share them."""

import math
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Annotated

from fastapi import Response
from pydantic import BeforeValidator, Field

from colab_llm.api.http import limits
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


Texts = Annotated[
    list[Annotated[str, Field(max_length=limits.TOKENIZED_CHARACTERS)]],
    Field(min_length=1, max_length=limits.EMBEDDED_TEXTS, fail_fast=True),
    BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
]


def unpacked(packed: bytes, dimensions: int | None = None, length: float = 0) -> list[float]:
    """The first `dimensions` numbers, scaled to `length`, or else to the whole vector's."""
    vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
    if not (dimensions or length):
        return vector
    if dimensions and dimensions > len(vector):
        raise RequestError(
            f"dimensions: This model's vectors have {len(vector)}. Ask for no more.", "dimensions"
        )
    kept = vector[: dimensions or None]
    scale = (length or math.hypot(*vector)) / (math.hypot(*kept) or 1)
    return [value * scale for value in kept]


def embedding_reply(
    embedder: EmbeddingInference | None,
    texts: Sequence[str],
    keep: int | None,
    render: Callable[[str, Embeddings], Json],
) -> Response:
    """`render` is given the model's name and the vectors, on a thread."""
    if embedder is None or not (name := embedder.name):
        raise RequestError(
            "This server has no embedding model. Its owner can start it with "
            "--embedding-model sentence-transformers/all-MiniLM-L6-v2, or another.",
            "model",
        )

    async def work() -> AsyncGenerator[Embeddings]:
        yield await embedder.embed(texts, keep)

    async def whole(results: AsyncIterator[Embeddings]) -> Json:
        return await on_thread(render, name, await anext(results))

    return JsonReply(work(), whole)
