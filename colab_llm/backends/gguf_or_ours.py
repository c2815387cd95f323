"""Our own engine, or llama.cpp where the model turns out to be GGUF."""

import asyncio
import re
from pathlib import Path
from typing import TYPE_CHECKING

from colab_llm.backends.base import Backend, Status
from colab_llm.backends.engines import refuse_foreign_options
from colab_llm.backends.wrapper import BackendWrapper
from colab_llm.errors import ColabLLMError, ModelError
from colab_llm.hub import gguf
from colab_llm.settings import Settings

if TYPE_CHECKING:
    from colab_llm.hub.listing import Source


class GgufOrOurs(BackendWrapper):
    """Only the repo's listing can tell. An ordinary model must not wait for a second one, so it
    is read here when a name or an option suggests GGUF, or else after our engine has refused."""

    def __init__(self, ours: Backend, settings: Settings, hub_token: str | None) -> None:
        super().__init__(ours)
        self._settings, self._hub_token = settings, hub_token
        self._is_looking = False

    @property
    def status(self) -> Status:
        return Status() if self._is_looking else self._backend.status

    async def run(self) -> None:
        settings = self._settings
        options = (settings.model_file, settings.gpu_layers, settings.engine_args)
        named = re.search(r"gguf|ggml|\.bin$", settings.repo_id or "", re.IGNORECASE)
        if named or any(option is not None for option in options):
            if not await self._take_llama():
                refuse_foreign_options(settings, "ours")
        else:
            try:
                await self._backend.run()
            except ColabLLMError as error:
                # A replica's refusal reaches us as its death.
                may_be_gguf = isinstance(error, ModelError) or settings.replicas > 1
                if not (may_be_gguf and await self._take_llama(instead_of=error)):
                    raise
        await self._backend.run()

    async def _take_llama(self, instead_of: ColabLLMError | None = None) -> bool:
        self._is_looking = True
        try:
            llama = await asyncio.to_thread(self._llama, instead_of)
        finally:
            self._is_looking = False
        self._backend = llama or self._backend
        return llama is not None

    def _llama(self, instead_of: ColabLLMError | None) -> Backend | None:
        # On a thread, for these imports too: the Hub's client takes a while.
        from colab_llm.backends.launchers.llama import LlamaLauncher
        from colab_llm.backends.upstream.backend import UpstreamBackend

        settings = self._settings
        if not settings.repo_id:
            return None
        if gguf.is_ggml([settings.model_file or ""]):
            raise gguf.outdated(settings.repo_id)
        try:
            source, model_file = _locate(settings, self._hub_token)
        except ModelError as error:
            raise instead_of or error from None
        if not model_file and any(name.endswith(".safetensors") for name in source.sizes):
            return None
        if not model_file and not gguf.quantizations(source.sizes):
            if gguf.is_ggml(source.sizes):
                raise gguf.outdated(source.name)
            return None
        refuse_foreign_options(settings, "llama")
        return UpstreamBackend(settings, LlamaLauncher(settings, source, model_file).run)


def _locate(settings: Settings, hub_token: str | None) -> "tuple[Source, str | None]":
    from colab_llm.hub import listing

    path = Path(str(settings.repo_id)).expanduser()
    if path.is_file():
        gguf.refuse_ggml(path)
    is_hub_id = len(path.parts) == 2 and not path.parent.is_dir()
    if path.suffix.lower() != ".gguf" or path.is_dir() or is_hub_id:
        return listing.locate(
            str(settings.repo_id), settings.revision, hub_token
        ), settings.model_file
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
    return listing.Source(name, path.parent, sizes), path.name
