"""Which options each engine honours."""

from typing import Literal

from colab_llm.errors import SettingsError
from colab_llm.settings import ModelSettings, flag

EngineKind = Literal["ours", "llama", "vllm", "upstream"]

_NAMES: dict[EngineKind, str] = {
    "ours": "our own engine",
    "llama": "a GGUF model",
    "vllm": "--engine vllm",
    "upstream": "--upstream",
}
# Options that are not here apply to all. A program's path is kept for a later change of model.
_APPLY_TO: dict[tuple[EngineKind, ...], tuple[str, ...]] = {
    ("ours",): (
        *("model_basename", "model_type", "quantize", "dola_layers", "kernels"),
        *("draft_model", "replicas", "base_model", "adapters"),
    ),
    ("llama",): ("model_file", "gpu_layers"),
    ("vllm",): ("engine", "tensor_parallel_size", "pipeline_parallel_size", "ray_address"),
    ("ours", "llama"): ("device", "cache_tokens", "kv_cache", "compress_pos_emb"),
    ("ours", "vllm"): ("dtype", "safetensor", "trust_remote_code"),
    ("llama", "vllm"): ("engine_args",),
    ("ours", "llama", "vllm"): ("revision",),
}


def refuse_foreign_options(settings: ModelSettings, *possible: EngineKind) -> None:
    """Raises SettingsError for an option that none of the `possible` engines would honour."""
    for engines, names in _APPLY_TO.items():
        if set(engines) & set(possible):
            continue
        for name in names:
            if getattr(settings, name) != ModelSettings.model_fields[name].default:
                variable = " (GPU_LAYERS)" if name == "gpu_layers" else ""
                theirs = " or ".join(_NAMES[engine] for engine in engines)
                raise SettingsError(
                    f"{flag(name)}{variable} is for {theirs}, and does not apply to "
                    f"{_NAMES[possible[0]]}. Leave it out."
                )
    if settings.adapters and settings.replicas > 1:
        raise SettingsError(
            "--adapters does not work with --replicas. Drop one, or give one adapter as --repo-id."
        )
    if settings.upstream_slots and possible == ("ours",) and settings.replicas == 1:
        raise SettingsError("--upstream-slots does not apply to our own engine. Leave it out.")


def adapter_in_vllm(name: str) -> SettingsError:
    return SettingsError(
        f"{name} is an adapter, which only our own engine serves. Drop --engine vllm, or give a "
        "model that it has been merged into."
    )
