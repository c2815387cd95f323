"""The decoder layer of Llama-style families, fused."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend, Rotary
from colab_llm.kernels.linear import Projection, fold_permutation
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.shapes import AttentionShape, LinearShape
from colab_llm.model.layers.attention import Step
from colab_llm.model.layers.swaps import projections
from colab_llm.model.weights import Weights

# Families whose layers are all alike but for their windows, so that a check of one holds for all.
FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_vl_text", "phi3")
_ONE_WINDOW = ("mistral", "phi3")  # in the config. The others have theirs by layer, if at all


class Norm(nn.Module):
    """RMS norm in one launch, from the float32 residual stream to the matrices' own type."""

    def __init__(self, original: Any, path: str, weights: Weights, kernels: KernelBackend) -> None:
        super().__init__()
        self.weight = weights.tensor(f"{path}.weight", original.weight.shape, kernels.dtype)
        self.eps, self.kernel = original.variance_epsilon, kernels.rms_norm

    def project(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.project(hidden[0])[None]


class FusedLayer(nn.Module):
    """A decoder layer in 9 launches, with its residual stream in float32."""

    def __init__(self, original: Any, path: str, weights: Weights, kernels: KernelBackend) -> None:
        super().__init__()
        modules, attention = dict(original.named_modules()), original.self_attn

        def read(part_of: str, *names: str) -> list[Projection]:
            present = [name for x in names if (name := f"{part_of}.{x}_proj") in modules]
            stored = [projections(modules[name], f"{path}.{name}", weights) for name in present]
            return [part for parts in stored for part in parts]

        self.scale = attention.scaling
        self.wide_attention = self.wide_mlp = False  # float32 between their matmuls
        self.attention_norm, self.mlp_norm = (
            Norm(modules[name], f"{path}.{name}", weights, kernels)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        self.qk_norms = None
        if hasattr(attention, "q_norm"):
            names, size = [f"{path}.self_attn.{x}_norm.weight" for x in "qk"], attention.head_dim
            self.qk_norms = torch.stack([weights.tensor(x, (size,), kernels.dtype) for x in names])
        self.qkv = kernels.linear(read("self_attn", "q", "k", "v", "qkv"))
        self.out = kernels.linear(read("self_attn", "o"))
        gate_up, down = fold_permutation(read("mlp", "gate", "up", "gate_up"), *read("mlp", "down"))
        self.gate_up = kernels.linear(gate_up, gated=True)
        self.down = kernels.linear([down])

    def shapes(self) -> Iterator[LinearShape]:
        yield from self.qkv.shapes()
        yield from self.out.shapes(residual=True, wide=self.wide_attention)
        yield from self.gate_up.shapes(wide=self.wide_mlp)
        yield from self.down.shapes(residual=True, wide=self.wide_mlp)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: Step, **_: Any
    ) -> Tensor:
        (shape, cache), (cos, sin) = next(step.attention), position_embeddings
        x, kernels = hidden[0], step.kernels  # [T, hidden size]
        qkv = self.qkv.project(self.attention_norm.project(x)).view(len(x), -1, shape.size)
        rotary = Rotary(cos[0], sin[0], self.qk_norms, self.attention_norm.eps)
        kernels.rotate_and_store(qkv, cache, step.batch, rotary)
        attended = kernels.attend(qkv, cache, step.batch, self.scale, shape.window, None).flatten(1)
        x = self.out.project(attended.float() if self.wide_attention else attended, residual=x)
        normed = self.mlp_norm.project(x)
        inner = self.gate_up.project(normed.float() if self.wide_mlp else normed)
        return self.down.project(inner, residual=x)[None]

    def widen_where_needed(self, shape: AttentionShape) -> None:
        """Use float32, which takes more launches, where some input might overflow float16.

        Both blocks get normed inputs. Of H dimensions, one aimed at a neuron gives its gate and its
        factor each sqrt(H) times what a random one does: about 3H times their mean product.
        """
        size = len(self.mlp_norm.weight)
        x = torch.randn(32, size, device=self.mlp_norm.weight.device)
        zero, limit = torch.zeros_like(x), torch.finfo(torch.float16).max / (3 * size)

        def safe(*outputs: Tensor) -> bool:
            return all(bool((each.float().abs().mean(0) < limit).all()) for each in outputs)

        # On the reference, as the norm kernel has not had its check yet.
        normed = [
            EXACT.rms_norm(x, each.weight, each.eps)
            for each in (self.attention_norm, self.mlp_norm)
        ]
        qkv = self.qkv.project(normed[0]).view(len(x), -1, shape.size)
        values = qkv[:, -shape.kv_heads :].repeat_interleave(shape.heads // shape.kv_heads, 1)
        self.wide_attention = not safe(self.out.project(values.flatten(1), zero))
        inner = self.gate_up.project(normed[1])
        self.wide_mlp = not safe(inner, self.down.project(inner, zero))


def attention_shape(attention: Any, rotated: int) -> AttentionShape:
    config = attention.config
    holder = config if config.model_type in _ONE_WINDOW else attention
    return AttentionShape(
        *(config.num_attention_heads, config.num_key_value_heads, attention.head_dim),
        window=getattr(holder, "sliding_window", None),
        norms=hasattr(attention, "q_norm"),
        rotated=rotated,
    )
