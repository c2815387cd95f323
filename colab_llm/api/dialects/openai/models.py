"""GET /v1/models."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from colab_llm.backends.base import Inference, ModelInfo


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "colab_llm"
    max_model_len: int  # vLLM's name for the context, which clients look for
    sees: bool  # it takes images


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    def card(model: ModelInfo) -> ModelCard:
        return ModelCard(
            id=model.name, created=model.created, max_model_len=model.context, sees=model.sees
        )

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        """The loaded model, and then its adapters."""
        return ModelList(data=[card(each) for each in (backend.model, *backend.model.adapters)])

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> ModelCard:
        """The adapter of that name, and for any other name the loaded model."""
        return card(backend.model.named(name))

    return router
