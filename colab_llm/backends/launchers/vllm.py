"""Serves a model with vLLM, which lives in an environment of its own."""

import asyncio
import os
from pathlib import Path

from colab_llm.backends.launchers.child_server import ServerCommand, further_arguments, keep_running
from colab_llm.backends.launchers.gpus import count_gpus
from colab_llm.backends.launchers.templates import without_template
from colab_llm.backends.options import adapter_in_vllm
from colab_llm.backends.upstream.fleet import Facts, Fleet
from colab_llm.errors import SettingsError
from colab_llm.processes.find import installed
from colab_llm.settings import ModelSettings

INSTALL = (
    "Install it apart from this environment, whose torch it would replace: "
    "`pip install uv && uv venv ~/vllm && uv pip install --python ~/vllm vllm`. "
    "Then add --vllm ~/vllm/bin/vllm."
)
_RESERVED = ("--uds", "--model", "--served-model-name", "--trust-remote-code", "--hf-token")
# vLLM's parsers, by a mark of their form in the chat template. The first that is there counts.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|start_header_id|>ipython": "llama3_json",
}
_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


class VllmLauncher:
    def __init__(self, settings: ModelSettings, hub_token: str | None) -> None:
        if not settings.repo_id:
            raise SettingsError("--engine vllm has no default model. Name one with --repo-id.")
        if not (program := installed("vllm", _program_in(settings.vllm))):
            raise SettingsError(f"--engine vllm needs vLLM, which is not on PATH. {INSTALL}")
        self._settings, self._hub_token, self._program = settings, hub_token, program.path
        self._further = further_arguments(settings, _RESERVED)

    async def run(self, fleet: Fleet) -> None:
        settings = self._settings
        model, template = await asyncio.to_thread(self._read_model, fleet.facts)
        stages = settings.pipeline_parallel_size or 1
        shares = settings.tensor_parallel_size or max(1, await count_gpus() // stages)
        fleet.facts.device = f"vLLM engine (tensor parallel {shares}, pipeline parallel {stages})"
        tools = next((name for mark, name in _TOOL_PARSERS.items() if mark in template), None)
        thinking = "qwen3" if "enable_thinking" in template else "deepseek_r1"
        valued = {
            "--served-model-name": fleet.facts.name,
            "--revision": settings.revision,
            "--tensor-parallel-size": shares,
            "--pipeline-parallel-size": stages,
            "--distributed-executor-backend": settings.ray_address and "ray",
            "--max-model-len": settings.max_seq_len or -1,  # -1: as much as fits
            "--dtype": settings.dtype,
            "--load-format": "safetensors" if settings.safetensor else None,
            "--tool-call-parser": tools,
            "--reasoning-parser": thinking if "</think>" in template else None,
            "--middleware": "colab_llm_guard.RequireKey",
        }
        options = [
            *(str(word) for pair in valued.items() if pair[1] for word in pair),
            *(["--enable-auto-tool-choice"] if tools else []),
            *(["--trust-remote-code"] if settings.trust_remote_code else []),
            *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
            *self._further,
        ]
        variables = {
            "HF_TOKEN": self._hub_token,
            "RAY_ADDRESS": settings.ray_address,
            "VLLM_NO_USAGE_STATS": "1",
            # Ours would lead into this environment. It runs the compilers that are beside it.
            "PYTHONPATH": str(Path(__file__).with_name("vllm_plugin")),
            "PATH": os.pathsep.join([str(Path(self._program).parent), *os.get_exec_path()]),
        }

        def command(port: int) -> list[str]:
            return [
                self._program,
                "serve",
                model,
                *options,
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ]

        given = {name: value for name, value in variables.items() if value}
        await keep_running(ServerCommand("vLLM", command, "VLLM_API_KEY", given), fleet, settings)

    def _read_model(self, facts: Facts) -> tuple[str, str]:
        """Its id or folder, and its chat template. vLLM gets the weights, on each of its nodes."""
        from colab_llm.hub import downloads, listing
        from colab_llm.model.adapter_config import is_adapter
        from colab_llm.model.defaults import read_defaults
        from colab_llm.model.files import read_json

        source = listing.locate(
            str(self._settings.repo_id), self._settings.revision, self._hub_token
        )
        if is_adapter(source.sizes):
            raise adapter_in_vllm(source.name)
        if "config.json" not in source.sizes and "params.json" not in source.sizes:
            raise SettingsError(
                f"{source.name} has no config.json for vLLM. For a GGUF model, drop --engine."
            )
        downloads.fetch(source, source.sizes.keys() & _TEXT_FILES)
        facts.name, facts.sampling = source.name, read_defaults(source.folder).sampling
        jinja = source.folder / "chat_template.jinja"
        holders = [
            read_json(source.folder / f"{n}.json") for n in ("tokenizer_config", "chat_template")
        ]
        found = [jinja.read_text("utf-8-sig")] if jinja.exists() else []
        found += [str(each["chat_template"]) for each in holders if each.get("chat_template")]
        brings_one = "params.json" in source.sizes or "--chat-template" in self._further
        if not found and not brings_one:
            without_template(facts, source.name)
        return source.name if source.revision else str(source.folder.absolute()), "".join(found[:1])


def _program_in(chosen: Path | None) -> Path | None:
    """The option may name the environment."""
    return chosen / "bin" / "vllm" if chosen and chosen.is_dir() else chosen
