"""Compiles a model's kernels while its weights download, as far as its config and headers tell.

The self-tests of the load are run early, on made-up weights. A wrong guess costs only time.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from colab_llm.hub.listing import Headers
from colab_llm.hub.plan import Plan
from colab_llm.kernels.quantized import WIDTHS
from colab_llm.kernels.shapes import LinearShape, Shape, WeightFormat
from colab_llm.kernels.trellis import MULTIPLIERS
from colab_llm.model.files import read_json
from colab_llm.model.layers.fused import FAMILIES, attention_shape
from colab_llm.model.quantization.exl3 import HALF_WORDS
from colab_llm.model.quantization.quantize import GROUP
from colab_llm.model.tree import empty_tree


def expected_shapes(plan: Plan) -> Iterator[Shape]:
    if plan.config.get_text_config().model_type not in FAMILIES:
        return
    backbone = empty_tree(plan.config).model
    yield attention_shape(
        backbone.layers[0].self_attn, rotated=2 * len(backbone.rotary_emb.inv_freq)
    )
    variants = dict.fromkeys(_variants(plan, backbone))
    for variant, wide in sorted(variants, key=lambda each: each[1]):  # float32 is the less likely
        yield replace(variant, wide=wide)


def _variants(plan: Plan, backbone: Any) -> Iterator[tuple[LinearShape, bool]]:
    """Each with whether it may be given float32, as the head and a large model's last MLPs are."""
    stated = read_json(plan.source.folder / "config.json").get("quantization_config") or {}
    usual, headers = _usual_form(plan, stated), plan.headers or {}
    ordered = stated.get("quant_method") == "exl2" or bool(stated.get("desc_act"))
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
            how["permuted"] = ordered and "down_proj" not in outputs  # that order is folded away
            yield LinearShape((replace(usual, n=sum(outputs.values()), k=k),), **how)
            if not usual.bits:  # EXL2's matrices are joined only where their widths agree
                yield LinearShape(tuple(replace(usual, n=n, k=k) for n in outputs.values()), **how)

    for index in range(len(backbone.layers)):
        attends, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
        for variant in (
            *layer(attends, {"q_proj": heads, "k_proj": keys, "v_proj": keys}, size, bias=bias),
            *layer(attends, {"o_proj": size}, heads, residual=True),
        ):
            yield variant, False
        for variant in (
            *layer(mlp, {"gate_proj": inner, "up_proj": inner}, size, gated=True),
            *layer(mlp, {"down_proj": size}, inner, residual=True),
        ):
            yield from ((variant, False), (variant, True))
    stored = {name.removeprefix("lm_head.") for name in headers if name.startswith("lm_head.")}
    if plan.quantize or stored - {"weight", "bias"}:
        for variant in layer("", {"lm_head": config.vocab_size}, size):
            yield from ((variant, False), (variant, True))


def _trellis(headers: Headers, module: str, n: int, k: int) -> WeightFormat | None:
    """EXL3 picks a width for each matrix, and names its codebook by a tensor beside it."""
    tiles = headers.get(f"{module}.trellis")
    if not tiles or len(tiles.shape) != 3 or tiles.shape[2] not in HALF_WORDS:
        return None
    marked = [codebook for codebook in MULTIPLIERS if f"{module}.{codebook}" in headers]
    return WeightFormat(marked[0] if marked else "3inst", n, k, tiles.shape[2] / 16)


def _usual_form(plan: Plan, stated: Mapping[str, Any]) -> WeightFormat | None:
    """That of most of its matrices, but for their sizes."""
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
