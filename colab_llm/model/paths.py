"""The fastest way to run transformers' own layers that gives what their plain forward pass does.

Each way is tried on the loaded weights, so a new family needs no code here.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor
from transformers import DynamicCache

from colab_llm.errors import ModelError
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import CacheSize, Chunk
from colab_llm.kernels.reference.backend import EXACT, ReferenceBackend
from colab_llm.model.base import Cache, Model
from colab_llm.model.config import cause, failed_code, is_remote
from colab_llm.model.layers.attention import PAGED
from colab_llm.model.layers.experts import UnfusedExperts
from colab_llm.model.layers.recurrent import BySequence, recurrent_modules
from colab_llm.model.paged import PagedModel, TransformersModel
from colab_llm.model.sequential import SequentialModel, Takes
from colab_llm.model.survey import Unpaged, Watch, survey
from colab_llm.model.tree import logits_of, not_causal, use_attention, watch_inputs

LENGTH = 12
# Steps of (sequence, start, end): prompts side by side, their decoding, and a second chunk.
STEPS = ([(0, 0, 5), (1, 0, 6)], [(0, 5, 6), (1, 6, 7)], [(1, 7, 8), (0, 6, LENGTH)])
_PAGEABLE = (  # transformers' kinds of cache that hold only keys and values, or a recurrent state
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"),
)
_MISMATCH = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
log = logging.getLogger(__name__)


def fastest_path(whole: PagedModel) -> TransformersModel:
    """From a model whose tree is its own backbone."""
    comparison = _Comparison(whole)
    try:
        return _paged(comparison)
    except Unpaged as refusal:
        log.info("the model does not run on blocks", exc_info=True)
        return _sequential(comparison, str(refusal))


class _Comparison:
    """Batched steps against the plain forward pass."""

    def __init__(self, whole: PagedModel) -> None:
        tree = whole.tree
        self.tolerance = 2e-4 if whole.kernels.is_exact else 0.05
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
        backbone = self._backbone(tree, logits[0])
        vocabulary = min(whole.vocabulary, logits.shape[2])
        seen: list[list[torch.Size]] = [[] for _ in whole.layers]
        with watch_inputs(whole.layers, range(len(seen)), lambda at, x: seen[at].append(x.shape)):
            self.want = backbone(input_ids=self.tokens, use_cache=False)[0]
        shown = all(shapes == [self.want.shape] for shapes in seen)
        self.model = replace(
            whole, backbone=backbone, vocabulary=vocabulary, layers_are_readable=shown
        )

    def _backbone(self, tree: Any, logits: Tensor) -> Any:
        backbone = tree.get_decoder()
        try:
            hidden = backbone(input_ids=self.tokens[:1], use_cache=False)[0][0]
            if self._close(logits_of(tree, backbone, hidden), logits):
                return backbone
        except _MISMATCH:
            log.info("the tree cannot be cut before its head", exc_info=True)
        return tree

    def steps(self, model: Model, cache: Cache) -> Iterator[bool]:
        """Whether each step gives the hidden states of the plain forward pass."""
        for step in STEPS:
            chunks = [Chunk(self.tokens[s, a:b].tolist(), a, [s + 1], s) for s, a, b in step]
            want = torch.cat([self.want[s, a:b] for s, a, b in step])
            yield self._close(model.hidden_states(self.batch(chunks), cache), want)

    def passes(self, model: Model) -> bool:
        """In float32 on the reference: the attention kernels have a check of their own."""
        exact = replace(model, kernels=EXACT)
        try:
            return all(self.steps(exact, exact.new_cache(CacheSize(3))))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a family's code may fail in any way on what it does not expect
            log.info("a way of running the model failed", exc_info=True)
            return False

    def batch(self, chunks: list[Chunk]) -> Batch:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        packed, spans = pack(chunks, rows)
        return Batch.view(torch.from_numpy(packed).to(self.tokens.device), rows, spans)

    def state_bytes(self, model: Model, length: int) -> int:
        plain = replace(model, kernels=ReferenceBackend(model.kernels.dtype))
        cache = plain.new_cache(CacheSize(2))
        plain.hidden_states(self.batch([Chunk([0] * length, 0, [1])]), cache)
        return _bytes_in(cache.states)

    def _close(self, got: Tensor, want: Tensor) -> bool:
        """By the median row, since rounding may send a token to another expert."""
        errors = ((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-9)).nan_to_num(1, 1)
        errors[~want.isfinite().all(1)] = 0  # such a model fails its requests on any path
        return bool(errors.median() <= self.tolerance)


def _paged(comparison: _Comparison) -> PagedModel:
    model, tree = comparison.model, comparison.model.tree
    with ExitStack() as undo:
        undo.callback(use_attention, tree, tree.config._attn_implementation)
        try:
            attention = survey(model.backbone, comparison.tokens[:1])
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
        model = replace(model, attention=attention, is_hybrid=bool(recurrent))
        if not comparison.passes(model):
            raise Unpaged("its layers gave other results in a batch")
        undo.pop_all()
    if recurrent:
        return replace(model, sequence_bytes=comparison.state_bytes(model, LENGTH))
    if any(isinstance(module, UnfusedExperts) for module in tree.modules()):
        return replace(model, waits_for="its experts are picked on the host")
    waits = _waits(comparison, model)
    return replace(model, waits_for="its layers wait for the GPU" if waits else None)


class _NoAttention(ReferenceBackend):
    """Our attention kernels never wait for the GPU, but the reference does, so neither runs."""

    def rotate_and_store(self, *_: Any, **__: Any) -> None:
        pass

    def attend(self, qkv: Tensor, cache: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.zeros_like(qkv[:, : -2 * cache.shape[2]])


def _waits(comparison: _Comparison, model: PagedModel) -> bool:
    model = replace(model, kernels=_NoAttention(model.kernels.dtype))
    batch, cache = comparison.batch([Chunk([0, 0], 0, [1])]), model.new_cache(CacheSize(2))
    with (watch := Watch()):
        model.hidden_states(batch, cache)
    return watch.waits


def _sequential(comparison: _Comparison, reason: str) -> SequentialModel:
    shared = {f.name: getattr(comparison.model, f.name) for f in fields(TransformersModel)}
    for takes, positions in product(get_args(Takes), (True, False)):
        model = SequentialModel(**shared, reason=reason, takes=takes, takes_positions=positions)
        if comparison.passes(model):
            short, long = (comparison.state_bytes(model, length) for length in (2, 3))
            return replace(
                model,
                layers_are_readable=model.layers_are_readable and takes != "all",
                sequence_bytes=short,
                token_bytes=max(1, long - short),
            )
    raise not_causal(comparison.model.tree.config)


def _bytes_in(state: Any) -> int:
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, list | tuple):
        return sum(map(_bytes_in, state))
    held = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    return 0 if callable(state) else sum(map(_bytes_in, held.values()))
