"""From weights on disk to an engine that is ready: load, check, and size the cache."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from threading import Event

import torch

from colab_llm.engine.engine import Engine
from colab_llm.engine.messages import FromEngine, Progress, Ready
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.speculation.draft_model import DraftModelProposer
from colab_llm.engine.worker import self_tests
from colab_llm.engine.worker.precompile import expected_shapes
from colab_llm.errors import SettingsError
from colab_llm.hub.fit import max_running
from colab_llm.hub.plan import Plan, too_large
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.blocks import BLOCK_SIZE, MAX_SEQUENCES, blocks_for
from colab_llm.kernels.device import Device, kernels_at
from colab_llm.model.base import Model
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.loader import load_model
from colab_llm.settings import Level, ModelSettings


class Startup:
    def __init__(
        self,
        settings: ModelSettings,
        device: Device,
        level: Level,
        say: Callable[[FromEngine], None],
    ) -> None:
        self._settings, self._device, self._level, self._say = settings, device, level, say
        self._tests = self_tests.SelfTests(say)
        self._ungraphed: Level = "eager" if level == "graphs" else level

    def compile_ahead(self, plan: Plan, downloaded: Event) -> None:
        kernels = self._kernels()
        shapes = takewhile(lambda _: not downloaded.is_set(), expected_shapes(plan))
        self._tests.run(kernels, self._device.where, shapes)

    def run(self, plan: Plan) -> tuple[Engine, Ready]:
        torch.manual_seed(0)  # so that a check ends the same way at every start
        try:
            # Choosing a model's path runs the kernels on its own weights.
            with self._tests.blaming(self._ungraphed, "loading the weights"):
                models = [self._load(each) for each in plan.with_draft]
            model = models[0]
            self._refuse_what_cannot_be_honoured(models)
            self._say(Progress("warming up"))
            sampler = Sampler(model.vocabulary, model.device)
            running = self._max_running(model)
            blocks = self._count_blocks(models, sampler, plan.context, running)
            context = min(plan.context, blocks * BLOCK_SIZE)
            runner, *drafts = (self._runner(each, blocks + 1, context) for each in models)
        except torch.OutOfMemoryError as error:
            raise too_large(self._device, "its memory ran out while loading") from error
        if context < (self._settings.max_seq_len or 0):
            raise SettingsError(f"The cache holds {context} tokens. Lower --max-seq-len to that.")
        notes = list(self._notes(model, running))
        if context < plan.context:
            notes.append(f"The cache holds {context} tokens of the model's {plan.context}.")
        long_after = model.longrope.threshold if model.longrope else None
        scheduler = Scheduler(  # with the null block
            blocks + 1,
            self._chunk(model),
            running,
            model.supports_prefix_cache,
            long_after=long_after,
        )
        proposer = DraftModelProposer(drafts[0], sampler) if drafts else None
        engine = Engine(runner, sampler, scheduler, self._settings.speculate, proposer)
        name, level = self._device.name, self._level_of(model)
        return engine, Ready(name, level, context, model.vocabulary, tuple(notes), model.depth)

    def _load(self, plan: Plan) -> Model:
        self._say(Progress("loading", 0))
        device, kernels = self._device.where, self._kernels()
        return load_model(
            plan.config,
            Checkpoint([plan.source.folder / name for name in plan.files], device),
            plan.reader,
            kernels,
            lambda done: self._say(Progress("loading", done)),
            plan.quantize,
            partial(self._tests.run, kernels, device),
        )

    def _kernels(self) -> KernelBackend:
        device, precision = self._device, self._settings.dtype
        cpu_int4 = not device.is_gpu and precision in ("auto", "bfloat16")
        eight_bit_cache = self._settings.kv_cache == "8bit"
        blamed: Level = "torch" if self._level == "torch" else "dequantize"
        with self._tests.blaming(blamed, "importing Triton"):
            return kernels_at(self._level, device.dtype(precision), eight_bit_cache, cpu_int4)

    def _refuse_what_cannot_be_honoured(self, models: Sequence[Model]) -> None:
        settings, reason = self._settings, models[0].no_graphs_reason
        if settings.kernels == "graphs" and reason:
            raise SettingsError(
                f"--kernels graphs cannot run this model: {reason}. Use --kernels auto."
            )
        if settings.kv_cache == "8bit" and not models[0].attention:
            raise SettingsError(
                f"This model runs on transformers' own cache: {reason}. Drop --kv-cache."
            )
        for each, which in zip(models, ("model", "draft model"), strict=False):
            if len(models) > 1 and not each.supports_prefix_cache:
                raise SettingsError(
                    f"The {which} cannot take back a rejected draft token: "
                    f"{each.no_graphs_reason}. Drop --draft-model."
                )

    def _max_running(self, model: Model) -> int:
        self._release_memory()
        return max_running(self._device, self._device.free_bytes(), model.state_bytes)

    def _count_blocks(
        self, models: Sequence[Model], sampler: Sampler, context: int, running: int
    ) -> int:
        """How many blocks sequences may have, out of the memory that steps leave free."""
        blocks = self._blocks_that_fit(models, running)
        if self._device.is_gpu:
            # Graphs hold the cache's address, so these serve only to be measured.
            context = min(context, blocks * BLOCK_SIZE)
            runners = [self._runner(each, self_tests.REPLAY_BLOCKS, context) for each in models]
            with self._tests.blaming(self._ungraphed, "the largest step"):
                self_tests.run_largest_step(runners[0], sampler, self._chunk(models[0]), context)
            blocks = self._blocks_that_fit(models, running)
            del runners
            self._release_memory()
        # No prefix is kept, and a recurrent model's blocks cost nothing.
        if not models[0].supports_prefix_cache:
            blocks = min(blocks, running * blocks_for(context))
        return min(blocks, blocks_for(self._settings.cache_tokens or blocks * BLOCK_SIZE))

    def _blocks_that_fit(self, models: Sequence[Model], running: int) -> int:
        room = self._device.cache_bytes(self._device.free_bytes())
        room -= running * models[0].state_bytes
        blocks = room // sum(model.block_bytes for model in models) - 1
        if blocks < self_tests.REPLAY_BLOCKS:
            raise too_large(self._device, "its weights leave no memory for the cache")
        return blocks

    def _runner(self, model: Model, blocks: int, context: int) -> ModelRunner:
        runner = ModelRunner(model, max(blocks, self_tests.REPLAY_BLOCKS))
        if self._level_of(model) == "graphs":
            with self._tests.blaming("graphs", "CUDA graphs"):
                runner.capture_graphs(context)
                self_tests.check_replay(runner)
        return runner

    def _release_memory(self) -> None:
        if self._device.is_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def _level_of(self, model: Model) -> Level:
        return self._ungraphed if model.no_graphs_reason else self._level

    def _chunk(self, model: Model) -> int:
        return model.prefill_chunk(self._device.chunk)

    def _notes(self, model: Model, running: int) -> Iterator[str]:
        levels, limit = self._device.levels(model.kernels.dtype)
        if limit and self._device.is_gpu:
            yield f"The fastest level here is {levels[0]}: {limit}."
        yield from model.notes()
        if self._level_of(model) != self._level and model.attention:
            yield f"It runs without CUDA graphs: {model.no_graphs_reason}."
        if not model.supports_prefix_cache:
            yield "The prefix cache and speculation are off: the model's state cannot be rewound."
        if running < MAX_SEQUENCES:
            yield f"The memory holds the state of {running} answers at once. Others wait."
