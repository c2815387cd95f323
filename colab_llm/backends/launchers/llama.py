"""Serves a GGUF model with llama-server."""

import asyncio
import re
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from colab_llm.backends.base import Status
from colab_llm.backends.launchers.child_server import (
    ServerCommand,
    further_arguments,
    keep_running,
)
from colab_llm.backends.launchers.gpus import count_gpus
from colab_llm.backends.launchers.llama_build import INSTALL, NAME, find_llama_server
from colab_llm.backends.launchers.templates import without_template
from colab_llm.backends.upstream.fleet import Facts, Fleet
from colab_llm.errors import ModelError, ProgramError, SettingsError
from colab_llm.hub import downloads, gguf, listing
from colab_llm.processes.child import output_of
from colab_llm.processes.environment import inherited
from colab_llm.settings import ModelSettings

SLOTS = 9  # eight streams of one key, and the slot that is kept for another
_WORKING_BYTES = 1_500_000_000
_CPU_CACHE_BYTES = 2_000_000_000
_SHORT_CONTEXT = 4096
_DEVICE = re.compile(r"(?P<id>\w+): (?P<name>.+) \(\d+ MiB, (?P<free>\d+) MiB free\)")
_RESERVED = ("-m", "--model", "-hf", "--hf-repo", "-ngl", "--gpu-layers", "--n-gpu-layers")


@dataclass(frozen=True)
class Gpu:
    id: str
    name: str
    free: int


