"""The process of the embedding model and the reranker.

It answers the settings with True, and each job, a method's name and its arguments, with the result.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator

import torch

from colab_llm.engine.worker.link import Link
from colab_llm.errors import ColabLLMError, ModelError, RequestError
from colab_llm.hub.encoder import download_encoder, download_reranker
from colab_llm.model.encoder import Encoder
from colab_llm.model.reranker import Reranker
from colab_llm.settings import ModelSettings


def work(link: Link) -> None:
    os.nice(10)  # a Colab machine has two cores, and the language model's steps come first
    try:
        methods = _load(link.next())
    except ColabLLMError as error:
        return link.say(error)
    link.say(True)
    with torch.inference_mode():
        while True:
            method, *arguments = link.next()
            try:
                link.say(methods[method](*arguments))
            except RequestError as error:
                link.say(error)


def _load(settings: ModelSettings) -> dict[str, Callable[..., object]]:
    trusted, pickles = settings.trust_remote_code, not settings.safetensor
    methods: dict[str, Callable[..., object]] = {}
    if name := settings.embedding_model:
        with _explained("--embedding-model", name, settings):
            methods["embed"] = Encoder(download_encoder(name, trusted, pickles), trusted).embed
    if name := settings.rerank_model:
        with _explained("--rerank-model", name, settings):
            methods["score"] = Reranker(download_reranker(name, trusted, pickles), trusted).score
    return methods


@contextlib.contextmanager
def _explained(option: str, name: str, settings: ModelSettings) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{option}: {error}") from None
    except Exception as error:
        traceback.print_exc()
        advice = f"The details are in {settings.log_file}."
        if "trust_remote_code" in str(error):
            advice = "It needs its repo's own code: add --trust-remote-code if you trust that."
        raise ModelError(
            f"{option}: {name} cannot be loaded ({type(error).__name__}). {advice}"
        ) from None
