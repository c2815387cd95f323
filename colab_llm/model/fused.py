"""A model whose decoder layers are our fused one, under a forward pass of our own."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from colab_llm.errors import ModelError
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import CacheSize, Chunk
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.self_tests import agree
from colab_llm.kernels.shapes import AttentionShape, NormShape, RecurrentShape, Shape
from colab_llm.model.base import Cache, Model
from colab_llm.model.layers.fused import FusedLayer
from colab_llm.model.layers.mixers import LayerInputs
from colab_llm.model.layers.source import ModuleWeights, Norm
from colab_llm.model.layers.spec import LayerSpec, rope_of
from colab_llm.model.layers.swaps import fill
from colab_llm.model.weights import Weights

CHECKED_TOKENS = 6
log = logging.getLogger(__name__)
Rope = tuple[Tensor, float]  # frequencies for both halves of a head, and a factor


@dataclass(frozen=True, kw_only=True)
class FusedModel(Model):
    specs: Sequence[LayerSpec]
    ropes: dict[str | None, Rope]  # by type of layer
    norm: Norm
    rope_axes: Tensor | None = None  # with Qwen's images: the axis that turns each angle

    @classmethod
    def of(cls, specs: Sequence[LayerSpec], norm: Norm, ropes: Any, **common: Any) -> Self:
        attention = [spec.mixer for spec in specs if isinstance(spec.mixer, AttentionShape)]
        recurrent = [spec.mixer for spec in specs if isinstance(spec.mixer, RecurrentShape)]
        return cls(
            specs=specs, norm=norm, ropes=ropes, attention=attention, recurrent=recurrent, **common
        )

    @cached_property
    def no_graphs_reason(self) -> str | None:
        if any(layer.experts and layer.experts.waits_for_device for layer in self._fused):
            return "its experts are picked on the host"
        return None

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        return self._run_layers(cache, batch, self._inputs(batch))

    def traced(self, cache: Cache) -> Callable[[Batch], Tensor]:
        run_layers = self.kernels.trace(partial(self._run_layers, cache))
        return lambda batch: run_layers(batch, self._inputs(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.tree.lm_head.linear.project(hidden).float()
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def shapes(self) -> Iterator[Shape]:
        yield NormShape(len(self.norm.weight), self.kernels.dtype)
        for layer in self._fused:
            for shape in layer.other_shapes():
                yield replace(shape, reuses=None) if isinstance(shape, AttentionShape) else shape

    @cached_property
    def _fused(self) -> list[Any]:
        return list(self.layers)

    @cached_property
    def _softcap(self) -> float | None:
        return getattr(self.tree.config, "final_logit_softcapping", None)

    @cached_property
    def _embedding_scale(self) -> float:
        """Gemma's, which its embedding applies."""
        return float(getattr(self.tree.get_input_embeddings(), "embed_scale", 1))

    def _inputs(self, batch: Batch) -> list[Tensor]:
        """What the layers take, a row a token: embeddings, each rope, and any per-layer inputs."""
        self.select_adapters(batch.adapters)
        backbone = self.tree.model
        x = nn.functional.embedding(batch.tokens, self.embedding).float()
        if self._embedding_scale != 1:
            x *= self._embedding_scale
        inputs, tokens, positions = [x], batch.tokens, batch.positions[:, None]
        if images := batch.images:
            x[images.rows] = images.embeddings[:, 0]
            tokens = tokens.index_fill(0, images.rows, self.tree.config.pad_token_id or 0)
        if (axes := self.rope_axes) is not None:
            shifts = batch.rope_shifts[:, None]
            positions = images.rope_positions[:, axes] if images else positions + shifts
        for frequencies, factor in self.ropes.values():
            if self.longrope:
                self.longrope.long = batch.long
                inputs += self.longrope(x, batch.positions)
            else:
                angles = positions * frequencies
                turns = angles.cos(), angles.sin()
                inputs += turns if factor == 1 else [each * factor for each in turns]
        if getattr(backbone, "hidden_size_per_layer_input", 0):
            own = backbone.get_per_layer_inputs(tokens[None], x[None])
            inputs.append(backbone.project_per_layer_inputs(x[None], own)[0].flatten(1))
        return inputs

    def _run_layers(self, cache: Cache, batch: Batch, inputs: list[Tensor]) -> Tensor:
        self.select_adapters(batch.adapters)  # a traced program has a batch of its own
        x, *rest = inputs
        ropes = {kind: (rest.pop(0), rest.pop(0)) for kind in self.ropes}
        per_layer = rest[0].chunk(len(self.specs), 1) if rest else [None] * len(self.specs)
        kv_caches, states = iter(cache.layers), iter(cache.recurrent_layers)
        deepstack = list(batch.images.embeddings.unbind(1)[1:]) if batch.images else []
        for spec, layer, own in zip(self.specs, self._fused, per_layer, strict=True):
            memory = next(kv_caches if isinstance(spec.mixer, AttentionShape) else states)
            rope = ropes[spec.layer_type if spec.layer_type in ropes else None]
            x = layer(x, LayerInputs(batch, memory, rope, own))
            if batch.images and deepstack:
                x = x.index_add(0, batch.images.rows, deepstack.pop(0))
        return self.kernels.rms_norm(x, *self.norm)


