"""Whether a model fits a device, with how long a context, and what would fit if it does not."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from colab_llm.hub.footprint import Footprint
from colab_llm.hub.gpus import GPUS, NamedGpu
from colab_llm.kernels.blocks import MAX_SEQUENCES
from colab_llm.kernels.device import Device
from colab_llm.model.cache_size import CacheCost, attention_shapes, state_bytes
from colab_llm.settings import ModelSettings, flag

LEAST_CONTEXT = 2048  # a model fits if it has this much, unless the owner asks for another
WORKING_BYTES = 800_000_000  # a step's activations, logits and graphs. The start measures them
PREFILL_BYTES = 450_000_000  # the part of that which is in use while a prefill gathers its keys
TOWER_WORKING_BYTES = 600_000_000  # a vision tower's activations, for the largest image
SNAPSHOTS = 16  # of recurrent state, beside a full batch. A smaller one leaves room for more
RUNTIME_BYTES = 2_500_000_000  # of RAM, for Python, torch and CUDA's libraries
_BESIDE = {"embedding_model": "embedding model", "rerank_model": "reranker"}


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{math.ceil(size / 1e6)} MB"


def state_slots(device: Device, free: int, state: int) -> int:
    """What sequences keep beside their blocks may take a third of the cache's memory."""
    return max(1, min(MAX_SEQUENCES + SNAPSHOTS, device.cache_bytes(free) // 3 // max(1, state)))


@dataclass(frozen=True)
class Fit:
    """One model on one device. Every figure is an estimate."""

    settings: ModelSettings
    config: PreTrainedConfig
    footprint: Footprint
    limit: int  # the context, were memory no object
    device: Device
    dtype: torch.dtype
    free: int
    quantize: bool = False
    draft: "Fit | None" = None
    embedder: int = 0  # bytes of RAM, for the reranker too
    sees: bool = False  # the vision tower is loaded
    multi_token_head: int = 0  # bytes, where it is to be loaded
    adapter_values: int = 0

    @property
    def weights(self) -> int:
        return self.footprint.loaded(self.dtype, self.quantize)

    @property
    def tower(self) -> int:
        return self.sees * (self.footprint.tower * self.dtype.itemsize + TOWER_WORKING_BYTES)

    @property
    def adapters(self) -> int:
        return self.adapter_values * self.dtype.itemsize

    @property
    def beside(self) -> int:
        """What the other models take of the device's memory."""
        draft = self.draft.weights if self.draft else self.multi_token_head
        return self.tower + self.adapters + draft + (0 if self.device.is_gpu else self.embedder)

    @property
    def working(self) -> int:
        return self._working_at(self.context)

    @property
    def taken(self) -> int:
        return self.weights + self.beside + self.working

    @cached_property
    def state(self) -> int:
        """The recurrent state of all the sequences that may run at once."""
        each = state_bytes(self.config)
        return each * state_slots(self.device, self.free - self.weights - self.beside, each)

    @property
    def room(self) -> int:
        """Bytes for the cache."""
        return self._room_at(self.context)

    @cached_property
    def context(self) -> int:
        """The longest that fits."""
        if self.weights + self.beside + WORKING_BYTES > self.free:
            return 0
        lengths = range(1, self.limit + 1)
        return bisect_right(lengths, 0, key=lambda n: self.cache_bytes(n) - self._room_at(n))

    def cache_bytes(self, tokens: int) -> int:
        return self._cache_cost.of_sequence(tokens)

    @cached_property
    def _cache_cost(self) -> CacheCost:
        dtype = torch.uint8 if self.settings.kv_cache == "8bit" else self.dtype
        cost = CacheCost.of(self.config, dtype, self.device.chunk)
        if self.multi_token_head:  # one more layer
            return cost.beside(CacheCost(cost.full // len([*attention_shapes(self.config)])))
        return cost.beside(self.draft._cache_cost) if self.draft else cost

    def holds(self, tokens: int = LEAST_CONTEXT) -> bool:
        """Whether it has that much context, or else what the model or the owner limits it to."""
        return self.context >= self._wanted(tokens)

    def rows(self) -> list[tuple[str, str]]:
        of = "" if self.context == self.limit else f" of the model's {self.limit:,}"
        beside_a_gpu = RUNTIME_BYTES + self.footprint.largest + self.embedder
        ram = beside_a_gpu if self.device.is_gpu else self.taken + self.state + self.room
        return [
            ("weights", gigabytes(self.weights)),
            *([("adapters", gigabytes(self.adapters))] if self.adapters else []),
            *([("vision tower", gigabytes(self.tower))] if self.sees else []),
            *([("draft model", gigabytes(self.draft.weights))] if self.draft else []),
            *(
                [(self._embedder_title, f"{gigabytes(self.embedder)} of RAM")]
                if self.embedder
                else []
            ),
            *([("multi-token head", gigabytes(head))] if (head := self.multi_token_head) else []),
            ("working memory", gigabytes(self.working)),
            *([("recurrent state", gigabytes(self.state))] if self.state else []),
            ("cache", gigabytes(self.room)),
            ("context", f"{self.context:,} tokens{of}"),
            ("RAM", gigabytes(ram)),
        ]

    def shortfall(self) -> str:
        tokens = self._wanted(LEAST_CONTEXT)
        packed = " at 4 bits" if self.quantize else ""
        others = f", the models beside it {gigabytes(self.beside)}" if self.beside else ""
        cache, steps = gigabytes(self.cache_bytes(tokens)), gigabytes(self.working + self.state)
        return (
            f"its weights take {gigabytes(self.weights)}{packed}{others} and its steps about "
            f"{steps}, of {gigabytes(self.free)} free. A context of {tokens:,} "
            f"tokens needs {cache} of cache, and {gigabytes(self.room)} is left for that"
        )

    def remedies(self, packable: bool, for_vllm: bool) -> Iterator[str]:
        """Other options and devices under which it holds."""
        if self.draft and replace(self, draft=None).holds():
            yield "no --draft-model"
        if self.settings.adapters and replace(self, adapter_values=0).holds():
            yield "fewer --adapters"
        if self.embedder and replace(self, embedder=0).holds():
            given = (name for name in _BESIDE if getattr(self.settings, name))
            yield f"no {' or '.join(map(flag, given))}"
        if self.context >= 256:
            yield f"--max-seq-len {self.context}"
        if replace(self, settings=self.settings.model_copy(update={"kv_cache": "8bit"})).holds():
            yield "--kv-cache 8bit"
        if packable and not self.quantize and replace(self, quantize=True).holds():
            yield "--quantize 4bit"
        if "T4" in self.device.name and for_vllm:
            pair = replace(self._on(GPUS["T4"].times(2)), quantize=False)
            if pair.free > self.free and pair.holds():
                yield "both of Kaggle's T4s, with --engine vllm"
        if larger := next((gpu for gpu in GPUS.values() if self._on(gpu).holds()), None):
            yield f"a GPU such as the {larger.name}"

    @property
    def _embedder_title(self) -> str:
        return " and ".join(
            title for name, title in _BESIDE.items() if getattr(self.settings, name)
        )

    def _working_at(self, context: int) -> int:
        """A prefill gathers a layer's keys and values by an int64 index, and expands 8-bit ones."""
        value_bytes = self.dtype.itemsize + (self.settings.kv_cache == "8bit")
        gathered = 0
        for each in attention_shapes(self.config):
            rows = 2 * each.kv_heads * min(context, each.window or context)
            gathered = max(gathered, rows * (each.size * value_bytes + 16))
        return max(WORKING_BYTES, PREFILL_BYTES + gathered)

    def _room_at(self, context: int) -> int:
        left = self.free - self.weights - self.beside - self._working_at(context)
        room = max(self.device.cache_bytes(max(left, 0)) - self.state, 0)
        cap = self.settings.cache_tokens
        return min(room, self.cache_bytes(cap)) if cap else room

    def _on(self, gpu: NamedGpu) -> "Fit":
        draft = self.draft and self.draft._on(gpu)
        return replace(self, device=gpu, dtype=torch.float16, free=gpu.memory, draft=draft)

    def _wanted(self, tokens: int) -> int:
        wanted = self.settings.max_seq_len or min(tokens, self.limit)
        return min(wanted, self.settings.cache_tokens or wanted)
