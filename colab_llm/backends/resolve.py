"""Which backend serves a model: by the options, and then by the repo's listing."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from colab_llm.backends.base import Backend
from colab_llm.backends.local.backend import LocalBackend
from colab_llm.backends.options import adapter_in_vllm, refuse_foreign_options
from colab_llm.errors import ModelError
from colab_llm.hub import gguf
from colab_llm.model import files
from colab_llm.model.adapter_config import CONFIG, AdapterConfig, is_adapter
from colab_llm.settings import ModelSettings

# The Hub's client and the other backends are slow to import, so each is imported where it is used.
if TYPE_CHECKING:
    from colab_llm.hub.listing import Source


@dataclass(frozen=True)
class ListedModel:
    source: "Source"
    model_file: str | None  # the GGUF file that was asked for

    @property
    def is_gguf(self) -> bool:
        """A repo that has both kinds of weights goes to our own engine, unless a file is named."""
        if self.model_file:
            return True
        return not self.has_safetensors and bool(gguf.quantizations(self.source.sizes))

    @property
    def has_safetensors(self) -> bool:
        return any(name.endswith(".safetensors") for name in self.source.sizes)


def open_backend(
    settings: ModelSettings, hub_token: str | None, listing: ListedModel | None = None
) -> Backend:
    """It does no work until it is run. Raises SettingsError for options that cannot go together.

    Only a listing can tell that a model is GGUF. Without one, it is taken to be for our engine.
    """
    if settings.upstream or settings.engine == "vllm":
        refuse_foreign_options(settings, "upstream" if settings.upstream else "vllm")
        return _other_servers(settings, hub_token, None)
    settings = _with_weights_file_as_basename(settings)
    if listing and listing.is_gguf:
        refuse_foreign_options(settings, "llama")
        return _other_servers(settings, hub_token, listing)
    if listing or not settings.repo_id:
        refuse_foreign_options(settings, "ours")
    else:
        refuse_foreign_options(settings, "ours", "llama")
    if settings.replicas > 1:
        return _other_servers(settings, hub_token, None)
    return LocalBackend(settings, hub_token)


def suggests_gguf(settings: ModelSettings) -> bool:
    """Whether the model's name or an option does, before any listing."""
    settings = _with_weights_file_as_basename(settings)
    options = (settings.model_file, settings.gpu_layers, settings.engine_args)
    name = settings.repo_id or ""
    is_named_so = re.search(r"gguf|ggml|\.bin$", name, re.IGNORECASE)
    return bool(is_named_so) or any(option is not None for option in options)


def list_model(settings: ModelSettings, hub_token: str | None) -> ListedModel:
    """The files of `settings.repo_id`. It blocks, and raises ModelError."""
    from colab_llm.hub.listing import locate

    repo_id, model_file = str(settings.repo_id), _with_weights_file_as_basename(settings).model_file
    if gguf.is_ggml([model_file or ""]):
        raise gguf.outdated(repo_id)
    path = Path(repo_id).expanduser()
    if path.is_file():
        gguf.refuse_ggml(path)
    is_hub_id = len(path.parts) == 2 and not path.parent.is_dir()
    if path.suffix.lower() == ".gguf" and not path.is_dir() and not is_hub_id:
        return _list_gguf_file(path, settings)
    listing = ListedModel(locate(repo_id, settings.revision, hub_token), model_file)
    if not (listing.is_gguf or listing.has_safetensors) and gguf.is_ggml(listing.source.sizes):
        raise gguf.outdated(listing.source.name)
    return listing


def require_model(listing: ListedModel, settings: ModelSettings) -> None:
    """Raises ModelError if the listing and the small files show that a load would fail."""
    from colab_llm.hub.downloads import fetch
    from colab_llm.hub.listing import other_branches

    source = listing.source
    if listing.is_gguf and settings.engine != "vllm":
        chosen = gguf.choose(source.sizes, listing.model_file, 0)
        if not source.missing(chosen.files[:1]):
            gguf.read_header(source.folder / chosen.files[0])
        return
    if is_adapter(source.sizes):
        if settings.engine == "vllm":
            raise adapter_in_vllm(source.name)
        fetch(source, [CONFIG])
        AdapterConfig.read(source.folder, source.name)
        return
    if not files.stored_bytes(source.sizes):
        # ExLlama's repos keep their weights on branches, among which the plan picks.
        branches = [] if settings.revision else other_branches(source)
        if any(files.stored_bytes(branch.sizes) for branch in branches):
            return
        raise source.outage or ModelError(
            f"{source.name} has no model's weights in it. Name a model's own repo or folder."
        )
    if settings.engine == "vllm":  # it reads other layouts too
        return
    if "config.json" not in source.sizes:
        raise ModelError(f"{source.name} has no config.json. Name a model's own repo or folder.")
    configs = files.config_files(source.sizes, with_code=False)
    texts = files.text_files(source.sizes, with_code=False)
    fetch(source, configs)
    files.read_json(source.folder / "config.json")
    weights = files.weight_files(
        source.sizes, source.folder, settings.model_basename, not settings.safetensor
    )
    files.refuse_pointers(source.folder, [*texts, *weights])
    if not texts:
        raise ModelError(
            f"{source.name} has no tokenizer. Copy its files in, or try another upload."
        )


def _list_gguf_file(path: Path, settings: ModelSettings) -> ListedModel:
    from colab_llm.hub.listing import Source

    if not path.is_file():
        raise ModelError(
            f"There is no file {path}. For one on the Hub, give --repo-id OWNER/REPO and "
            "--model-file NAME."
        )
    if settings.revision or settings.model_file not in (None, path.name):
        raise ModelError(f"{path} is the model's file. Drop --revision and --model-file.")
    # Its folder may be a home or a mounted drive, so it is not searched.
    beside = [file for file in path.parent.iterdir() if file.suffix.lower() == ".gguf"]
    sizes = {file.name: file.stat().st_size for file in beside if file.is_file()}
    name = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    return ListedModel(Source(name, path.parent, sizes), path.name)


def _with_weights_file_as_basename(settings: ModelSettings) -> ModelSettings:
    """Containers name a GPTQ model's weights by the same variable as a GGUF file."""
    file = settings.model_file or ""
    if PurePosixPath(file).suffix not in (".safetensors", ".pt", ".bin") or gguf.is_ggml([file]):
        return settings
    basename = settings.model_basename or file
    return settings.model_copy(update={"model_file": None, "model_basename": basename})


def _other_servers(
    settings: ModelSettings, hub_token: str | None, gguf_model: ListedModel | None
) -> Backend:
    from colab_llm.backends.launchers.llama import LlamaLauncher
    from colab_llm.backends.launchers.replicas import ReplicaLauncher
    from colab_llm.backends.launchers.vllm import VllmLauncher
    from colab_llm.backends.upstream.backend import UpstreamBackend
    from colab_llm.backends.upstream.remote import Remotes

    if gguf_model:
        llama = LlamaLauncher(settings, gguf_model.source, gguf_model.model_file)
        return UpstreamBackend(settings, llama.run)
    if settings.upstream:
        return UpstreamBackend(settings, Remotes(settings).run)
    launcher = VllmLauncher if settings.engine == "vllm" else ReplicaLauncher
    return UpstreamBackend(settings, launcher(settings, hub_token).run)
