"""What Ollama's clients ask about models: /api/tags, /api/ps, /api/show and /api/version."""

import hashlib

from fastapi import APIRouter

from colab_llm.api.dialects.ollama.answer import timestamp
from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.http.streaming import Json
from colab_llm.backends.base import EmbeddingInference, Inference

VERSION = "0.12.11"  # of Ollama, whose API this is. Clients switch features on by it
_FAMILY = "colab_llm"  # clients look the context up under this name
_DETAILS = {
    "family": _FAMILY,
    "families": [_FAMILY],
    **dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), ""),
}
_NEVER = "2200-01-01T00:00:00Z"


class ShowRequest(Body):
    model: str = ""
    """Any name but an adapter's or the embedding model's gets the loaded model."""


def routes(backend: Inference, embedder: EmbeddingInference | None) -> APIRouter:
    router = APIRouter(tags=["Ollama"], route_class=JsonRoute)
    embedding_model = embedder and embedder.name

    def listed(name: str) -> Json:
        return {
            "name": name,
            "model": name,
            "modified_at": timestamp(backend.model.created),
            "size": 0,
            "digest": hashlib.sha256(name.encode()).hexdigest(),
            "details": _DETAILS,
        }

    @router.get("/api/tags")
    async def ollama_tags() -> Json:
        """The loaded model, its adapters, and the embedding model if there is one."""
        names = [each.name for each in (backend.model, *backend.model.adapters)]
        return {"models": [listed(name) for name in (*names, embedding_model) if name]}

    @router.get("/api/ps")
    async def ollama_ps() -> Json:
        """The loaded model, which never expires."""
        model = backend.model
        running = {"expires_at": _NEVER, "size_vram": 0, "context_length": model.context}
        return {"models": [listed(model.name) | running]}

    @router.post("/api/show")
    async def ollama_show(body: ShowRequest) -> Json:
        """A model's context and capabilities."""
        model = backend.model.named(body.model)
        facts: Json = {"general.architecture": _FAMILY}
        if body.model.removesuffix(":latest") == embedding_model:
            can = {"embedding": True}
        else:
            can = {
                "completion": True,
                "tools": True,
                "vision": model.sees,
                "thinking": model.thinks,
            }
            facts |= {"general.basename": model.name, f"{_FAMILY}.context_length": model.context}
        return {
            **dict.fromkeys(("modelfile", "parameters", "template"), ""),
            "modified_at": timestamp(model.created),
            "details": _DETAILS,
            "model_info": facts,
            "capabilities": [name for name, is_able in can.items() if is_able],
        }

    @router.get("/api/version")
    async def ollama_version() -> Json:
        """The release of Ollama whose API is served."""
        return {"version": VERSION}

    return router