def share_cache(
    tokens: int, trained: int, wanted: int | None, slots: int = SLOTS
) -> tuple[int, int]:
    """The slots, and the context of each, for a cache of about `tokens`.

    Each slot has a cache of its own. In a shared one, an overflow fails every open request.
    """
    context = wanted or min(trained, max(_SHORT_CONTEXT, tokens // slots // 256 * 256))
    return max(1, min(slots, tokens // context)), context


class LlamaLauncher:
    def __init__(
        self, settings: ModelSettings, source: listing.Source, model_file: str | None
    ) -> None:
        self._settings, self._source, self._model_file = settings, source, model_file
        self._further = further_arguments(settings, _RESERVED)

    async def run(self, fleet: Fleet) -> None:
        settings, facts = self._settings, fleet.facts
        gguf.choose(self._source.sizes, self._model_file, 0)  # a wrong name fails at once
        program, gpus = await self._program(facts)
        memory = sum(gpu.free for gpu in gpus) or psutil.virtual_memory().available
        chosen = gguf.choose(self._source.sizes, self._model_file, memory)
        projector = self._projector(chosen, memory, facts)
        beside = projector.files if projector else ()
        await self._download([*chosen.files, *beside], facts)
        file = (self._source.folder / chosen.files[0]).absolute()
        header = await asyncio.to_thread(gguf.read_header, file)

        weights = chosen.size + (projector.size if projector else 0)
        room = memory - weights - _WORKING_BYTES if gpus else 0
        room = max(room, _CPU_CACHE_BYTES)
        most_slots = header.slots_in(room, SLOTS)
        tokens = header.tokens_in(room, most_slots)
        tokens = min(tokens, settings.cache_tokens or tokens)
        stretch = settings.compress_pos_emb or 1
        longest = min(int(header.context * stretch), settings.cache_tokens or 2**31)
        slots, facts.context = share_cache(tokens, longest, settings.max_seq_len, most_slots)
        slots = settings.upstream_slots or slots
        if facts.context > header.context * stretch:
            raise SettingsError(
                f"--max-seq-len is past the {header.context} tokens that this model was trained "
                "for. Lower it, or add --compress-pos-emb for a model that was tuned so."
            )

        facts.name, facts.device = self._source.name, ", ".join(g.name for g in gpus) or "CPU"
        facts.notes["file"] = f"{NAME} runs {chosen.files[0]}, for {slots} answers at once."
        if gpus and not chosen.fits(memory) and settings.gpu_layers is None:
            facts.notes["fit"] = "It is large for the GPU, so some layers may run on the CPU."
        if not header.has_template:
            without_template(facts, self._source.name, Path(chosen.name).name)

        options = [
            *("--model", str(file), "--alias", "model", "--parallel", str(slots)),
            *("--ctx-size", str(slots * -(-facts.context // 256) * 256), "--no-kv-unified"),
            *("--cache-ram", "0"),  # it would hand one caller's cached prompt to another
            *("--jinja", "--no-prefill-assistant", "--no-webui", "--no-slots"),
            *(("--mmproj", str((self._source.folder / beside[0]).absolute())) if beside else ()),
            *(("--no-mmproj-offload",) if beside and not gpus else ()),
            *self._tuning(gpus),
            *self._further,
        ]

        def command(port: int) -> list[str]:
            return [program, *options, "--host", "127.0.0.1", "--port", str(port)]

        await keep_running(ServerCommand(NAME, command, "LLAMA_API_KEY"), fleet, settings)

    def _projector(
        self, chosen: gguf.Quantization, memory: int, facts: Facts
    ) -> gguf.Quantization | None:
        projector = gguf.projector_for(self._source.sizes, chosen)
        if not (projector and self._settings.images) or {"--mmproj", "-mm"} & set(self._further):
            return None
        both = replace(chosen, size=chosen.size + projector.size)
        if chosen.fits(memory) and not both.fits(memory):
            facts.notes["images"] = (
                f"The model fits only without {projector.files[0]}, so it takes no images. "
                "--model-file picks a smaller one."
            )
            return None
        return projector

    def _tuning(self, gpus: list[Gpu]) -> list[str]:
        settings = self._settings
        options = {
            "--device": None
            if settings.device == "auto"
            else ",".join(g.id for g in gpus) or "none",
            "--gpu-layers": settings.gpu_layers,
            "--rope-scaling": settings.compress_pos_emb and "linear",
            "--rope-scale": settings.compress_pos_emb,
        }
        if settings.kv_cache == "8bit":
            options |= {"--cache-type-k": "q8_0", "--cache-type-v": "q8_0"}
        return [str(word) for pair in options.items() if pair[1] is not None for word in pair]

    async def _program(self, facts: Facts) -> tuple[str, list[Gpu]]:
        """llama-server, and the GPUs that it is to use."""
        settings = self._settings
        wants_gpu = settings.device != "cpu" and settings.gpu_layers != 0
        has_gpu = wants_gpu and await count_gpus() > 0
        facts.status = Status("downloading")
        program = await find_llama_server(settings.llama_server, has_gpu)
        facts.status = Status()
        facts.notes.update({note: note for note in program.notes})
        try:
            lines = await output_of([program.path, "--list-devices"], inherited())
        except ProgramError as error:
            raise ProgramError(f"{error} It does not run on this machine. {INSTALL}") from None
        listed = filter(None, map(_DEVICE.fullmatch, lines))
        gpus = [Gpu(each["id"], each["name"], int(each["free"]) << 20) for each in listed]
        gpus = [gpu for gpu in gpus if gpu.free and wants_gpu]  # BLAS is listed, with no memory
        if settings.device.startswith("cuda"):
            wanted = settings.device.upper().replace(":", "")
            gpus = [gpu for gpu in gpus if wanted in ("CUDA", gpu.id) and "CUDA" in gpu.id]
            if wants_gpu and not gpus:
                raise SettingsError(
                    f"{program.path} sees no GPU {settings.device}. Use --device cpu, "
                    f"or a CUDA build. {INSTALL}"
                )
        if not gpus and has_gpu:
            facts.notes["cpu"] = (
                f"This machine has a GPU, but {program.path} is a CPU-only build or cannot load "
                f"CUDA, so answers will be slow. {INSTALL}"
            )
        elif not gpus and wants_gpu and settings.gpu_layers:
            facts.notes["cpu"] = "There is no GPU for --gpu-layers, so all layers run on the CPU."
        return program.path, gpus

    async def _download(self, names: list[str], facts: Facts) -> None:
        given_up = threading.Event()

        def report(done: float) -> None:
            if given_up.is_set():
                raise ModelError("The download was stopped.")
            facts.status = Status("downloading", done)

        try:
            await asyncio.to_thread(downloads.download, self._source, names, report)
        finally:
            given_up.set()
