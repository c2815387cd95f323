"""What a model keeps for a sequence, by its config alone. The engine measures the loaded model."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import PreTrainedConfig

from colab_llm.kernels.blocks import BLOCK_SIZE, STATE_RING, blocks_for
from colab_llm.kernels.kv_cache import row_length
from colab_llm.kernels.shapes import AttentionShape
from colab_llm.model.config import is_remote

_OWN_CACHE = ("falcon", "mpt", "bloom", "gpt_neo")  # in float32, not in blocks
_ONE_WINDOW = ("mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2")  # for all their layers
_RECURRENT = ("linear_attention", "mamba")


def attention_shapes(config: PreTrainedConfig) -> Iterator[AttentionShape]:
    """For each layer that stores keys."""
    text: Any = config.get_text_config(decoder=True)
    kinds = _layer_kinds(text)
    storing = len(kinds) - (getattr(text, "num_kv_shared_layers", 0) or 0)
    for index, kind in enumerate(kinds[:storing]):
        layer = _layer_config(text, index, kind)
        heads = getattr(layer, "num_attention_heads", None)
        if heads and kind not in (*_RECURRENT, "conv", "mlp", "moe"):
            slides = kind == "sliding_attention" or text.model_type in _ONE_WINDOW
            window = getattr(layer, "sliding_window", None) if slides else None
            softcap = getattr(layer, "attn_logit_softcapping", None)
            yield AttentionShape(heads, *_keys(layer, heads), window or None, softcap=softcap)


@dataclass(frozen=True)
class CacheCost:
    """The bytes that a block takes, in the layers that keep the whole context and in the others."""

    full: int
    windowed: int = 0
    window: int = 0  # with the chunk of prefill that may follow it

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype, chunk: int) -> Self:
        """`dtype` is uint8 for the 8-bit cache."""
        own_cache = config.get_text_config(decoder=True).model_type in _OWN_CACHE or is_remote(
            config
        )
        dtype, shapes = torch.float32 if own_cache else dtype, list(attention_shapes(config))
        sizes = [
            2 * x.kv_heads * row_length(x.size, dtype) * BLOCK_SIZE * dtype.itemsize for x in shapes
        ]
        if own_cache:
            return cls(sum(sizes) * 3 // 2)  # transformers' cache is copied as it grows
        windowed = sum(size for size, shape in zip(sizes, shapes, strict=True) if shape.window)
        window = max((shape.window or 0 for shape in shapes), default=0)
        return cls(sum(sizes) - windowed, windowed, window + chunk)

    def beside(self, draft: "CacheCost") -> Self:
        """With a draft model, all of whose layers keep the whole context."""
        return replace(self, full=self.full + draft.full + draft.windowed)

    def of_sequence(self, tokens: int) -> int:
        blocks = blocks_for(tokens)
        return blocks * self.full + min(blocks, self._window_blocks) * self.windowed

    def split(self, room: int, context: int) -> tuple[int, int]:
        """The blocks of each kind that fit: first for one whole context, then as many of both."""
        both = self.full + self.windowed
        if not self.windowed or room // both <= self._window_blocks:
            return room // both, 0
        room -= self._window_blocks * both
        longer = max(0, blocks_for(context) - self._window_blocks)
        longer = min(longer, room // self.full) if self.full else longer
        more = (room - longer * self.full) // both
        return self._window_blocks + longer + more, self._window_blocks + more

    @property
    def _window_blocks(self) -> int:
        return (
            blocks_for(self.window) + 2
        )  # it need not start with a block, and one is the null one


def state_bytes(config: PreTrainedConfig) -> int:
    """The float32 state of a sequence's gated delta rule or Mamba 2 layers."""
    text: Any = config.get_text_config(decoder=True)
    if heads := getattr(text, "linear_num_value_heads", None):
        values, key_size = heads * text.linear_value_head_dim, text.linear_key_head_dim
        keys, taps = text.linear_num_key_heads * key_size, STATE_RING
        gates = 2 * heads
    elif heads := getattr(text, "mamba_n_heads", None):
        values, key_size = heads * text.mamba_d_head, text.mamba_d_state
        keys, taps = text.mamba_n_groups * key_size, text.mamba_d_conv
        gates = 0
    else:
        return 0
    layers = sum(kind in (*_RECURRENT, "hybrid") for kind in _layer_kinds(text))
    return int(4 * layers * (values * key_size + (2 * keys + values + gates) * taps))


def _layer_kinds(text: Any) -> list[str]:
    depth = getattr(text, "num_hidden_layers", 0)
    return list(getattr(text, "layer_types", None) or ["attention"] * depth)[:depth]


def _layer_config(text: Any, index: int, kind: str) -> Any:
    if hasattr(text, "per_layer_config"):
        return text.per_layer_config[index]
    # Older transformers has none, and gives Gemma 4's global layers fields of their own.
    layer = copy.copy(text)
    if kind == "full_attention" and getattr(text, "global_head_dim", None):
        layer.head_dim = text.global_head_dim
        if text.attention_k_eq_v:
            layer.num_key_value_heads = text.num_global_key_value_heads
    return layer


def _keys(layer: Any, heads: int) -> tuple[int, int]:
    """The KV heads, and their size."""
    if size := getattr(layer, "qk_head_dim", None):  # latent attention, stored expanded
        return heads, size
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    if getattr(layer, "new_decoder_architecture", False):  # Falcon repeats its keys first
        return heads, size
    if getattr(layer, "multi_query", False):
        return 1, size
    return getattr(layer, "num_key_value_heads", None) or heads, size
