"""The owner's routes. The key guard turns every other key away from OWNERS_PATHS."""

import asyncio
import re
from pathlib import Path

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ConfigDict, model_validator

from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.service import Service
from colab_llm.errors import ModelError, RequestError, SettingsError
from colab_llm.settings import Duration
from colab_llm.team.ledger import KeyUsage
from colab_llm.team.members import Invite
from colab_llm.team.roster import UnknownTeammateError

OWNERS_PATHS = ("/admin", "/metrics")
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w./+-]{0,254}", re.ASCII)


class AdminBody(Body):
    """An unknown field is refused: a misspelt expiry must not seem to have been accepted."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _name_the_known_fields(cls, given: object) -> object:
        """pydantic's own refusal would repeat what was sent."""
        if isinstance(given, dict) and given.keys() - cls.model_fields.keys():
            raise ValueError(f"It has an unknown field. Send only {' and '.join(cls.model_fields)}")
        return given


class NewKey(AdminBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"name": "ana"}]})

    name: str
    expires: Duration | None = None
    """How long the key works from now, such as `1h`, `90m` or `7d`. Default: until revoked."""


class NewModel(AdminBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"repo_id": "Qwen/Qwen3-8B-AWQ"}]})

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
    router = APIRouter(
        tags=["Owner"],
        route_class=JsonRoute,
        dependencies=[Depends(_no_store), Depends(_refuse_a_query)],
    )
    team, ledger, models = service.team, service.ledger, service.models

    @router.get("/admin/keys")
    async def list_keys() -> list[KeyUsage]:
        """Names and usage, without the keys."""
        return [ledger.usage(member) for member in team.members]

    @router.post("/admin/keys", response_model_exclude_none=True)
    async def add_key(body: NewKey) -> Invite:
        """A key and a link. A name that has a key keeps it."""
        return (await asyncio.to_thread(team.add, body.name, body.expires)).invite(service.url())

    @router.delete("/admin/keys/{name}")
    async def revoke_key(name: str) -> Revoked:
        """Ends the key's open requests too. Revoking `guest` replaces the guest key."""
        try:
            await asyncio.to_thread(team.revoke, name)
        except UnknownTeammateError as error:
            raise HTTPException(404, str(error)) from None
        return Revoked()

    @router.get("/admin/model")
    async def model_state() -> ModelState:
        """The model that answers, the one being loaded, and why the last change failed."""
        model = models.model.name if models.status.stage == "ready" else None
        return ModelState(model=model, switching_to=models.target, error=models.failure)

    @router.post("/admin/model", status_code=202)
    async def change_model(body: NewModel) -> ModelState:
        """Answers once the repo is known to hold a model. `GET /admin/model` tells how it went."""
        _require_hub_id(body.repo_id, body.revision)
        try:
            await models.begin_switch(body.repo_id, body.revision)
        except (ModelError, SettingsError) as error:
            raise RequestError(str(error), "repo_id") from None
        return await model_state()

    @router.delete("/admin/model", status_code=202)
    async def cancel_change() -> ModelState:
        """Cancels the change that is under way, if any. The old model stays or comes back."""
        models.cancel_switch()
        return await model_state()

    @router.get(
        "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def metrics() -> Response:
        """In Prometheus' text format."""
        now, ready = ledger.activity(models.memory), models.status.stage == "ready"
        text = ledger.metrics.render(ready, now.running, now.waiting, now.memory)
        return Response(text, headers={"Cache-Control": "no-store"}, media_type=CONTENT_TYPE_LATEST)

    return router


async def _no_store(response: Response) -> None:
    response.headers["Cache-Control"] = "no-store"


async def _refuse_a_query(request: Request) -> None:
    if request.query_params and request.method != "GET":
        raise RequestError("This route takes no query after its path. Put fields in a JSON body.")


def _require_hub_id(repo_id: str, revision: str | None) -> None:
    """A name from the network must not reach this machine's files."""
    if not _HUB_ID.fullmatch(repo_id) or ".." in repo_id:
        raise RequestError(
            "repo_id: give a Hub id such as Qwen/Qwen3-8B-AWQ, and no URL or folder.", "repo_id"
        )
    if Path(repo_id).exists():
        raise RequestError(
            "repo_id: that is a path on the server, and over HTTP a model comes from the Hub. "
            "The handle's switch_model() takes a folder.",
            "repo_id",
        )
    if revision and (not _REVISION.fullmatch(revision) or ".." in revision):
        raise RequestError("revision: give a branch, a tag or a commit.", "revision")
