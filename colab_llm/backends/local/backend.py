"""The backend that runs our own engine, and keeps it running."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.backends.local.client import EngineClient
from colab_llm.chat import formats
from colab_llm.chat.formats import PromptFormat
from colab_llm.chat.prompts import Prompts
from colab_llm.chat.template import ChatTemplate, choose_template
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.engine.messages import Boot, Failed, Heartbeat, Located, Progress, Ready, SelfTesting
from colab_llm.errors import ColabLLMError, EngineError, NotReadyError, SettingsError
from colab_llm.generation import Chat, Event, Request
from colab_llm.memory import Memory
from colab_llm.model.defaults import read_defaults
from colab_llm.processes.worker import KILLED, EngineProcess, engine_process
from colab_llm.settings import SECRETS, Level, Settings

log = logging.getLogger(__name__)
CRASH_MEMORY = 600  # seconds within which a second crash counts against the kernel level


@dataclass(frozen=True)
class _EngineEnded:
    cause: str
    trial: SelfTesting
    served: bool


@dataclass(frozen=True)
class _Serving:
    model: ModelInfo
    prompts: Prompts
    jobs: EngineClient


class _ModelText:
    """The server's half of the model. Its tokenizer loads on a thread while the weights arrive."""

    def __init__(self, located: Located, chosen: PromptFormat | None, settings: Settings) -> None:
        self.name, self.folder = located.name, located.folder.absolute()
        self.defaults = read_defaults(self.folder)
        self.notes = located.notes + self.defaults.notes
        self.loaded = asyncio.get_running_loop().run_in_executor(
            None, self._load, chosen, settings.trust_remote_code
        )
        # The engine may fail first, and then nobody waits for this.
        self.loaded.add_done_callback(lambda done: done.cancelled() or done.exception())

    def raise_if_unreadable(self) -> None:
        if self.loaded.done():
            self.loaded.result()

    def _load(
        self, chosen: PromptFormat | None, trust_remote_code: bool
    ) -> tuple[Vocabulary, ChatTemplate | None, tuple[str, ...]]:
        vocabulary = Vocabulary.load(self.folder, trust_remote_code)
        return vocabulary, *choose_template(vocabulary, self.name, chosen)


class LocalBackend:
    def __init__(self, settings: Settings, hub_token: str | None) -> None:
        self._settings = settings.model_copy(update=dict.fromkeys(SECRETS))
        self._hub_token = hub_token
        self._text: _ModelText | None = None
        self._on_disk: dict[str, str | None] = {}  # the options that name the finished download
        self._serving: _Serving | None = None
        self.status = Status()

    @property
    def model(self) -> ModelInfo:
        return self._ready().model

    @property
    def memory(self) -> Memory | None:
        return self._serving.jobs.memory if self._serving else None

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        return await self._ready().jobs.prepare(request)

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        return await asyncio.to_thread(self._ready().prompts.tokenize, prompt)

    async def decode(self, tokens: Sequence[int]) -> str:
        return await asyncio.to_thread(self._ready().prompts.decode, tokens)

    def _ready(self) -> _Serving:
        if self._serving is None:
            raise NotReadyError(
                f"The model is not ready: {self.status.stage}. GET /health shows the progress."
            )
        return self._serving

    async def run(self) -> None:
        failed: Level | None = None
        notes: tuple[str, ...] = ()
        last_crash = -float("inf")
        try:
            formats.check_raw_option(self._settings.raw_prompt_format)
            option = self._settings.prompt_format
            chosen = formats.from_option(option) if option else None
            while True:
                self.status = Status(notes=(self._text.notes if self._text else ()) + notes)
                end = await self._run_engine(failed, chosen)
                when = "serving" if end.served else self.status.stage
                log.warning("The engine stopped while %s: %s", when, end.cause)
                if end.served and time.monotonic() - last_crash > CRASH_MEMORY:
                    last_crash = time.monotonic()
                    continue
                failed, last_crash = self._level_to_drop(end), -float("inf")
                notes += (f"Stepped down from {failed}: {end.trial.what} failed ({end.cause}).",)
        except ColabLLMError:
            self.status = replace(self.status, stage="failed", progress=None)
            raise
        except asyncio.CancelledError:
            self.status = replace(self.status, stage="stopped", progress=None)
            raise

    def _level_to_drop(self, end: _EngineEnded) -> Level:
        """Raises EngineError if no plainer level could help."""
        level, details = end.trial.level, f"The details are in {self._settings.log_file}."
        if end.served and "out of memory" in end.cause:
            raise EngineError(
                "The engine ran out of memory twice in ten minutes. Lower --cache-tokens, or end "
                f"other programs that use the GPU. {details}"
            )
        if level in (None, "torch") or (end.cause == KILLED and not end.served):
            when = "twice in ten minutes" if end.served else f"while {self.status.stage}"
            raise EngineError(f"The engine failed {when} ({end.cause}). {details}")
        if self._settings.kernels != "auto":
            raise EngineError(
                f"With --kernels {self._settings.kernels}, {end.trial.what} failed ({end.cause}). "
                f"Use --kernels auto to step down. {details}"
            )
        return level

    async def _run_engine(self, failed: Level | None, chosen: PromptFormat | None) -> _EngineEnded:
        trial, cause, jobs = SelfTesting(None), None, None
        async with engine_process(self._hub_token) as engine:
            # A restart takes the files that are there: the Hub may be away, or the branch moved.
            engine.send(Boot(self._settings.model_copy(update=self._on_disk), failed))
            try:
                async for message in engine:
                    match message:
                        case list() | Heartbeat() if jobs:
                            jobs.deliver(message)
                        case Located(_, at) if self._text and self._text.folder == at.absolute():
                            text = self._text
                        case Located():
                            text = self._text = _ModelText(message, chosen, self._settings)
                            self._note(text.notes)
                        case Progress(stage, done):
                            text.raise_if_unreadable()
                            if stage == "loading":
                                self._on_disk = {"repo_id": str(text.folder), "revision": None}
                            self.status = replace(self.status, stage=stage, progress=done)
                        case SelfTesting():
                            trial = message
                        case Ready(level=level, notes=notes):
                            jobs = await self._open(engine, text, message)
                            trial = SelfTesting(level, "serving")
                            self.status = Status("ready", 1, level, self.status.notes + notes)
                        case Failed(EngineError() as error):
                            cause = str(error)
                        case Failed(error):
                            raise error
                return _EngineEnded(cause or await engine.cause_of_death(), trial, jobs is not None)
            finally:
                self._serving = None
                if jobs:  # /health must not say ready while the process is being ended
                    self.status = Status(notes=self.status.notes)
                    jobs.abort()

    def _note(self, notes: tuple[str, ...]) -> None:
        self.status = replace(self.status, notes=self.status.notes + notes)

    async def _open(self, engine: EngineProcess, text: _ModelText, ready: Ready) -> EngineClient:
        settings, defaults = self._settings, text.defaults
        vocabulary, template, notes = await text.loaded
        if settings.raw_prompt_format == "chat" and not template:
            raise SettingsError(
                "--raw-prompt-format chat needs a chat template, and this model has none. "
                "Add --prompt-format."
            )
        self._note(notes)
        prompts = Prompts(
            vocabulary,
            ready.context,
            ready.vocabulary,
            settings.thinking,
            template,
            settings.raw_prompt_format,
            defaults.stop_strings,
        )
        jobs = EngineClient(engine.send, prompts, defaults.end_tokens, ready, settings)
        info = ModelInfo(
            text.name, ready.device, ready.context, defaults.sampling, int(time.time())
        )
        self._serving = _Serving(info, prompts, jobs)
        return jobs
