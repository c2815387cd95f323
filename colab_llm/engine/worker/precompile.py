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
from colab_llm.kernels.shapes import (
    PLAIN_KINDS,
    AttentionShape,
    ExpertsShape,
    LinearShape,
    NormShape,
    Shape,
    WeightFormat,
)
from colab_llm.kernels.trellis import MULTIPLIERS
from colab_llm.model.cache_size import attention_shapes
from colab_llm.model.files import read_json
from colab_llm.model.layers.experts import holds_experts
from colab_llm.model.layers.spec import LayerSpec, LinearSpec, fusable_specs, top_k_of
from colab_llm.model.quantization import mxfp4
from colab_llm.model.quantization.exl3 import HALF_WORDS
from colab_llm.model.quantization.quantize import GROUP
from colab_llm.model.tree import empty_tree

_PACKED_TENSORS = ("qweight", "weight_packed", "q_weight", "trellis")


def expected_shapes(plan: Plan) -> Iterator[Shape]:
    """The likeliest first, since the download may end before they do."""
    tree = empty_tree(plan.config)
    specs = fusable_specs(tree)
    yield from dict.fromkeys(
        _fused_shapes(plan, tree, specs) if specs else _unfused_shapes(plan, tree)
    )


def _packed_modules(plan: Plan) -> dict[str, str]:
    """The checkpoint's name for each, by its `_tail`."""
    tensors = (name.rpartition(".") for name in plan.headers or {})
    return {_tail(module): module for module, _, tensor in tensors if tensor in _PACKED_TENSORS}


def _unfused_shapes(plan: Plan, tree: Any) -> Iterator[Shape]:
    """transformers' own layers, which give float32 to each matrix and norm."""
    yield from attention_shapes(plan.config)
    usual, permuted = _usual_form(plan), _is_permuted(plan)
    headers, packed = plan.headers or {}, _packed_modules(plan)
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


def _fused_shapes(plan: Plan, tree: Any, specs: list[LayerSpec]) -> Iterator[Shape]:
    for mixer in (spec.mixer for spec in specs):
        yield replace(mixer, reuses=None) if isinstance(mixer, AttentionShape) else mixer
    # float32 is the less likely: for the head under DoLa, and for a large model's last MLPs.
    shapes = [*_fused_experts(plan, tree, specs), *_fused_linears(plan, tree, specs)]
    yield from sorted(shapes, key=lambda shape: shape.wide or getattr(shape, "widens", False))


def _fused_experts(
    plan: Plan, tree: Any, specs: list[LayerSpec]
) -> Iterator[ExpertsShape | LinearShape]:
    """Each layer's by its first expert, and a router that has a bias."""
    usual, headers, packed = _usual_form(plan), plan.headers or {}, _packed_modules(plan)
    if _stated(plan).get("quant_method") == "mxfp4":
        usual = WeightFormat("mxfp4", 0, 0, 4, mxfp4.GROUP)
    elif not (plan.quantize or any("experts.0." in name for name in packed)):
        usual = None
    for at, (spec, layer) in enumerate(zip(specs, tree.model.layers, strict=True)):
        if not spec.experts:
            continue
        experts, router = (layer.get_submodule(x) for x in (spec.experts, spec.router))
        count, *sizes = experts.down_proj.shape
        hidden, inner = sizes[::-1] if experts.is_transposed else sizes
        names = (packed.get(f"{at}.{spec.experts}.0.{x}_proj", "") for x in ("gate", "down"))
        gate, down = map(_trellis, [headers] * 2, names, (inner, hidden), (hidden, inner))
        form = usual or _plain_form(plan, 0, 0)
        shape = ExpertsShape(
            (gate, gate) if gate else (replace(form, n=2 * inner, k=hidden),),
            down or replace(form, n=hidden, k=inner),
            spec.activation,
            count,
            top_k_of(router),
            sigmoid=hasattr(router, "e_score_correction_bias"),
            permuted=bool(usual) and _is_permuted(plan),
        )
        yield from (shape, replace(shape, wide=True))
        if getattr(router, "bias", None) is not None:
            yield LinearShape((_plain_form(plan, count, hidden),), bias=True)


def _fused_linears(plan: Plan, tree: Any, specs: list[LayerSpec]) -> Iterator[LinearShape]:
    usual, headers, packed = _usual_form(plan), plan.headers or {}, _packed_modules(plan)

    def expected(prefix: str, role: str, linear: LinearSpec) -> Iterator[LinearShape]:
        names = [prefix + name for name in linear.modules]
        modules = [tree.get_submodule(name) for name in names]
        sizes, k = [each.out_features for each in modules], modules[0].in_features
        bias = any(each.bias is not None for each in modules)
        shape = LinearShape((), False, bias, linear.activation, linear.residual)
        stored = [packed.get(_tail(name), "") for name in names]
        trellises = [_trellis(headers, name, n, k) for name, n in zip(stored, sizes, strict=True)]
        if all(trellises):
            yield replace(shape, forms=tuple(filter(None, trellises)))
        elif usual and ((plan.quantize and role != "ba") or (any(stored) if headers else prefix)):
            # The permutation of `down` is folded into the matrix before it.
            shape = replace(shape, permuted=_is_permuted(plan) and role != "down")
            yield replace(shape, forms=(replace(usual, n=sum(sizes), k=k),))
            if not usual.bits:  # EXL2's matrices are joined only where their widths agree
                yield replace(shape, forms=tuple(replace(usual, n=n, k=k) for n in sizes))
        else:
            yield replace(shape, forms=(_plain_form(plan, sum(sizes), k),))

    layers = [(f"model.layers.{at}.", *x) for at, spec in enumerate(specs) for x in spec.linears]
    for prefix, role, linear in [*layers, ("", "head", LinearSpec(("lm_head",)))]:
        for shape in expected(prefix, role, linear):
            if not role.startswith("per_layer"):
                yield shape
            if role == "gate_up" or (role == "out" and not linear.residual):
                yield replace(shape, widens=True)
            elif role not in ("qkv", "ba", "out"):
                yield replace(shape, wide=True)


def _plain_form(plan: Plan, n: int, k: int) -> WeightFormat:
    dtype = plan.config.dtype if plan.config.dtype in PLAIN_KINDS else torch.float16
    return WeightFormat(PLAIN_KINDS[dtype], n, k, 8 * dtype.itemsize)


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
