"""A hybrid's recurrent modules in a batched step, on state that is kept for each sequence."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.low_rank import AdaptedLinear
from colab_llm.model.layers.attention import Step
from colab_llm.model.tree import layers_of

_STATES = ("conv_states", "recurrent_states")


def cache_argument(module: nn.Module) -> str | None:
    """The name under which `module` takes its cache, which differs by family and version."""
    taken = inspect.signature(module.forward).parameters
    return next(
        (x for x in ("cache", "past_key_values", "cache_params", "state") if x in taken), None
    )


def recurrent_modules(tree: Any) -> list[tuple[nn.Module, str, int]]:
    """Each as its decoder layer, its name there, and that layer's index."""
    kinds = DynamicCache(config=tree.config).layers
    return [
        (layer, name, index)
        for index, (layer, kind) in enumerate(zip(layers_of(tree)[1], kinds, strict=False))
        if isinstance(kind, LinearAttentionCacheLayerMixin)
        for name, child in layer.named_children()
        if cache_argument(child) and not hasattr(child, "is_causal")  # as attention modules have
    ]


class BySequence(nn.Module):
    """Calls transformers' module once for all decoding sequences, and once for each other chunk."""

    def __init__(self, module: nn.Module, index: int) -> None:
        super().__init__()
        self.module, self.index, self.argument = module, index, cache_argument(module)
        adapted = (each for each in module.modules() if isinstance(each, AdaptedLinear))
        self._selection = next((each.selection for each in adapted), None)

    def forward(self, hidden_states: Tensor, *_: Any, step: Step, **__: Any) -> Tensor:
        out = torch.empty_like(hidden_states)
        decoding = [span for span in step.batch.spans if span.length == 1 and span.position]
        for span in set(step.batch.spans).difference(decoding):
            rows = slice(span.row, span.row + span.length)
            self._select(step.batch, rows)
            out[:, rows] = self._run(hidden_states[:, rows], step.states[span.slot])
        if decoding:
            singles = [span.row for span in decoding]
            caches = [step.states[span.slot] for span in decoding]
            self._select(step.batch, singles)
            out[0, singles] = self._decode(hidden_states[0, singles, None], caches)[:, 0]
        self._select(step.batch, slice(None))
        return out

    def _select(self, batch: Batch, rows: slice | list[int]) -> None:
        """The adapters of the rows that the module is given next."""
        if self._selection:
            self._selection.use(batch.adapters[rows])

    def _run(self, hidden: Tensor, cache: Any) -> Tensor:
        output: Tensor = self.module(hidden, **{str(self.argument): cache})
        return output

    def _decode(self, hidden: Tensor, caches: list[Any]) -> Tensor:
        """[B, 1, hidden size], on a cache whose batch is the states of all `caches`."""
        if len(caches) == 1:
            return self._run(hidden, caches[0])
        own = [cache.layers[self.index] for cache in caches]
        joint, layer = copy.copy(caches[0]), copy.copy(own[0])
        joint.layers = [layer] * len(joint.layers)
        parts = {
            (name, key): [getattr(each, name)[key] for each in own]
            for name in _STATES
            for key, state in getattr(layer, name).items()
            if state is not None
        }
        for name in _STATES:
            setattr(layer, name, dict(getattr(layer, name)))
        for (name, key), states in parts.items():
            getattr(layer, name)[key] = torch.cat(states)
        output = self._run(hidden, joint)
        for (name, key), states in parts.items():
            torch._foreach_copy_(states, getattr(layer, name)[key].split(1))
        return output
