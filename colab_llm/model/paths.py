"""The fastest way to run transformers' own layers that gives what their plain forward pass does.

Each way is tried on the loaded weights, so a new family needs no code here.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor
from transformers import DynamicCache

from colab_llm.errors import ModelError
from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.batch import Batch, Chunk, pack
from colab_llm.model.config import cause, failed_code, is_remote
from colab_llm.model.decoder import Cache, Decoder, PlainDecoder, Takes
from colab_llm.model.layers.attention import PAGED
from colab_llm.model.layers.experts import Experts
from colab_llm.model.layers.recurrent import BySequence, recurrent_modules
from colab_llm.model.survey import Unpaged, Watch, survey
from colab_llm.model.tree import Halves, not_causal, use_attention, watch_inputs

LENGTH = 12
# Steps of (sequence, start, end): prompts side by side, their decoding, and a second chunk.
STEPS = ([(0, 0, 5), (1, 0, 6)], [(0, 5, 6), (1, 6, 7)], [(1, 7, 8), (0, 6, LENGTH)])
_PAGEABLE = (  # transformers' kinds of cache that hold only keys and values, or a recurrent state
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"),
)
_MISMATCH = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
log = logging.getLogger(__name__)


def fastest_path(whole: Decoder) -> Decoder:
    """From a decoder whose tree is its own body."""
    trial = _Trial(whole)
    try:
        return _paged(trial)
    except Unpaged as refusal:
        log.info("the model does not run on pages", exc_info=True)
        return _plain(trial, str(refusal))


class _Trial:
    def __init__(self, whole: Decoder) -> None:
        tree, kernels = whole.halves.tree, whole.kernels
        exact = kernels.dtype == torch.float32 and kernels.int4 == "plain"
        self.tolerance = 2e-4 if exact else 0.05
        seeded = torch.Generator().manual_seed(0)
        top = min(whole.vocabulary, 2000)  # ordinary tokens: the special ones are at either end
        self.tokens = torch.randint(top // 2, top, (2, LENGTH), generator=seeded).to(whole.device)
        try:
            logits = tree(input_ids=self.tokens, use_cache=False).logits
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if is_remote(tree.config):
                raise failed_code(error) from error
            raise ModelError(
                f"transformers cannot run this {tree.config.model_type} model on text alone "
                f"({cause(error)}). Check its config.json, or pick another model."
            ) from error
        halves = self._cut(tree, logits[0])
        vocabulary = min(whole.vocabulary, logits.shape[2])
        seen: list[list[torch.Size]] = [[] for _ in whole.layers]
        with watch_inputs(whole.layers, range(len(seen)), lambda at, x: seen[at].append(x.shape)):
            self.want = halves.body(input_ids=self.tokens, use_cache=False)[0]
        shown = all(shapes == [self.want.shape] for shapes in seen)
        self.decoder = replace(whole, halves=halves, vocabulary=vocabulary, layers_show=shown)

    def _cut(self, tree: Any, logits: Tensor) -> Halves:
        halves = Halves(tree, tree.get_decoder())
        try:
            hidden = halves.body(input_ids=self.tokens[:1], use_cache=False)[0][0]
            if self._close(halves.logits(hidden), logits):
                return halves
        except _MISMATCH:
            log.info("the tree cannot be cut before its head", exc_info=True)
        return Halves(tree, tree)

    def steps(self, decoder: Decoder, cache: Cache) -> Iterator[bool]:
        """Whether each step gives the hidden states of the plain forward pass."""
        for step in STEPS:
            chunks = [Chunk(self.tokens[s, a:b].tolist(), a, [s + 1], s) for s, a, b in step]
            want = torch.cat([self.want[s, a:b] for s, a, b in step])
            yield self._close(decoder.hidden_states(self.batch(chunks), cache), want)

    def passes(self, decoder: Decoder) -> bool:
        """In float32 on the twins: the attention kernels have a check of their own."""
        exact = replace(decoder, kernels=Kernels(torch.float32), cache_dtype=torch.float32)
        try:
            return all(self.steps(exact, exact.new_cache(3)))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a family's code may fail in any way on what it does not expect
            log.info("a way of running the model failed", exc_info=True)
            return False

    def batch(self, chunks: list[Chunk]) -> Batch:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        packed, spans = pack(chunks, rows)
        return Batch.view(torch.from_numpy(packed).to(self.tokens.device), rows, spans)

    def state_bytes(self, decoder: Decoder, length: int) -> int:
        cache = decoder.new_cache(2)
        twins = replace(decoder, kernels=Kernels(decoder.kernels.dtype))
        twins.hidden_states(self.batch([Chunk([0] * length, 0, [1])]), cache)
        return _bytes_in(cache.states)

    def _close(self, got: Tensor, want: Tensor) -> bool:
        """By the median row, since rounding may send a token to another expert."""
        errors = ((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-9)).nan_to_num(1, 1)
        errors[~want.isfinite().all(1)] = 0  # such a model fails its requests on any path
        return bool(errors.median() <= self.tolerance)


def _paged(trial: _Trial) -> Decoder:
    decoder, tree = trial.decoder, trial.decoder.halves.tree
    with ExitStack() as undo:
        undo.callback(use_attention, tree, tree.config._attn_implementation)
        try:
            attention = survey(decoder.body, trial.tokens[:1])
            kinds = DynamicCache(config=tree.config).layers
        except _MISMATCH as error:
            raise Unpaged("its family takes no attention backend") from error
        if any(type(kind).__name__ not in _PAGEABLE for kind in kinds):
            raise Unpaged("its layers keep a cache of their own kind")
        use_attention(tree, PAGED)
        recurrent = recurrent_modules(tree)
        for layer, name, index in recurrent:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, BySequence(getattr(layer, name), index))
        decoder = replace(decoder, attention=attention, rewinds=not recurrent)
        if not trial.passes(decoder):
            raise Unpaged("its layers gave other results in a batch")
        undo.pop_all()
    if recurrent:
        state = trial.state_bytes(decoder, LENGTH)
        return replace(decoder, state_bytes=state, waits="its recurrent layers keep state")
    if any(isinstance(module, Experts) for module in tree.modules()):
        return replace(decoder, waits="its experts are picked on the host")
    return replace(decoder, waits="its layers wait for the GPU" if _waits(trial, decoder) else None)


def _waits(trial: _Trial, decoder: Decoder) -> bool:
    """Our attention kernels do not, but their twins do, so neither runs."""
    idle = Kernels(
        decoder.kernels.dtype,
        rotate_and_store=lambda *_: None,
        attend=lambda qkv, cache, *_: torch.zeros_like(qkv[:, : -2 * cache.shape[2]]),
    )
    decoder, batch = replace(decoder, kernels=idle), trial.batch([Chunk([0, 0], 0, [1])])
    cache = decoder.new_cache(2)
    with (watch := Watch()):
        decoder.hidden_states(batch, cache)
    return watch.waits


def _plain(trial: _Trial, why: str) -> Decoder:
    shared = {name: getattr(trial.decoder, name) for name in Decoder.__dataclass_fields__}
    shared |= {"rewinds": False, "waits": why}
    for takes, counts in product(get_args(Takes), (True, False)):
        decoder = PlainDecoder(**shared, takes=takes, counts=counts)
        if trial.passes(decoder):
            short, long = (trial.state_bytes(decoder, length) for length in (2, 3))
            shown = decoder.layers_show and takes != "all"
            return replace(
                decoder, layers_show=shown, state_bytes=short, token_bytes=max(1, long - short)
            )
    raise not_causal(trial.decoder.halves.tree.config)


def _bytes_in(state: Any) -> int:
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, list | tuple):
        return sum(map(_bytes_in, state))
    fields = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    return 0 if callable(state) else sum(map(_bytes_in, fields.values()))
