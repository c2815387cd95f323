"""From weights on disk to an engine that is ready: load, check, and size the cache."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from threading import Event

import torch

from colab_llm.engine.engine import Engine
from colab_llm.engine.messages import FromEngine, Progress, Ready, Trying
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.worker import self_tests
from colab_llm.engine.worker.precompile import early_trials
from colab_llm.errors import SettingsError
from colab_llm.hub.plan import Plan, too_large
from colab_llm.kernels.backend import Kernels, kernels_at
from colab_llm.kernels.blocks import FLAT_TOKENS, PAGE, pages_for
from colab_llm.kernels.device import Device
from colab_llm.kernels.linear_checks import slow_note
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.decoder import Decoder, PlainDecoder
from colab_llm.model.loader import linears, load_decoder
from colab_llm.settings import Level, Settings

PLAIN_CHUNK = 256  # prompt tokens a step: transformers' own attention holds all their scores


class Startup:
    def __init__(
        self, settings: Settings, device: Device, level: Level, say: Callable[[FromEngine], None]
    ) -> None:
        self._settings, self._device, self._level, self._say = settings, device, level, say
        self._trial = Trying(None)
        self._ungraphed: Level = "eager" if level == "graphs" else level

    def compile_ahead(self, plan: Plan, downloaded: Event) -> None:
        kernels = self._kernels()
        cache = self._cache_dtype(kernels)
        for trial in early_trials(plan, kernels, cache, self._device.where, self._trying):
            if downloaded.is_set():
                break
            trial()

    def run(self, plan: Plan) -> tuple[Engine, Ready]:
        torch.manual_seed(0)  # so that a check ends the same way at every start
        try:
            # Choosing a model's path runs the kernels on its own weights.
            with self._trying(self._ungraphed, "loading the weights"):
                decoders = [self._load(each) for each in plan.with_draft]
            decoder = decoders[0]
            self._refuse_what_cannot_be_honoured(decoders)
            self._say(Progress("warming up"))
            sampler = Sampler(decoder.vocabulary, decoder.device)
            running = self._most_running(decoder)
            pages = self._count_pages(decoders, sampler, plan.context, running)
            context = min(plan.context, pages * PAGE)
            runner, *drafts = (self._runner(each, pages + 1, context) for each in decoders)
        except torch.OutOfMemoryError as error:
            raise too_large(self._device, "its memory ran out while loading") from error
        if context < (self._settings.max_seq_len or 0):
            raise SettingsError(f"The cache holds {context} tokens. Lower --max-seq-len to that.")
        notes = list(self._notes(decoder, running))
        if context < plan.context:
            notes.append(f"The cache holds {context} tokens of the model's {plan.context}.")
        long_after = decoder.longrope.threshold if decoder.longrope else None
        scheduler = Scheduler(  # with the scratch page
            pages + 1, self._chunk(decoder), running, decoder.rewinds, long_after=long_after
        )
        engine = Engine(runner, sampler, scheduler, self._settings.speculate, *drafts)
        name, level = self._device.name, self._level_of(decoder)
        return engine, Ready(name, level, context, decoder.vocabulary, tuple(notes), runner.depth)

    def _load(self, plan: Plan) -> Decoder:
        self._say(Progress("loading", 0))
        device, kernels = self._device, self._kernels()
        decoder = load_decoder(
            plan.config,
            Checkpoint([plan.source.folder / name for name in plan.files], device.where),
            plan.reader,
            kernels,
            lambda done: self._say(Progress("loading", done)),
            plan.quantize,
            partial(self_tests.check_linears, kernels, device.where, self._trying),
        )
        decoder = replace(decoder, cache_dtype=self._cache_dtype(kernels))
        self_tests.check_kernels(decoder, self._trying)
        return decoder

    def _kernels(self) -> Kernels:
        if self._level != "torch":
            with self._trying("dequantize", "importing Triton"):
                importlib.import_module("colab_llm.kernels.triton.ptx")
        device, precision = self._device, self._settings.dtype
        cpu_int4 = not device.is_gpu and precision in ("auto", "bfloat16")
        return kernels_at(self._level, device.dtype(precision), cpu_int4)

    def _cache_dtype(self, kernels: Kernels) -> torch.dtype:
        return torch.uint8 if self._settings.kv_cache == "8bit" else kernels.dtype

    def _refuse_what_cannot_be_honoured(self, decoders: Sequence[Decoder]) -> None:
        decoder, settings = decoders[0], self._settings
        if settings.kernels == "graphs" and decoder.waits:
            raise SettingsError(
                f"--kernels graphs cannot run this model: {decoder.waits}. Use --kernels auto."
            )
        if settings.kv_cache == "8bit" and isinstance(decoder, PlainDecoder):
            raise SettingsError(
                f"This model runs on transformers' own cache: {decoder.waits}. Drop --kv-cache."
            )
        for each, which in zip(decoders, ("model", "draft model"), strict=False):
            if len(decoders) > 1 and not each.rewinds:
                raise SettingsError(
                    f"The {which} cannot take back a wrong guess: {each.waits}. Drop --draft-model."
                )

    def _most_running(self, decoder: Decoder) -> int:
        """What sequences keep beside their pages may take a third of the cache's memory."""
        self._release_memory()
        room = self._device.cache_bytes(self._device.free_bytes()) // 3
        return max(1, min(FLAT_TOKENS, room // max(1, decoder.state_bytes)))

    def _count_pages(
        self, decoders: Sequence[Decoder], sampler: Sampler, context: int, running: int
    ) -> int:
        """How many pages sequences may have, out of the memory that steps leave free."""
        pages = self._pages_that_fit(decoders, running)
        if self._device.is_gpu:
            # Graphs hold the cache's address, so these serve only to be measured.
            context = min(context, pages * PAGE)
            runners = [self._runner(each, self_tests.REPLAY_PAGES, context) for each in decoders]
            with self._trying(self._ungraphed, "a trial step"):
                self_tests.run_largest_step(runners[0], sampler, self._chunk(decoders[0]), context)
            pages = self._pages_that_fit(decoders, running)
            del runners
            self._release_memory()
        if not decoders[0].rewinds:  # no prefix is kept, and a recurrent model's pages cost nothing
            pages = min(pages, running * pages_for(context))
        return min(pages, pages_for(self._settings.cache_tokens or pages * PAGE))

    def _pages_that_fit(self, decoders: Sequence[Decoder], running: int) -> int:
        room = self._device.cache_bytes(self._device.free_bytes())
        room -= running * decoders[0].state_bytes
        pages = room // sum(decoder.page_bytes for decoder in decoders) - 1
        if pages < self_tests.REPLAY_PAGES:
            raise too_large(self._device, "its weights leave no memory for the cache")
        return pages

    def _runner(self, decoder: Decoder, pages: int, context: int) -> Runner:
        runner = Runner(decoder, max(pages, self_tests.REPLAY_PAGES))
        if self._level_of(decoder) == "graphs":
            with self._trying("graphs", "CUDA graphs"):
                runner.record_graphs(context)
                self_tests.check_replay(runner)
        return runner

    def _release_memory(self) -> None:
        if self._device.is_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def _level_of(self, decoder: Decoder) -> Level:
        return self._ungraphed if decoder.waits else self._level

    def _chunk(self, decoder: Decoder) -> int:
        return PLAIN_CHUNK if isinstance(decoder, PlainDecoder) else self._device.chunk

    @contextlib.contextmanager
    def _trying(self, level: Level, what: str) -> Iterator[None]:
        """Each trial ends by reading a result back, so a GPU fault surfaces within it."""
        outer, self._trial = self._trial, Trying(level, what)
        self._say(self._trial)
        yield
        self._trial = outer
        self._say(outer)

    def _notes(self, decoder: Decoder, running: int) -> Iterator[str]:
        levels, limit = self._device.levels(decoder.kernels.dtype)
        if limit and self._device.is_gpu:
            yield f"The fastest level here is {levels[0]}: {limit}."
        if isinstance(decoder, PlainDecoder):
            yield f"This model runs a sequence at a time, which is slower: {decoder.waits}."
            if decoder.takes == "all":
                yield "Its cache did not work, so each token computes the whole text again."
        elif not decoder.fused:
            yield "This model's layers differ from the fused one, so they run unfused and slower."
        if self._level_of(decoder) != self._level and not isinstance(decoder, PlainDecoder):
            yield f"It runs without CUDA graphs: {decoder.waits}."
        if not decoder.rewinds:
            yield "The prefix cache and speculation are off: the model's state cannot be rewound."
        if running < FLAT_TOKENS:
            yield f"The memory holds the state of {running} answers at once. Others wait."
        if note := slow_note(linears(decoder.halves.tree)):
            yield note
