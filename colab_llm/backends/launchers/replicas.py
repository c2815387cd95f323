"""Serves a model with one colab_llm on each GPU."""

import json
import sys
from typing import NoReturn

from colab_llm.backends.launchers.child_server import ServerCommand, keep_running
from colab_llm.backends.launchers.gpus import count_gpus
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.concurrency import together
from colab_llm.errors import SettingsError
from colab_llm.processes.environment import for_our_python
from colab_llm.settings import ModelSettings

# The server in front acts on these, so its children must not.
_NOT_PASSED_ON = {
    "upstream_key",
    "replicas",
    "upstream_slots",
    "embedding_model",
    "rerank_model",
    "raw_prompt_format",
}
_NOTE = "note: "
# No banner, which would show its keys.
_CHILD = f"""
import json, sys
from colab_llm import ColabLLMError, serve
try:
    server = serve(quiet=True, **json.loads(sys.argv[1]))
    for note in server.state.status.notes:
        print({_NOTE!r} + note, flush=True)
    server.wait()
except ColabLLMError as error:
    sys.exit(f"Error: {{error}}")
"""


class ReplicaLauncher:
    def __init__(self, settings: ModelSettings, hub_token: str | None) -> None:
        if ":" in settings.device:
            raise SettingsError(
                "--replicas puts one on each GPU, so --device cannot name one. "
                "Choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        self._settings, self._hub_token = settings, hub_token

    async def run(self, fleet: Fleet) -> None:
        count, device = self._settings.replicas, self._settings.device
        gpus = 0 if device == "cpu" else await count_gpus()
        if count > gpus and (gpus or device == "cuda"):
            raise SettingsError(
                f"--replicas {count} needs as many GPUs, and there are {gpus}. Lower it."
            )
        fleet.facts.device = f"{'GPUs' if gpus else 'CPU'} ({count} replicas)"
        fleet.facts.chat_format = None  # each applies it itself
        devices = [f"cuda:{number}" if gpus else "cpu" for number in range(count)]
        await together(*(self._keep(fleet, *each) for each in enumerate(devices, 1)))

    async def _keep(self, fleet: Fleet, number: int, device: str) -> NoReturn:
        settings, name = self._settings, f"Replica {number}"
        options = settings.model_dump(mode="json", exclude=_NOT_PASSED_ON, exclude_defaults=True)
        log_file = settings.log_file.with_stem(f"{settings.log_file.stem}-replica-{number}")
        options |= {
            "device": device,
            "host": "127.0.0.1",
            "tunnel": "none",
            "log_file": str(log_file),
        }

        def command(port: int) -> list[str]:
            return [sys.executable, "-P", "-c", _CHILD, json.dumps(options | {"port": port})]

        def hear(line: str) -> None:
            if line.startswith(_NOTE):
                fleet.facts.notes[line] = line.removeprefix(_NOTE)

        variables = for_our_python(self._hub_token)
        await keep_running(
            ServerCommand(name, command, "COLAB_LLM_API_KEY", variables, hear), fleet, settings
        )