def read_ropes(backbone: Any, specs: Sequence[LayerSpec]) -> dict[str | None, Rope]:
    """Under None if all layers share one."""
    by_type = not hasattr(backbone.rotary_emb, "inv_freq")
    kinds = dict.fromkeys(spec.layer_type if by_type else None for spec in specs)
    ropes = {kind: rope_of(backbone, kind) for kind in kinds}
    return {kind: (each.float().repeat(2), factor) for kind, (each, factor) in ropes.items()}


class _Skipped(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def matches_transformers(
    tree: Any, specs: Sequence[LayerSpec], weights: Weights, **common: Any
) -> bool:
    """Whether one layer of each kind, on its own weights, computes what transformers' does.

    `tree` has all but its layers filled.
    """
    backbone, originals = tree.model, list(tree.model.layers)
    chosen = _one_of_each_kind(specs)
    top = min(common["vocabulary"], 2000)  # ordinary tokens: the special ones are at either end
    tokens = torch.randint(top // 2, top, (1, CHECKED_TOKENS))

    def only_chosen(build: Callable[[int], nn.Module]) -> None:
        for index in range(len(originals)):
            backbone.layers[index] = build(index) if index in chosen else _Skipped()

    def theirs(index: int) -> nn.Module:
        return fill(copy.deepcopy(originals[index]), f"model.layers.{index}", weights, EXACT)

    def ours(index: int) -> nn.Module:
        source = ModuleWeights(originals[index], f"model.layers.{index}", weights)
        return FusedLayer(specs[index], source, EXACT)

    try:
        if common["longrope"]:
            common["longrope"].long = torch.zeros(1, dtype=torch.int32, device=weights.device)
        only_chosen(theirs)
        want = backbone(input_ids=tokens.to(weights.device), use_cache=False)[0][0]
        only_chosen(ours)
        norm = ModuleWeights(backbone, "model", weights).norm("norm")
        model = FusedModel.of(specs, norm, tree=tree, kernels=EXACT, **common)
        packed, spans = pack([Chunk(tokens[0].tolist(), 0, [0])], CHECKED_TOKENS)
        batch = Batch.view(torch.from_numpy(packed).to(weights.device), CHECKED_TOKENS, spans)
        got = model.hidden_states(batch, model.new_cache(CacheSize(1)))
        return agree(got, want, tolerance=5e-3)  # Qwen2's large biases magnify rounding
    except (ModelError, torch.OutOfMemoryError):
        raise
    except Exception:  # another version's modules may differ in any way
        log.info("the fused layer does not suit this model", exc_info=True)
        return False
    finally:
        for index, layer in enumerate(originals):
            backbone.layers[index] = layer


def _one_of_each_kind(specs: Sequence[LayerSpec]) -> set[int]:
    """With those whose keys and values they read."""
    chosen = {specs.index(spec) for spec in specs}
    calls = [at for at, spec in enumerate(specs) if isinstance(spec.mixer, AttentionShape)]
    reused = (getattr(specs[at].mixer, "reuses", None) for at in chosen)
    return chosen | {calls[call] for call in reused if call is not None}
