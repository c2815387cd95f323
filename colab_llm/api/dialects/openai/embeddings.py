"""POST /v1/embeddings."""

import base64
import struct
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from colab_llm.api.fields.vectors import Texts, embedding_reply, unpacked
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.http.streaming import Json
from colab_llm.backends.base import EmbeddingInference, Embeddings


class EmbeddingRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello!"]}]})

    model: str | None = None
    """Any name, or none, gets the embedding model."""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keep this many first numbers of each vector, scaled up to its full length."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """As in vLLM: cut each text to this many tokens, or with -1 to all that the model takes."""

    def keep(self) -> int | None:
        return limits.INT32 if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens

    def answer(self, name: str, result: Embeddings) -> Json:
        data = [self._entry(index, packed) for index, packed in enumerate(result.vectors)]
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return {"object": "list", "model": name, "data": data, "usage": usage}

    def _entry(self, index: int, packed: bytes) -> Json:
        vector = unpacked(packed, self.dimensions)
        written: object = vector
        if self.encoding_format == "base64":
            written = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index, "embedding": written}


def routes(embedder: EmbeddingInference | None) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/v1/embeddings")
    async def create_embeddings(body: EmbeddingRequest) -> Response:
        """A vector for each text, from the server's --embedding-model."""
        return embedding_reply(embedder, body.input, body.keep(), body.answer)

    return router
