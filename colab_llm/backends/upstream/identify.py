"""Finds out what kind of server is at a URL, and which of its models to use."""

import asyncio

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from colab_llm.backends.upstream.client import UpstreamClient
from colab_llm.backends.upstream.extended import VLLM, ColabLLM, SGLang
from colab_llm.backends.upstream.llama import LlamaServer
from colab_llm.backends.upstream.peer import Ollama, Peer
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.errors import BusyError, RequestError

PROBE_SECONDS = 10.0
_BY_OWNER: dict[str | None, type[Peer]] = {
    "vllm": VLLM,
    "sglang": SGLang,
    "llamacpp": LlamaServer,
    "colab_llm": ColabLLM,
    "library": Ollama,
}


class UpstreamModel(BaseModel):
    id: str
    owned_by: str | None = None
    context: int | None = Field(
        None, validation_alias=AliasChoices("max_model_len", "context_length", "context_window")
    )
    vocabulary: int | None = Field(None, validation_alias=AliasPath("meta", "n_vocab"))


class _Listing(BaseModel):
    data: list[UpstreamModel] | None


async def models(link: UpstreamClient) -> list[UpstreamModel]:
    """Also the sign of life. Raises UpstreamError."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            return (await link.ask(f"{link.base}/models", _Listing)).data or []
    except TimeoutError:
        raise UpstreamError("did not answer in time") from None
    except BusyError:
        raise UpstreamError("answered HTTP 429", 429) from None
    except RequestError:
        raise UpstreamError("refuses to list its models", 400) from None


async def identify(link: UpstreamClient, wanted: str | None) -> Peer:
    link.is_discreet = False
    listing = await models(link)
    matching = [
        each for each in listing if wanted in (None, each.id, each.id.removesuffix(":latest"))
    ]
    if not matching or (not wanted and len(listing) > 1):
        names = ", ".join(each.id[:100] for each in listing[:20]) or "none"
        raise UpstreamError(f"needs --repo-id to name one of its models: {names}", 400)
    listed = matching[0]
    kind = _BY_OWNER.get(listed.owned_by, Peer)
    if kind is LlamaServer and not listed.vocabulary:  # a router or a proxy stands before it
        kind = Peer
    peer = kind(link, listed.id, listed.context)
    try:
        await peer.learn(listed)
    except (BusyError, RequestError):
        raise UpstreamError(f"does not answer as {kind.kind} does") from None
    return peer
