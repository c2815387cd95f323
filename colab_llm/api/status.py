"""GET /health, which is open to anyone, and GET /me: what a key may know of itself."""

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from colab_llm.api.http.records import caller
from colab_llm.api.service import Service
from colab_llm.backends.base import Stage


class Health(BaseModel):
    stage: Stage
    progress: float | None
    path: str | None
    reason: str | None = Field(None, exclude_if=lambda reason: not reason)


class SamplingDefaults(BaseModel):
    """The model's own sampling."""

    model_config = ConfigDict(from_attributes=True)

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float


class Me(BaseModel):
    name: str
    owner: bool
    model: str | None
    context: int | None
    sees: bool  # the model takes images
    sampling: SamplingDefaults | None
    lacks: list[str]  # sampling fields that the engine refuses, for a server in front
    queue_place: int | None
    guest_key: str | None  # for the owner alone, to share in place of their own


def health_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Server"])

    @router.head("/health", include_in_schema=False)
    @router.get("/health", responses={503: {"model": Health, "description": "Not ready"}})
    async def health(response: Response) -> Health:
        """The stage, its progress from 0 to 1, and the kernel level. 200 once it is `ready`.

        During a restart or a switch, `reason` says why.
        """
        status = service.models.status
        response.status_code = 200 if status.stage == "ready" else 503
        response.headers["Cache-Control"] = "no-store"
        reason = status.outage.summary if status.outage else None
        return Health(stage=status.stage, progress=status.progress, path=status.path, reason=reason)

    return router


def me_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Server"])

    @router.get("/me")
    async def me(response: Response) -> Me:
        """The key's name, the model once it is ready, and the key's place while it waits."""
        member, backend = caller(), service.models
        model = backend.model if backend.status.stage == "ready" else None
        response.headers["Cache-Control"] = "no-store"
        return Me(
            name=member.name,
            owner=member.is_owner,
            model=model.name if model else None,
            context=model.context if model else None,
            sees=model.sees if model else False,
            sampling=SamplingDefaults.model_validate(model.sampling) if model else None,
            lacks=sorted(model.lacks) if model else [],
            queue_place=service.ledger.queue_place(member),
            guest_key=service.team.guest.key if member.is_owner else None,
        )

    return router
