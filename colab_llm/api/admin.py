"""The owner's routes. The key guard turns every other key away from OWNERS_PATHS."""

import asyncio

from fastapi import APIRouter, Depends, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict

from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.service import Service
from colab_llm.backends.manager import require_hub_id
from colab_llm.errors import ModelError, RequestError, SettingsError
from colab_llm.team.ledger import KeyUsage
from colab_llm.team.members import Invite
from colab_llm.team.roster import UnknownTeammateError

OWNERS_PATHS = ("/admin", "/metrics")


class NewKey(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"name": "ana"}]})

    name: str


class NewModel(Body):
    model_config = ConfigDict(
        extra="forbid",  # trust_remote_code must not seem to have been accepted
        str_strip_whitespace=True,
        json_schema_extra={"examples": [{"repo_id": "Qwen/Qwen3-8B-AWQ"}]},
    )

    repo_id: str
    """A Hub id."""
    revision: str | None = None


class Revoked(BaseModel):
    revoked: bool = True


class ModelState(BaseModel):
    model: str | None
    switching_to: str | None
    error: str | None


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Owner"], route_class=JsonRoute, dependencies=[Depends(_no_store)])
    team, ledger, backend = service.team, service.ledger, service.backend

    @router.get("/admin/keys")
    async def list_keys() -> list[KeyUsage]:
        """Names and usage, without the keys."""
        return [ledger.usage(member) for member in team.members]

    @router.post("/admin/keys")
    async def add_key(body: NewKey) -> Invite:
        """A key and a link. A name that has a key keeps it."""
        return (await asyncio.to_thread(team.add, body.name)).invite(service.url())

    @router.delete("/admin/keys/{name}")
    async def revoke_key(name: str) -> Revoked:
        """Ends the key's open requests too. Revoking `guest` replaces the guest key."""
        try:
            team.revoke(name)
        except UnknownTeammateError as error:
            raise HTTPException(404, str(error)) from None
        return Revoked()

    @router.get("/admin/model")
    async def model_state() -> ModelState:
        """The model that answers, the one being loaded, and why the last change failed."""
        model = backend.model.name if backend.status.stage == "ready" else None
        return ModelState(model=model, switching_to=backend.target, error=backend.failure)

    @router.post("/admin/model", status_code=202)
    async def change_model(body: NewModel) -> ModelState:
        """Answers once the repo is known to exist. `GET /admin/model` tells how it went."""
        require_hub_id(body.repo_id, body.revision)
        try:
            await backend.begin(body.repo_id, body.revision)
        except (ModelError, SettingsError) as error:
            raise RequestError(str(error), "repo_id") from None
        return await model_state()

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def metrics() -> Response:
        """In Prometheus' text format."""
        now, ready = ledger.activity(backend.memory), backend.status.stage == "ready"
        text = ledger.metrics.render(ready, now.running, now.waiting, now.memory)
        return Response(text, headers={"Cache-Control": "no-store"}, media_type=CONTENT_TYPE_LATEST)

    return router


async def _no_store(response: Response) -> None:
    response.headers["Cache-Control"] = "no-store"
