"""The backend that runs our own engine, and steps down a kernel level when one fails."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NoReturn

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.backends.local.adapters import adapters_vocabulary, require_same_tokens
from colab_llm.backends.local.client import EngineClient
from colab_llm.chat import formats
from colab_llm.chat.formats import PromptFormat
from colab_llm.chat.images import ImageLayouts
from colab_llm.chat.prompts import Prompts
from colab_llm.chat.template import ChatTemplate, choose_template
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.concurrency import on_thread
from colab_llm.engine.messages import Boot, Failed, Heartbeat, Located, Progress, Ready, SelfTesting
from colab_llm.errors import ColabLLMError, CrashError, EngineError, NotReadyError, SettingsError
from colab_llm.generation import Chat, Event, Request
from colab_llm.memory import Memory
from colab_llm.model.defaults import read_defaults
from colab_llm.model.tokenizer import import_transformers
from colab_llm.processes.worker import KILLED, Worker, running_worker
from colab_llm.settings import Level, ModelSettings

log = logging.getLogger(__name__)
CRASH_MEMORY = 600  # seconds within which a second crash counts against the kernel level
_OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class _EngineEnded:
    cause: str
    self_test: SelfTesting
    served: bool
    in_its_own_words: bool = False  # `cause` is then for the owner alone

    @property
    def public_cause(self) -> str:
        if not self.in_its_own_words:
            return self.cause
        return _OUT_OF_MEMORY if _OUT_OF_MEMORY in self.cause else "an internal error"


def _step_down_note(end: _EngineEnded) -> str:
    return f"Stepped down from {end.self_test.level}: {end.self_test.what} failed ({end.cause})."


@dataclass(frozen=True)
class _Serving:
    model: ModelInfo
    prompts: Prompts
    client: EngineClient


class _ModelText:
    """The server's half of the model. Its tokenizer loads on a thread while the weights arrive."""

    def __init__(
        self,
        located: Located,
        chosen: PromptFormat | None,
        settings: ModelSettings,
        thread: Executor,
    ) -> None:
        self.name, self.folder = located.name, located.folder.absolute()
        self._fine_tune = located.fine_tune and located.fine_tune.absolute()
        self._adapters = {name: folder.absolute() for name, folder in located.adapters}
        self.defaults = read_defaults(self.folder)
        if self._fine_tune and (self._fine_tune / "generation_config.json").exists():
            own = read_defaults(self._fine_tune)
            self.defaults = replace(own, end_tokens=own.end_tokens | self.defaults.end_tokens)
        self.of_adapters: dict[str, tuple[Vocabulary, ChatTemplate | None]] = {}  # once `loaded`
        self.notes = located.notes + self.defaults.notes
        self.loaded = asyncio.get_running_loop().run_in_executor(
            thread, self._load, chosen, settings.trust_remote_code
        )
        # The engine may fail first, and then nobody waits for this.
        self.loaded.add_done_callback(lambda done: done.cancelled() or done.exception())

    @property
    def on_disk(self) -> dict[str, object]:
        """The options that name the finished download."""
        return {
            "repo_id": str(self._fine_tune or self.folder),
            "revision": None,
            "base_model": str(self.folder) if self._fine_tune else None,
            "adapters": tuple((name, str(folder)) for name, folder in self._adapters.items()),
        }

    def raise_if_unreadable(self) -> None:
        if self.loaded.done():
            self.loaded.result()

    def _load(
        self, chosen: PromptFormat | None, trust_remote_code: bool
    ) -> tuple[Vocabulary, ChatTemplate | None, tuple[str, ...]]:
        if self._fine_tune:
            vocabulary = adapters_vocabulary(self._fine_tune, self.folder, trust_remote_code)
        else:
            vocabulary = Vocabulary.load(self.folder, trust_remote_code)
        for name, folder in self._adapters.items():
            own = adapters_vocabulary(folder, self.folder, trust_remote_code)
            require_same_tokens(name, own, vocabulary)
            self.of_adapters[name] = own, choose_template(own, self.name, chosen)[0]
        return vocabulary, *choose_template(vocabulary, self.name, chosen)


