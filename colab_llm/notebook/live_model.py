"""Serves the model that a notebook holds: the engine's process loads a temporary copy of it."""

import gc
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from colab_llm.errors import ModelError, SettingsError
from colab_llm.hub.fit import gigabytes
from colab_llm.hub.listing import repo_cache
from colab_llm.model.adapter_config import CONFIG, is_adapter
from colab_llm.model.files import read_json
from colab_llm.server import Server, running
from colab_llm.server.state import View
from colab_llm.settings import ModelSettings, ServerSettings, Settings

CACHE_TOKENS = 16384  # the cache would else take the GPU memory that further training needs

_latest: tuple[Server, Path] | None = None  # and the folder that it serves


def serve_live(
    model: Any,
    tokenizer: Any,
    options: dict[str, Any],
    start: Callable[..., Server],
    view: Callable[[Server], View | None],
) -> Server:
    """`start` takes the options. A server of an earlier call takes the new weights in place."""
    global _latest
    if not (hasattr(model, "save_pretrained") and hasattr(model, "config")):
        raise SettingsError(
            f"serve() takes a Hub id, a folder, or a transformers or PEFT model, and was given a "
            f"{type(model).__name__}. From a trainer, pass trainer.model."
        )
    Settings.parse(**options)  # a slip should not wait for the weights to be written
    held = _release_gpu_memory()
    if held and not (options.get("cache_tokens") or os.environ.get("COLAB_LLM_CACHE_TOKENS")):
        wanted = Settings.parse(**options).max_seq_len or 0
        options = options | {"cache_tokens": max(CACHE_TOKENS, wanted)}
    earlier = _latest if _latest and _latest[0] in running.values() else None
    folder = Path(tempfile.mkdtemp(prefix="colab_llm-"))
    try:
        options = options | {"repo_id": _save(model, tokenizer, folder)}
        server = _start_or_switch(earlier[0] if earlier else None, options, start, view)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if held and isinstance(error, ModelError) and "too large" in str(error):
            raise ModelError(f"{_how_to_free(held)} {error}") from None
        raise
    server.on_stop(lambda: shutil.rmtree(folder, ignore_errors=True))
    if earlier:
        shutil.rmtree(earlier[1], ignore_errors=True)
    _latest = server, folder
    return server


def _start_or_switch(
    earlier: Server | None,
    options: dict[str, Any],
    start: Callable[..., Server],
    view: Callable[[Server], View | None],
) -> Server:
    if not earlier:
        return start(options, None)
    settings = Settings.parse(**options)
    # These belong to the server, which a switch leaves as it is.
    lasting = {*ServerSettings.model_fields, "embedding_model", "rerank_model"}
    given = lasting & settings.model_fields_set
    if any(getattr(settings, name) != getattr(earlier.settings, name) for name in given):
        kept = {name: getattr(earlier.settings, name) for name in lasting - given}
        key = {} if "api_key" in given else {"api_key": earlier.api_key}
        return start(options | kept | key, earlier)
    earlier.show_in(view(earlier))
    names = settings.model_fields_set & ModelSettings.model_fields.keys()
    try:
        earlier.switch_model(**{name: getattr(settings, name) for name in names})
    except KeyboardInterrupt:
        earlier.cancel_switch()
        raise
    return earlier


def _save(model: Any, tokenizer: Any, folder: Path) -> Path:
    """Of a PEFT model only the active adapter is written, unless its base is stored nowhere."""
    origin = str(model.config.name_or_path)
    saved = folder / f"{Path(origin).name or 'model'}-tuned"
    is_peft = hasattr(model, "get_base_model")
    if is_peft and len(model.active_adapters) != 1:
        raise SettingsError("The model has several active adapters. Pick one with set_adapter().")
    if is_peft and getattr(model.get_model_status(), "enabled", True) is not True:
        raise SettingsError(
            "The model's adapter is disabled. Enable it, or serve the base by name."
        )
    try:
        if is_peft:
            [active] = model.active_adapters
            model.save_pretrained(folder / "peft", selected_adapters=[active])
            (folder / "peft" / ("" if active == "default" else active)).rename(saved)
        else:
            model.save_pretrained(saved)
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(saved / "generation_config.json")
        if is_adapter([file.name for file in saved.iterdir()]):
            config = read_json(saved / CONFIG)
            config["base_model_name_or_path"] = _stored_base(model) or _save_base(model, folder)
            (saved / CONFIG).write_text(json.dumps(config))
        elif tokenizer is None:
            raise SettingsError(
                "Pass the model's tokenizer too: serve(model, tokenizer=tokenizer)."
            )
        if tokenizer is not None:
            tokenizer.save_pretrained(saved)
    except OSError as error:
        raise ModelError(
            f"The model cannot be written to {folder.parent} ({error}). Free some disk, or set "
            "TMPDIR to a larger one."
        ) from error
    return saved


def _stored_base(model: Any) -> str:
    """The very revision that was loaded, where the Hub's cache has it."""
    origin, commit = str(model.config.name_or_path), getattr(model.config, "_commit_hash", None)
    if commit and not Path(origin).is_dir():
        snapshot = repo_cache(origin) / "snapshots" / commit
        if any(snapshot.glob("*.safetensors")) and (snapshot / "tokenizer_config.json").exists():
            return str(snapshot)
    return origin


def _save_base(model: Any, folder: Path) -> str:
    """One that was built from a config."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    weights = {
        name.replace(".base_layer", "").replace(".original_module", ""): tensor
        for name, tensor in base.state_dict().items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }
    base.save_pretrained(folder / "base", state_dict=weights)
    return str(folder / "base")


def _release_gpu_memory() -> int:
    """Frees what torch has only cached, and returns the bytes that this process still holds."""
    if not torch.cuda.is_initialized():
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _how_to_free(held: int) -> str:
    return (
        f"This notebook holds {gigabytes(held)} of the GPU's memory, and the server needs its "
        'own copy. To free that, run `del trainer` and `model.to("cpu")`, and call serve() again. '
        'Or save the model with `model.save_pretrained("tuned")` and the tokenizer beside it, '
        'restart the session, and call `serve("tuned")`.'
    )
