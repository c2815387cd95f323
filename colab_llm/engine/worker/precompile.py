"""Compiles a model's kernels while its weights download, as far as its config and headers tell.

The self-tests of the load are run early, on made-up weights. A wrong guess costs only time.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from colab_llm.hub.listing import Headers
from colab_llm.hub.plan import Plan
from colab_llm.kernels.quantized import WIDTHS
from colab_llm.kernels.shapes import LinearShape, NormShape, Shape, WeightFormat
from colab_llm.kernels.trellis import MULTIPLIERS
from colab_llm.model.cache_size import attention_shapes
from colab_llm.model.files import read_json
from colab_llm.model.layers.experts import holds_experts
from colab_llm.model.layers.fused import FAMILIES, attention_shape
from colab_llm.model.quantization.exl3 import HALF_WORDS
from colab_llm.model.quantization.quantize import GROUP
from colab_llm.model.tree import empty_tree

_PACKED_TENSORS = ("qweight", "weight_packed", "q_weight", "trellis")


def expected_shapes(plan: Plan) -> Iterator[Shape]:
    """The likeliest first, since the download may end before they do."""
    tree = empty_tree(plan.config)
    fused = tree.config.model_type in FAMILIES
    yield from dict.fromkeys(_fused_shapes(plan, tree) if fused else _unfused_shapes(plan, tree))


def _unfused_shapes(plan: Plan, tree: Any) -> Iterator[Shape]:
    """transformers' own layers, which give float32 to each matrix and norm."""
    yield from attention_shapes(plan.config)
    usual, permuted = _usual_form(plan), _is_permuted(plan)
    headers = plan.headers or {}
    packed = {
        _tail(module): module
        for module, _, tensor in (name.rpartition(".") for name in headers)
        if tensor in _PACKED_TENSORS
    }
    for name, module in tree.named_modules():
        if isinstance(module, nn.Linear) and (plan.quantize or _tail(name) in packed):
            n, k = module.weight.shape
            form = _trellis(headers, packed.get(_tail(name), ""), n, k)
            if form := form or (usual and replace(usual, n=n, k=k)):
                yield LinearShape((form,), permuted, module.bias is not None, wide=True)
        elif holds_experts(module) and usual:
            for stacked in (each for each in module.parameters() if each.dim() == 3):
                n, k = stacked.shape[1:][:: -1 if module.is_transposed else 1]
                yield LinearShape((replace(usual, n=n, k=k),), permuted, module.has_bias, wide=True)
        elif type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight"):
            yield NormShape(module.weight.numel(), torch.float32)


def _tail(module: str) -> str:
    """From the layer's number on, since files and trees differ in what they put before that."""
    return re.sub(r"^\D*\.(?=\d+\.|lm_head$)", "", module)


def _fused_shapes(plan: Plan, tree: Any) -> Iterator[Shape]:
    backbone = tree.model
    rotated = 2 * len(backbone.rotary_emb.inv_freq)
    yield attention_shape(backbone.layers[0].self_attn, rotated)
    # float32 is the less likely: for the head under DoLa, and for a large model's last MLPs.
    yield from sorted(_fused_linears(plan, backbone), key=lambda shape: shape.wide)


def _fused_linears(plan: Plan, backbone: Any) -> Iterator[LinearShape]:
    usual, permuted, headers = _usual_form(plan), _is_permuted(plan), plan.headers or {}
    config, attention = backbone.config, backbone.layers[0].self_attn
    size, inner = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads * attention.head_dim
    keys = config.num_key_value_heads * attention.head_dim
    bias = (getattr(attention, "q_proj", None) or attention.qkv_proj).bias is not None

    def layer(part_of: str, outputs: dict[str, int], k: int, **how: bool) -> Iterator[LinearShape]:
        trellises = [_trellis(headers, part_of + name, n, k) for name, n in outputs.items()]
        if all(trellises):
            yield LinearShape(tuple(filter(None, trellises)), **how)
        elif usual:
            how["permuted"] = permuted and "down_proj" not in outputs  # that order is folded away
            yield LinearShape((replace(usual, n=sum(outputs.values()), k=k),), **how)
            if not usual.bits:  # EXL2's matrices are joined only where their widths agree
                yield LinearShape(tuple(replace(usual, n=n, k=k) for n in outputs.values()), **how)

    for index in range(len(backbone.layers)):
        attends, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
        yield from layer(
            attends, {"q_proj": heads, "k_proj": keys, "v_proj": keys}, size, bias=bias
        )
        yield from layer(attends, {"o_proj": size}, heads, residual=True)
        for wide in (False, True):
            yield from layer(
                mlp, {"gate_proj": inner, "up_proj": inner}, size, gated=True, wide=wide
            )
            yield from layer(mlp, {"down_proj": size}, inner, residual=True, wide=wide)
    if plan.quantize or any(f"lm_head.{tensor}" in headers for tensor in _PACKED_TENSORS):
        for wide in (False, True):
            yield from layer("", {"lm_head": config.vocab_size}, size, wide=wide)


def _stated(plan: Plan) -> Mapping[str, Any]:
    return read_json(plan.source.folder / "config.json").get("quantization_config") or {}


def _is_permuted(plan: Plan) -> bool:
    stated = _stated(plan)
    return stated.get("quant_method") == "exl2" or bool(stated.get("desc_act"))


def _trellis(headers: Headers, module: str, n: int, k: int) -> WeightFormat | None:
    """EXL3 picks a width for each matrix, and names its codebook by a tensor beside it."""
    tiles = headers.get(f"{module}.trellis")
    if not tiles or len(tiles.shape) != 3 or tiles.shape[2] not in HALF_WORDS:
        return None
    marked = [codebook for codebook in MULTIPLIERS if f"{module}.{codebook}" in headers]
    return WeightFormat(marked[0] if marked else "3inst", n, k, tiles.shape[2] / 16)


def _usual_form(plan: Plan) -> WeightFormat | None:
    """That of most of its matrices, but for their sizes."""
    stated = _stated(plan)
    method = stated.get("quant_method")
    if plan.quantize:
        return WeightFormat("tagged", 0, 0, 4, GROUP)
    if method == "exl2":
        return WeightFormat("symmetric", 0, 0, 0)
    if stated.get("format") == "pack-quantized" and (rules := stated.get("config_groups")):
        stated = rules[min(rules)].get("weights") or {}
    elif method not in ("gptq", "awq"):
        return None
    bits, group = stated.get("bits", stated.get("num_bits")), stated.get("group_size")
    symmetric = method != "awq" and stated.get("sym", stated.get("symmetric", True))
    if bits not in WIDTHS or group not in (32, 64, 128):
        return None
    return WeightFormat("symmetric" if symmetric else "asymmetric", 0, 0, int(bits), int(group))