class LocalBackend:
    def __init__(self, settings: ModelSettings, hub_token: str | None) -> None:
        self._settings = settings.model_copy(update={"upstream_key": None})
        self._hub_token = hub_token
        self._text: _ModelText | None = None
        self._on_disk: dict[str, object] = {}
        self._serving: _Serving | None = None
        self._failed: Level | None = None  # only the levels below this one are used
        self._step_downs: tuple[str, ...] = ()  # as notes
        self._last_crash = -float("inf")
        self.status = Status()

    @property
    def model(self) -> ModelInfo:
        return self._ready().model

    @property
    def memory(self) -> Memory | None:
        return self._serving.client.memory if self._serving else None

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        serving = self._ready()
        model = serving.model.named(request.model).name
        return await serving.client.prepare(replace(request, model=model))

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        return await on_thread(self._ready().prompts.tokenize, prompt)

    async def decode(self, tokens: Sequence[int]) -> str:
        return await on_thread(self._ready().prompts.decode, tokens)

    def _ready(self) -> _Serving:
        if self._serving is None:
            raise NotReadyError(
                f"The model is not ready: {self.status.stage}. GET /health shows the progress."
            )
        return self._serving

    async def run(self) -> None:
        try:
            formats.check_raw_option(self._settings.raw_prompt_format)
            option = self._settings.prompt_format
            await self._load_and_serve(formats.from_option(option) if option else None)
        except ColabLLMError:
            self.status = replace(self.status, stage="failed", progress=None)
            raise
        except asyncio.CancelledError:
            self.status = replace(self.status, stage="stopped", progress=None)
            raise

    async def _load_and_serve(self, chosen: PromptFormat | None) -> NoReturn:
        """A step down is kept for later runs only if the lower level then serves."""
        failed, notes = self._failed, self._step_downs
        while True:
            self.status = Status(notes=(self._text.notes if self._text else ()) + notes)
            end = await self._run_engine(failed, chosen)
            if end.served:
                self._failed, self._step_downs = failed, notes
                self._count_crash(end)
                raise self._crash(end)
            log.warning("The engine stopped while %s: %s", self.status.stage, end.cause)
            if end.cause == KILLED or not self._can_step_down(end):
                raise self._crash(end)
            failed, notes = end.self_test.level, (*notes, _step_down_note(end))

    def _count_crash(self, end: _EngineEnded) -> None:
        now = time.monotonic()
        is_second = now - self._last_crash <= CRASH_MEMORY
        self._last_crash = now
        if is_second and self._can_step_down(end) and _OUT_OF_MEMORY not in end.cause:
            self._failed, self._last_crash = end.self_test.level, -float("inf")
            self._step_downs += (_step_down_note(end),)

    def _can_step_down(self, end: _EngineEnded) -> bool:
        return self._settings.kernels == "auto" and end.self_test.level not in (None, "torch")

    def _crash(self, end: _EngineEnded) -> CrashError:
        when = "serving" if end.served else self.status.stage
        summary = f"The engine failed while {when} ({end.public_cause})."
        message = f"The engine failed while {when} ({end.cause})."
        kernels = self._settings.kernels
        if _OUT_OF_MEMORY in end.cause and end.served:
            message += " Lower --cache-tokens, or end other programs that use the GPU."
        elif (
            kernels != "auto" and end.self_test.level not in (None, "torch") and end.cause != KILLED
        ):
            message = (
                f"With --kernels {kernels}, {end.self_test.what} failed ({end.cause}). "
                "Use --kernels auto to step down."
            )
        return CrashError(summary, f"{message} The details are in {self._settings.log_file}.")

    async def _run_engine(self, failed: Level | None, chosen: PromptFormat | None) -> _EngineEnded:
        self_test, cause, client = SelfTesting(None), None, None
        async with running_worker("colab_llm.engine.worker.main", self._hub_token) as engine:
            # A restart takes the files that are there: the Hub may be away, or the branch moved.
            engine.send(Boot(self._settings.model_copy(update=self._on_disk), failed))
            # While the engine does its own imports, which leave a core idle.
            (thread := ThreadPoolExecutor(1)).submit(import_transformers)
            try:
                async for message in engine:
                    match message:
                        case list() if client:
                            client.deliver(message)
                        case Heartbeat() if client:
                            engine.patience, client.memory = message.patience, message.memory
                        case Located(_, at) if self._text and self._text.folder == at.absolute():
                            text = self._text
                        case Located():
                            text = self._text = _ModelText(message, chosen, self._settings, thread)
                            self._note(text.notes)
                        case Progress(stage, done):
                            text.raise_if_unreadable()
                            if stage == "loading":
                                self._on_disk = text.on_disk
                            self.status = replace(self.status, stage=stage, progress=done)
                        case SelfTesting():
                            self_test = message
                        case Ready(level=level, notes=notes):
                            client = await self._open(engine, text, message)
                            self_test = SelfTesting(level, "serving")
                            self.status = Status("ready", 1, level, self.status.notes + notes)
                        case Failed(EngineError() as error):
                            cause = str(error)
                        case Failed(error):
                            raise error
                served = client is not None
                if cause:
                    return _EngineEnded(cause, self_test, served, in_its_own_words=True)
                return _EngineEnded(await engine.cause_of_death(), self_test, served)
            finally:
                thread.shutdown(wait=False)
                self._serving = None
                if client:  # /health must not say ready while the process is being ended
                    self.status = Status(notes=self.status.notes)
                    client.abort()

    def _note(self, notes: tuple[str, ...]) -> None:
        self.status = replace(self.status, notes=self.status.notes + notes)

    async def _image_layouts(
        self, text: _ModelText, vocabulary: Vocabulary, ready: Ready
    ) -> ImageLayouts | None:
        if not ready.sees:
            return None
        try:
            return await on_thread(
                ImageLayouts, text.folder, *ready.sees, vocabulary, ready.context
            )
        except Exception as error:  # transformers' own code may fail in any way
            log.exception("The model's processor cannot be loaded.")
            self._note(
                (f"The model takes no images: its processor raised {type(error).__name__}.",)
            )
            return None

    async def _open(self, engine: Worker, text: _ModelText, ready: Ready) -> EngineClient:
        settings, defaults = self._settings, text.defaults
        vocabulary, template, notes = await text.loaded
        if settings.raw_prompt_format == "chat" and not template:
            raise SettingsError(
                "--raw-prompt-format chat needs a chat template, and this model has none. "
                "Add --prompt-format."
            )
        self._note(notes)
        layouts = await self._image_layouts(text, vocabulary, ready)

        def prompts_of(vocabulary: Vocabulary, template: ChatTemplate | None) -> Prompts:
            return Prompts(
                vocabulary,
                ready.context,
                ready.vocabulary,
                settings.thinking,
                template,
                settings.raw_prompt_format,
                defaults.stop_strings,
                layouts,
            )

        def info_of(name: str, template: ChatTemplate | None) -> ModelInfo:
            return ModelInfo(
                name,
                ready.device,
                ready.context,
                defaults.sampling,
                int(time.time()),
                sees=layouts is not None,
                thinks=bool(template and (template.tags or template.channels)),
            )

        prompts = prompts_of(vocabulary, template)
        adapters = {name: prompts_of(*own) for name, own in text.of_adapters.items()}
        client = EngineClient(engine.send, prompts, defaults.end_tokens, ready, settings, adapters)
        beside = tuple(info_of(name, own) for name, (_, own) in text.of_adapters.items())
        info = replace(info_of(text.name, template), adapters=beside)
        self._serving = _Serving(info, prompts, client)
        return client
