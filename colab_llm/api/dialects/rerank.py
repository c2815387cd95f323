"""POST /v1/rerank, in the shape that Cohere and Jina share."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, ConfigDict, Field

from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, JsonRoute, unsupported
from colab_llm.api.http.streaming import Json, JsonReply
from colab_llm.backends.base import EmbeddingInference, Scores
from colab_llm.errors import RequestError


def _as_text(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


_Document = Annotated[str, Field(max_length=limits.TOKENIZED_CHARACTERS), BeforeValidator(_as_text)]


class RerankRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "A pet", "documents": ["A car", "A cat"]}]}
    )

    model: str | None = None
    """Any name, or none, gets the reranker."""
    query: str = Field(min_length=1, max_length=limits.QUERY_CHARACTERS)
    documents: list[_Document] = Field(max_length=limits.EMBEDDED_TEXTS, fail_fast=True)
    """Each is a string, or an object with a `text`."""
    top_n: int | None = Field(None, ge=0)
    """Default, or 0: all."""
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1, le=limits.INT32)
    rank_fields: tuple[str, ...] = Field(("text",), fail_fast=True)
    """Only `text`."""

    def results(self, scores: list[float]) -> list[Json]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        return [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index in best
        ]


def routes(embedder: EmbeddingInference | None) -> APIRouter:
    router = APIRouter(tags=["Cohere and Jina"], route_class=JsonRoute)

    @router.post("/rerank", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/v1/rerank")
    async def rerank(body: RerankRequest) -> Response:
        """The documents by their relevance to the query, from the server's --rerank-model."""
        if embedder is None or not embedder.reranker:
            raise RequestError(
                "This server has no reranker. Its owner can start it with "
                "--rerank-model cross-encoder/ms-marco-MiniLM-L6-v2, or another.",
                "model",
            )
        if set(body.rank_fields) - {"text"}:
            raise unsupported("rank_fields", "fields other than text")

        async def work() -> AsyncGenerator[Scores]:
            yield await embedder.score(body.query, body.documents, body.max_tokens_per_doc)

        async def whole(results: AsyncIterator[Scores]) -> Json:
            scores, tokens = await anext(results)
            return {
                "id": str(uuid.uuid4()),
                "model": embedder.reranker,
                "results": body.results(scores),
                "usage": {"total_tokens": tokens},
                "meta": {"tokens": {"input_tokens": tokens}},
            }

        return JsonReply(work(), whole)

    return router
