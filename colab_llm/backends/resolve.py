"""Which backend serves a set of options."""

from pathlib import PurePosixPath

from colab_llm.backends.base import Backend
from colab_llm.backends.engines import refuse_foreign_options
from colab_llm.backends.gguf_or_ours import GgufOrOurs
from colab_llm.backends.local.backend import LocalBackend
from colab_llm.hub.gguf import is_ggml
from colab_llm.settings import Settings


def open_backend(settings: Settings, hub_token: str | None) -> Backend:
    """It does no work until it is run. Raises SettingsError for options that cannot go together."""
    if settings.upstream or settings.engine == "vllm":
        refuse_foreign_options(settings, "upstream" if settings.upstream else "vllm")
        return _other_servers(settings, hub_token)
    refuse_foreign_options(settings, "ours", "llama")
    file = settings.model_file or ""
    if PurePosixPath(file).suffix in (".safetensors", ".pt", ".bin") and not is_ggml([file]):
        # Containers name a GPTQ model's weights by the same variable as a GGUF file.
        basename = settings.model_basename or file
        settings = settings.model_copy(update={"model_file": None, "model_basename": basename})
    ours = (_other_servers if settings.replicas > 1 else LocalBackend)(settings, hub_token)
    return GgufOrOurs(ours, settings, hub_token)


def _other_servers(settings: Settings, hub_token: str | None) -> Backend:
    # Imported here so that a start with our own engine does not pay for them.
    from colab_llm.backends.launchers.replicas import ReplicaLauncher
    from colab_llm.backends.launchers.vllm import VllmLauncher
    from colab_llm.backends.upstream.backend import UpstreamBackend
    from colab_llm.backends.upstream.remote import Remotes

    if settings.upstream:
        return UpstreamBackend(settings, Remotes(settings).run)
    launcher = VllmLauncher if settings.engine == "vllm" else ReplicaLauncher
    return UpstreamBackend(settings, launcher(settings, hub_token).run)
