"""GET /v1/models."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from colab_llm.backends.base import Inference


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

    def loaded() -> ModelCard:
        model = backend.model
        return ModelCard(
            id=model.name, created=model.created, max_model_len=model.context, sees=model.sees
        )

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        """A list of one: the loaded model."""
        return ModelList(data=[loaded()])

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> ModelCard:
        """The loaded model, whatever the name."""
        return loaded()

    return router
