"""Finds PEFT adapters and the base that one names, and sizes them for the plan."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedConfig

from colab_llm.errors import ModelError
from colab_llm.hub import downloads, listing
from colab_llm.model import files
from colab_llm.model.adapter_config import CONFIG, AdapterConfig, is_adapter
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.settings import ModelSettings, repo_and_revision

_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)
_MOST_JOINED = 3  # q, k and v share a layer, whose B has a zero for each other one's columns


@dataclass(frozen=True)
class PlannedAdapter:
    name: str
    source: listing.Source
    config: AdapterConfig
    files: list[str]  # its one file of weights
    shapes: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, name: str, source: listing.Source, settings: ModelSettings) -> Self:
        """Downloads the small files alone, unless the weights have no header. Raises ModelError."""
        if not is_adapter(source.sizes):
            raise source.outage or ModelError(
                f"{source.name} is no PEFT adapter. Give the folder that has its {CONFIG}."
            )
        small = [CONFIG, *files.text_files(source.sizes, settings.trust_remote_code)]
        downloads.fetch(source, small)
        config = AdapterConfig.read(source.folder, name)
        names = [_weights_file(source, allow_pickles=not settings.safetensor)]
        files.refuse_pointers(source.folder, [*small, *names])
        if headers := listing.read_headers(source, names):
            shapes = {key: tuple(tensor.shape) for key, tensor in headers.items()}
        else:
            downloads.download(source, names, lambda _: None)
            stored = Checkpoint([source.folder / names[0]], torch.device("cpu"))
            shapes = {key: stored.shape(key) for key in stored.names}
        if not shapes:
            raise ModelError(f"{names[0]} in {source.name} holds no weights. Save it again.")
        return cls(name, source, config, names, shapes)

    @property
    def file(self) -> Path:
        return self.source.folder / self.files[0]

    @property
    def values(self) -> int:
        """How many it adds to the model at most."""
        return sum(
            math.prod(shape) * (_MOST_JOINED if ".lora_B." in name else 1)
            for name, shape in self.shapes.items()
        )

    def resize_vocabulary(self, config: PreTrainedConfig) -> None:
        """With added tokens, peft saves the whole of the larger embedding."""
        for name, shape in self.shapes.items():
            if _TABLE.search(name):
                config.get_text_config(decoder=True).vocab_size = shape[0]

    def locate_base(self, settings: ModelSettings) -> listing.Source:
        named, token = (self.config.base_model_name_or_path or "").strip(), self.source.token
        if not (settings.base_model or named):
            raise ModelError(f"The adapter {self.name} names no base. Give it with --base-model.")
        try:
            if settings.base_model:
                return listing.locate(*repo_and_revision(settings.base_model), token)
            revision = None if Path(named).is_dir() else self.config.revision
            return listing.locate(named, revision, token)
        except ModelError as error:
            raise ModelError(
                f"The base of the adapter {self.name} cannot be had. {error} "
                "--base-model names another."
            ) from error


def _weights_file(source: listing.Source, allow_pickles: bool) -> str:
    if (name := "adapter_model.safetensors") in source.sizes:
        return name
    if (pickle := "adapter_model.bin") not in source.sizes:
        raise ModelError(f"{source.name} has no {name}. Save or download the adapter again.")
    if not allow_pickles:
        raise ModelError(
            f"The weights of {source.name} are a pickle. Add --safetensor false to read them."
        )
    return pickle
