"""From weights on disk to an engine that is ready: load, check, and size the cache."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from threading import Event

import torch

from colab_llm.engine.block_manager import BlockManager
from colab_llm.engine.engine import Engine
from colab_llm.engine.images import ImageEncoder
from colab_llm.engine.messages import FromEngine, Progress, Ready
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.speculation.draft_model import DraftModelProposer
from colab_llm.engine.speculation.multi_token import KEPT_STATES, MultiTokenProposer
from colab_llm.engine.worker import self_tests
from colab_llm.engine.worker.precompile import expected_shapes
from colab_llm.errors import ModelError, SettingsError
from colab_llm.hub.fit import TOWER_WORKING_BYTES, state_slots
from colab_llm.hub.plan import Plan, too_large
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.blocks import BLOCK_SIZE, MAX_SEQUENCES, CacheSize, blocks_for
from colab_llm.kernels.device import Device, kernels_at
from colab_llm.model.adapters import AdaptedWeights, Adapter
from colab_llm.model.base import Model
from colab_llm.model.cache_size import CacheCost
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.config import cause
from colab_llm.model.fused import FusedModel
from colab_llm.model.loader import load_model
from colab_llm.model.multi_token import MultiTokenHead, load_head
from colab_llm.model.vision import VisionTower
from colab_llm.model.weights import OpenWeights, Weights
from colab_llm.settings import Level, ModelSettings

log = logging.getLogger(__name__)


def _tokens_in(size: CacheSize) -> int:
    return (size.blocks - 1) * BLOCK_SIZE  # without the null block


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
        self._tower: VisionTower | None = None
        self._tower_notes: list[str] = []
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
            models[0], images = self._with_tower(models[0], plan)
            model = models[0]
            self._refuse_what_cannot_be_honoured(models)
            if plan.fit.multi_token_head and isinstance(model, FusedModel):
                with self._tests.blaming(self._ungraphed, "loading the multi-token head"):
                    models += self._load_head(plan, model)
            self._say(Progress("warming up"))
            sampler = Sampler(model.vocabulary, model.device, model.kernels)
            size = self._cache_size(models, sampler, plan.context)
            context, running = min(plan.context, _tokens_in(size)), min(size.slots, MAX_SEQUENCES)
            runner = self._runner(model, size, context)
            drafts = [self._runner(each, CacheSize(size.blocks), context) for each in models[1:]]
        except torch.OutOfMemoryError as error:
            raise too_large(self._device, "its memory ran out while loading") from error
        if context < (self._settings.max_seq_len or 0):
            raise SettingsError(f"The cache holds {context} tokens. Lower --max-seq-len to that.")
        notes = list(self._notes(model, running))
        if context < plan.context:
            notes.append(f"The cache holds {context} tokens of the model's {plan.context}.")
        long_after = model.longrope.threshold if model.longrope else None
        blocks = BlockManager(
            size, model.window, bool(model.recurrent), model.supports_prefix_cache
        )
        scheduler = Scheduler(blocks, self._chunk(model), running, long_after)
        proposer = DraftModelProposer(drafts[0], sampler) if drafts else None
        if isinstance(models[-1], MultiTokenHead):
            proposer = MultiTokenProposer(drafts[0], sampler, size.slots)
        engine = Engine(runner, sampler, scheduler, self._settings.speculate, proposer, images)
        name, level = self._device.name, self._level_of(model)
        sees = (plan.config.model_type, self._tower.image_token) if self._tower else None
        ready = Ready(name, level, context, model.vocabulary, tuple(notes), model.depth, sees)
        return engine, ready

    def _load(self, plan: Plan) -> Model:
        self._say(Progress("loading", 0))
        device, kernels = self._device.where, self._kernels()
        return load_model(
            plan.config,
            self._checkpoint(plan),
            plan.reader,
            kernels,
            lambda done: self._say(Progress("loading", done)),
            plan.quantize,
            partial(self._tests.run, kernels, device),
            self._open_weights(plan),
        )

    def _open_weights(self, plan: Plan) -> OpenWeights:
        where = self._device.where
        adapters = [Adapter(each.name, each.config, each.file, where) for each in plan.all_adapters]
        if not adapters:
            return Weights
        return partial(AdaptedWeights, adapters=adapters, beside_base=not plan.fine_tune)

    def _with_tower(self, model: Model, plan: Plan) -> tuple[Model, ImageEncoder | None]:
        """A tower that cannot be loaded is left out, since the text side serves without it."""
        if not plan.fit.sees:
            return model, None
        folder, dtype = plan.source.folder, model.kernels.dtype
        try:
            stored = self._checkpoint(plan), plan.reader, dtype, self._open_weights(plan)
            tower = VisionTower(plan.config, folder, *stored)
            model, self._tower = tower.joined(model), tower
        except Exception as error:  # transformers' own code may fail in any way
            log.exception("The vision tower is left out")
            self._tower_notes.append(f"The model takes no images here. {cause(error)[:200]}")
            return model, None
        return model, ImageEncoder(tower)

    def _load_head(self, plan: Plan, model: FusedModel) -> list[Model]:
        """Nothing if it cannot be read, as the model answers the same without it."""
        rows = self._chunk(model) + MAX_SEQUENCES * KEPT_STATES
        test = partial(self._tests.run, model.kernels, model.device)
        try:
            return [
                load_head(model, self._checkpoint(plan), plan.reader, plan.quantize, rows, test)
            ]
        except ModelError as error:
            log.warning("The multi-token head is left out: %s", error)
            return []

    def _checkpoint(self, plan: Plan) -> Checkpoint:
        return Checkpoint([plan.source.folder / name for name in plan.files], self._device.where)

    def _kernels(self) -> KernelBackend:
        level, precision = self._level, self._settings.dtype
        if precision == "auto" and level == "torch" and not self._device.is_gpu:
            precision = "float32"  # torch is slow in 16 bits on a CPU
        dtype, eight_bit_cache = self._device.dtype(precision), self._settings.kv_cache == "8bit"
        blamed: Level = level if level in ("numba", "torch") else "dequantize"
        with self._tests.blaming(blamed, f"importing {'Numba' if level == 'numba' else 'Triton'}"):
            return kernels_at(level, dtype, eight_bit_cache)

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
            keeps_state = not each.supports_prefix_cache or (
                each.recurrent and each is not models[0]
            )
            if len(models) > 1 and keeps_state:
                raise SettingsError(
                    f"The {which} cannot take back a rejected draft token: "
                    f"{each.no_graphs_reason or 'its recurrent layers keep state'}. "
                    "Drop --draft-model."
                )

    def _cache_size(self, models: Sequence[Model], sampler: Sampler, context: int) -> CacheSize:
        """Out of the memory that steps leave free."""
        self._release_memory()
        slots = state_slots(self._device, self._device.free_bytes(), models[0].state_bytes)
        size = self._cache_that_fits(models, context, slots)
        if self._device.is_gpu:
            # Graphs hold the cache's address, so these serve only to be measured.
            context = min(context, _tokens_in(size))
            runners = [self._runner(each, CacheSize(0), context) for each in models]
            with self._tests.blaming(self._ungraphed, "the largest step"):
                self_tests.run_largest_step(runners[0], sampler, self._chunk(models[0]), context)
            held = self_tests.REPLAY_BLOCKS if models[0].recurrent else 0  # slots, by those runners
            size = self._cache_that_fits(models, context, slots - held)
            del runners
            self._release_memory()
        most = blocks_for(self._settings.cache_tokens or _tokens_in(size))
        if not models[0].supports_prefix_cache:  # so any more would never be used
            most = min(most, min(slots, MAX_SEQUENCES) * blocks_for(context))
        return CacheSize(min(size.blocks, most + 1), min(size.window_blocks, most + 1), slots)

    def _cache_that_fits(self, models: Sequence[Model], context: int, slots: int) -> CacheSize:
        model, windowed = models[0], models[0].window_block_bytes
        free = self._device.free_bytes() - (TOWER_WORKING_BYTES if self._tower else 0)
        room = self._device.cache_bytes(free) - slots * model.state_bytes
        full = sum(each.block_bytes for each in models) - windowed
        cost = CacheCost(full, windowed, (model.window or 0) + self._chunk(model))
        blocks, window_blocks = cost.split(room, context) if full + windowed else (0, 0)
        if not full + windowed:  # every layer is recurrent, so blocks only count tokens
            blocks = slots * blocks_for(context) + self_tests.REPLAY_BLOCKS
        if blocks <= self_tests.REPLAY_BLOCKS:
            raise too_large(self._device, "its weights leave no memory for the cache")
        return CacheSize(blocks, window_blocks, slots)

    def _runner(self, model: Model, size: CacheSize, context: int) -> ModelRunner:
        least = self_tests.REPLAY_BLOCKS
        window_blocks = size.window_blocks and max(size.window_blocks, least)
        size = CacheSize(max(size.blocks, least), window_blocks, max(size.slots, least))
        runner = ModelRunner(model, size)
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
        unsplit = self._tower.unsplit_tokens if self._tower else 0
        return model.prefill_chunk(max(self._device.chunk, unsplit))

    def _notes(self, model: Model, running: int) -> Iterator[str]:
        levels, limit = self._device.levels(model.kernels.dtype)
        if limit and self._device.is_gpu:
            yield f"The fastest level here is {levels[0]}: {limit}."
        yield from model.notes()
        yield from self._tower_notes
        if self._level_of(model) != self._level and model.attention:
            yield f"It runs without CUDA graphs: {model.no_graphs_reason}."
        if not model.supports_prefix_cache:
            yield "The prefix cache and speculation are off: the model's state cannot be rewound."
        if running < MAX_SEQUENCES:
            yield f"The memory holds the state of {running} answers at once. Others wait."
