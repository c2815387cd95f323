"""The choices in which families' decoder layers differ, read from transformers' module as data."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from colab_llm.kernels.shapes import (
    GELU,
    SILU,
    Activation,
    AttentionShape,
    QkvLayout,
    RecurrentShape,
)
from colab_llm.model.config import is_remote

log = logging.getLogger(__name__)
# Families whose layers differ in nothing but what a `LayerSpec` holds.
FAMILIES = (
    *("llama", "mistral", "ministral", "mixtral", "phi3", "gpt_oss", "glm", "glm4", "glm4_moe"),
    *("qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3", "qwen3_moe"),
    *("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
)
_ONE_WINDOW = ("mistral", "mixtral", "phi3")  # in the config. The others have theirs by layer
_INTERLEAVED_ROPE = ("glm", "glm4")


class Unfusable(Exception):
    """The layer does something that the fused one cannot."""


class LinearSpec(NamedTuple):
    """Some of a layer's linear modules, which one of ours computes end to end."""

    modules: tuple[str, ...]
    activation: Activation | None = None
    residual: bool = False


@dataclass(frozen=True)
class LayerSpec:
    """Modules are named by their paths within the layer."""

    mixer: AttentionShape | RecurrentShape
    layer_type: str | None  # which picks its rope
    activation: Activation
    mixer_post_norm: str | None  # of the mixer's output, before it joins the residual stream
    mlp_norm: str
    mlp_post_norm: str | None
    experts: str | None
    router: str | None
    shared_gate: str | None  # weighs the dense MLP beside the experts
    linears: tuple[tuple[str, LinearSpec], ...]  # by role

    @property
    def has_parallel_experts(self) -> bool:
        """As in Gemma 4: the experts and the dense MLP each have norms of their own."""
        return self.experts == "experts"


def fusable_specs(tree: Any) -> list[LayerSpec] | None:
    """One for each layer, or None if the fused layer cannot stand in for all of them."""
    if tree.config.model_type not in FAMILIES or is_remote(tree.config):
        return None
    specs: list[LayerSpec] = []
    try:
        for index, layer in enumerate(tree.model.layers):
            specs.append(read_spec(tree.model, layer, index, specs))
    except (Unfusable, AttributeError, KeyError):  # the last two: from another transformers
        log.info("the fused layer does not suit this model", exc_info=True)
        return None
    return specs


def rope_of(backbone: Any, layer_type: str | None) -> tuple[torch.Tensor, float]:
    """The frequencies, and the factor on their cosines and sines."""
    rotary = getattr(backbone.rotary_emb, "original", backbone.rotary_emb)  # under `LongRope`
    prefix = f"{layer_type}_" if hasattr(rotary, f"{layer_type}_inv_freq") else ""
    return getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")


def top_k_of(router: Any) -> int:
    return int(router.top_k if hasattr(router, "top_k") else router.config.top_k_experts)


