"""What a model keeps for a sequence, by its config alone. The engine measures the loaded model."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from colab_llm.kernels.blocks import BLOCK_SIZE, blocks_for
from colab_llm.kernels.kv_cache import row_length
from colab_llm.kernels.shapes import AttentionShape
from colab_llm.model.config import is_remote

_OWN_CACHE = ("falcon", "mpt", "bloom", "gpt_neo", "gpt_oss")  # in float32, not in blocks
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
            window = None if kind == "full_attention" else getattr(layer, "sliding_window", None)
            softcap = getattr(layer, "attn_logit_softcapping", None)
            yield AttentionShape(heads, *_keys(layer, heads), window or None, softcap=softcap)


def cache_bytes(config: PreTrainedConfig, tokens: int, dtype: torch.dtype) -> int:
    """What the keys and values of one sequence take. `dtype` is uint8 for the 8-bit cache."""
    own_cache = config.get_text_config(decoder=True).model_type in _OWN_CACHE or is_remote(config)
    dtype = torch.float32 if own_cache else dtype
    rows = (2 * each.kv_heads * row_length(each.size, dtype) for each in attention_shapes(config))
    size = sum(rows) * blocks_for(tokens) * BLOCK_SIZE * dtype.itemsize
    return size * 3 // 2 if own_cache else size  # transformers' cache is copied as it grows


def state_bytes(config: PreTrainedConfig) -> int:
    """The float32 state of a sequence's gated delta rule or Mamba 2 layers."""
    text: Any = config.get_text_config(decoder=True)
    if heads := getattr(text, "linear_num_value_heads", None):
        values, key_size = heads * text.linear_value_head_dim, text.linear_key_head_dim
        keys, taps = text.linear_num_key_heads * key_size, text.linear_conv_kernel_dim
    elif heads := getattr(text, "mamba_n_heads", None):
        values, key_size = heads * text.mamba_d_head, text.mamba_d_state
        keys, taps = text.mamba_n_groups * key_size, text.mamba_d_conv
    else:
        return 0
    layers = sum(kind in (*_RECURRENT, "hybrid") for kind in _layer_kinds(text))
    return int(4 * layers * (values * key_size + (2 * keys + values) * taps))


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
