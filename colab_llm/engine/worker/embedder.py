"""The embedding model's process. It answers the settings with True, and each batch with vectors."""

import os
import traceback

import torch

from colab_llm.engine.worker.link import Link
from colab_llm.errors import ColabLLMError, ModelError, RequestError
from colab_llm.hub.encoder import download_encoder
from colab_llm.model import encoder
from colab_llm.settings import ModelSettings


def work(link: Link) -> None:
    os.nice(10)  # a Colab machine has two cores, and the language model's steps come first
    try:
        model = _load(link.next())
    except ColabLLMError as error:
        return link.say(error)
    link.say(True)
    with torch.inference_mode():
        while True:
            try:
                link.say(model.embed(*link.next()))
            except RequestError as error:
                link.say(error)


def _load(settings: ModelSettings) -> encoder.Encoder:
    name, trusted = str(settings.embedding_model), settings.trust_remote_code
    try:
        return encoder.Encoder(download_encoder(name, trusted, not settings.safetensor), trusted)
    except ModelError as error:
        raise ModelError(f"--embedding-model: {error}") from None
    except Exception as error:
        traceback.print_exc()
        advice = f"The details are in {settings.log_file}."
        if "trust_remote_code" in str(error):
            advice = "It needs its repo's own code: add --trust-remote-code if you trust that."
        raise ModelError(
            f"--embedding-model: {name} cannot be loaded ({type(error).__name__}). {advice}"
        ) from None