def read_spec(backbone: Any, layer: Any, index: int, earlier: list[LayerSpec]) -> LayerSpec:
    modules = dict(layer.named_modules())
    layer_type = (getattr(backbone.config, "layer_types", None) or [None] * (index + 1))[index]

    def first(*names: str) -> str | None:
        return next((name for name in names if name in modules), None)

    def linear(parent: str, *names: str, **how: Any) -> LinearSpec:
        return LinearSpec(
            tuple(filter(modules.__contains__, (f"{parent}.{x}" for x in names))), **how
        )

    is_sandwich = "pre_feedforward_layernorm" in modules
    mixer_post_norm = (
        "post_attention_layernorm" if is_sandwich else first("post_self_attn_layernorm")
    )
    mlp_post_norm = first("post_feedforward_layernorm", "post_mlp_layernorm")
    experts, shared_gate = first("mlp.experts", "experts"), first("mlp.shared_expert_gate")
    dense = first(*(f"{x}.down_proj" for x in ("mlp", "mlp.shared_expert", "mlp.shared_experts")))
    dense = dense and dense.removesuffix(".down_proj")
    activation = _activation(modules[str(dense or experts)])
    mixer: AttentionShape | RecurrentShape
    if "linear_attn" in modules:
        mixer = _recurrent_shape(layer.linear_attn)
        linears = {
            "qkv": linear("linear_attn", "in_proj_qkv", "in_proj_z"),
            "ba": linear("linear_attn", "in_proj_b", "in_proj_a"),
            "out": linear("linear_attn", "out_proj", residual=not mixer_post_norm),
        }
    else:
        mixer = _attention_shape(backbone, layer.self_attn, layer_type, earlier)
        linears = {
            "qkv": linear("self_attn", "q_proj", "k_proj", "v_proj", "qkv_proj"),
            "out": linear("self_attn", "o_proj", residual=not mixer_post_norm),
        }
    if dense:
        names = "gate_proj", "up_proj", "gate_up_proj"
        linears["gate_up"] = linear(dense, *names, activation=activation)
        linears["down"] = linear(dense, "down_proj", residual=not (mlp_post_norm or shared_gate))
    if "per_layer_input_gate" in modules:
        linears["per_layer_gate"] = LinearSpec(("per_layer_input_gate",))
        linears["per_layer_out"] = LinearSpec(("per_layer_projection",))
    return LayerSpec(
        mixer,
        layer_type,
        activation,
        mixer_post_norm,
        mlp_norm="pre_feedforward_layernorm" if is_sandwich else "post_attention_layernorm",
        mlp_post_norm=mlp_post_norm,
        experts=experts,
        router=first("mlp.gate", "mlp.router", "router") if experts else None,
        shared_gate=shared_gate,
        linears=tuple(linears.items()),
    )


def _activation(mlp: Any) -> Activation:
    if hasattr(mlp, "limit"):  # gpt-oss
        return Activation(slope=mlp.alpha, limit=mlp.limit, shift=1.0)
    x, function = torch.linspace(-4, 4, 17), getattr(mlp, "act_fn", None) or mlp.activation_fn
    for activation in (SILU, GELU):
        if torch.allclose(activation(x, torch.ones_like(x)), function(x), atol=1e-5):
            return activation
    raise Unfusable(f"its activation is {function}")


def _recurrent_shape(mixer: Any) -> RecurrentShape:
    heads = mixer.num_k_heads, mixer.num_v_heads
    shape = RecurrentShape(*heads, mixer.head_k_dim, mixer.head_v_dim, mixer.conv_kernel_size)
    if not shape.is_supported:
        raise Unfusable(f"its recurrent layers are {shape}")
    return shape


def _attention_shape(
    backbone: Any, attention: Any, layer_type: str | None, earlier: list[LayerSpec]
) -> AttentionShape:
    config, size = backbone.config, attention.head_dim
    heads, family = config.num_attention_heads, config.model_type
    reuses, stored = None, 1 if getattr(attention, "v_proj", True) is None else 2
    if getattr(attention, "is_kv_shared_layer", False):
        calls = [each for each in earlier if isinstance(each.mixer, AttentionShape)]
        alike = [at for at, each in enumerate(calls) if each.layer_type == layer_type]
        reuses, stored = alike[-1], 0
        if (source := calls[reuses].mixer.reuses) is not None:  # type: ignore[union-attr]
            reuses = source
    query = getattr(attention, "q_proj", None)
    is_gated = query is not None and query.out_features == 2 * heads * size
    return AttentionShape(
        heads,
        kv_heads=heads // attention.num_key_value_groups,
        size=size,
        window=getattr(config if family in _ONE_WINDOW else attention, "sliding_window", None),
        norms=hasattr(attention, "q_norm"),
        softcap=getattr(attention, "attn_logit_softcapping", None),
        rotated=2 * len(rope_of(backbone, layer_type)[0]),
        reuses=reuses,
        layout=QkvLayout(is_gated, stored),
        interleaved=family in _INTERLEAVED_ROPE,
        value_norm=hasattr(attention, "v_norm") and stored > 0,
        sinks=hasattr(attention, "sinks"),
    )
