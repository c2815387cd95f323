"""compressed-tensors, as llm-compressor writes it: packed integers, int8 and fp8."""

from collections.abc import Mapping
from typing import Any

import torch

from colab_llm.kernels.quantized import WIDTHS, QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.fp8 import read_bytes
from colab_llm.model.quantization.reader import (
    FLOATS,
    group_index,
    group_size,
    unpack,
    unsupported,
    word,
    words_for,
)

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class CompressedTensors:
    """Activations stay in 16 bits, so their scales and the cache's are not needed."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise unsupported("compressed-tensors on rotated weights (transform_config)")
        if (sparse := word(config.get("sparsity_config") or {}, "format")) not in ("", "dense"):
            raise unsupported(f"compressed-tensors in the {sparse} layout")
        self._group: object = None
        self._block = None
        self._symmetric: set[bool] = set()
        self._orders: set[str] = set()
        for rule in (config.get("config_groups") or {}).values():
            if not (weights := rule.get("weights")):
                continue
            layout = word(rule, "format") or word(config, "format")
            if layout not in (*_LAYOUTS, "mixed-precision"):
                raise unsupported(f"compressed-tensors in the {layout or 'dense'} layout")
            bits, kind = int(weights.get("num_bits", 8)), word(weights, "type") or "int"
            if bits not in (WIDTHS if kind == "int" else (8,)):
                raise unsupported(f"compressed-tensors with {kind}{bits} weights")
            self._group = weights.get("group_size") or self._group
            self._block = weights.get("block_structure") or self._block
            self._orders.add(word(weights, "actorder"))
            self._symmetric.add(word(weights, "symmetric") == "true" or "symmetric" not in weights)

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.weight_packed" in checkpoint or f"{module}.weight_scale" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        zero_name, order_name = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
        has_zero = zero_name in checkpoint or self._symmetric == {False}
        if f"{module}.weight" in checkpoint:
            weight = read_bytes(checkpoint, module, n, k, self._block, self._group, has_zero)
        else:
            weight = self._read_packed(checkpoint, module, n, k, has_zero)
        shuffled = self._orders == {"group"}
        group_of = group_index(checkpoint, order_name, k, weight.scale.shape[1], shuffled)
        if group_of is None:
            return weight
        return QuantizedWeight.from_groups(
            weight.codes, weight.bits, group_of, weight.scale, weight.zero
        )

    def _read_packed(
        self, checkpoint: Checkpoint, module: str, n: int, k: int, has_zero: bool
    ) -> QuantizedWeight:
        name, zero_name = f"{module}.weight_packed", f"{module}.weight_zero_point"
        words = checkpoint.tensor(name, (n, None), torch.int32)
        bits = next((bits for bits in WIDTHS if words_for(k, bits) == words.shape[1]), None)
        if checkpoint.tensor(f"{module}.weight_shape", (2,)).tolist() != [n, k]:
            raise checkpoint.misfit(name, f"its weight_shape is not config.json's [{n}, {k}]")
        if bits is None:  # until 2026, 3, 5 and 6 bits left the top of each word empty
            raise unsupported("compressed-tensors at 3, 5 or 6 bits in the older, loose layout")
        scale_name = f"{module}.weight_scale"
        if checkpoint.shape(scale_name) in ((), (1,)):
            scale = checkpoint.tensor(scale_name, checkpoint.shape(scale_name)).expand(n, 1)
        else:
            scale = checkpoint.tensor(scale_name, (n, None), *FLOATS)
        groups, zero = scale.shape[1], None
        if has_zero and checkpoint.shape(zero_name) == (n, groups):  # not packed until 2025
            signed = checkpoint.tensor(zero_name, (n, groups), torch.int8)
            zero = signed.view(torch.uint8) + (1 << bits - 1)
        elif has_zero:
            zeros = checkpoint.tensor(zero_name, (words_for(n, bits), groups), torch.int32)
            zero = unpack(zeros.T, bits, n).T
        group = group_size(checkpoint, scale_name, groups, k, self._group)
        return QuantizedWeight(unpack(words, bits, k), bits, group, scale, zero)
