"""The part of a fused layer that looks at earlier tokens: attention, or a recurrent rule."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend, Rotary
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.shapes import AttentionShape, RecurrentShape
from colab_llm.model.layers.source import ModuleWeights


class LayerInputs(NamedTuple):
    batch: Batch
    memory: Tensor  # the layer's KV cache, or its recurrent state
    rope: tuple[Tensor, Tensor]  # cosines and sines
    per_layer_input: Tensor | None = None  # Gemma 4's [T, size]


class Attention(nn.Module):
    def __init__(
        self, shape: AttentionShape, source: ModuleWeights, kernels: KernelBackend
    ) -> None:
        super().__init__()
        self.shape, self._kernels, self._scale = shape, kernels, source.at("self_attn").scaling
        self._sinks = source.tensor("self_attn.sinks") if shape.sinks else None
        self._norms, self._eps = None, 0.0
        if shape.norms:
            names = "qk" if shape.layout.stored else "qq"
            norms = [source.norm(f"self_attn.{x}_norm", kernels.dtype) for x in names]
            self._norms, self._eps = torch.stack([norm.weight for norm in norms]), norms[0].eps

    def forward(self, projected: Tensor, _: None, inputs: LayerInputs) -> Tensor:
        shape, cache = self.shape, inputs.memory
        batch = inputs.batch.windowed if shape.window else inputs.batch
        qkv = projected.view(len(projected), -1, shape.size)
        rotary = Rotary(*inputs.rope, self._norms, self._eps, shape.interleaved, shape.value_norm)
        self._kernels.rotate_and_store(qkv, cache, batch, rotary, shape.layout)
        how = self._scale, shape.window, shape.softcap, self._sinks, shape.layout
        return self._kernels.attend(qkv, cache, batch, *how).flatten(1)

    def typical_output(self, projected: Tensor) -> Tensor:
        shape = self.shape
        values = projected.view(len(projected), -1, shape.size)[:, -shape.kv_heads :]
        if shape.value_norm or not shape.layout.stored:
            values = torch.randn_like(values)
        return values.repeat_interleave(shape.heads // shape.kv_heads, 1).flatten(1)


class GatedDeltaNet(nn.Module):
    def __init__(
        self, shape: RecurrentShape, source: ModuleWeights, kernels: KernelBackend
    ) -> None:
        super().__init__()
        self.shape, self._kernels = shape, kernels
        self._weights = DeltaWeights(
            shape,
            taps=source.tensor("linear_attn.conv1d.weight")[:, 0].T.contiguous(),
            decay_rate=-source.tensor("linear_attn.A_log").exp(),
            decay_bias=source.tensor("linear_attn.dt_bias"),
            norm=source.tensor("linear_attn.norm.weight"),
            eps=source.at("linear_attn.norm").variance_epsilon,
        )

    def forward(self, qkvz: Tensor, ba: Tensor, inputs: LayerInputs) -> Tensor:
        return self._kernels.gated_delta(qkvz, ba, inputs.memory, inputs.batch, self._weights)

    def typical_output(self, qkvz: Tensor) -> Tensor:
        gain = self._weights.norm.repeat(self.shape.value_heads).to(qkvz.dtype)
        return qkvz[:, self.shape.channels :] * gain
