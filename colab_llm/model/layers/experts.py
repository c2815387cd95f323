"""A mixture's experts as linear layers of ours, each packed as it was stored."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Projection
from colab_llm.model.weights import Weights

# The matrices that one expert's share of a stacked weight may be stored as.
_APART: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}


def holds_experts(module: Any) -> bool:
    """Whether `module` follows transformers' interface for experts, and has no other weights."""
    return hasattr(module, "has_gate") and all(
        name.removesuffix("_bias") in _APART for name, _ in module.named_parameters()
    )


class Experts(nn.Module):
    def __init__(self, original: Any, path: str, weights: Weights, kernels: KernelBackend) -> None:
        super().__init__()
        self.activate = original._apply_gate if original.has_gate else original.act_fn
        self.up, self.down = (
            nn.ModuleList(kernels.linear(parts) for parts in _read(original, path, name, weights))
            for name in ("gate_up_proj" if original.has_gate else "up_proj", "down_proj")
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, hidden size] and two of [T, k]. It waits once for the GPU, to learn the choices."""
        chosen, order = top_k_index.flatten().sort(stable=True)
        experts, counts = torch.stack(chosen.unique_consecutive(return_counts=True)).tolist()
        inputs = hidden_states[order // top_k_index.shape[1]].split(counts)
        inner = torch.cat([self.up[e](x) for e, x in zip(experts, inputs, strict=True)])
        inputs = self.activate(inner).split(counts)
        outputs = torch.cat([self.down[e](x) for e, x in zip(experts, inputs, strict=True)])
        by_token = outputs[order.argsort()].unflatten(0, top_k_index.shape)
        mixed: Tensor = (by_token * top_k_weights[..., None]).sum(1)
        return mixed


def _read(original: Any, path: str, name: str, weights: Weights) -> Iterator[list[Projection]]:
    """Each expert's matrices for the stacked weight `name`."""
    shape = getattr(original, name).shape
    count, n, k = (shape[0], shape[2], shape[1]) if original.is_transposed else shape
    for parts in _APART[name]:
        joins = len(parts) == 1 or original.is_concatenated  # not if gates and factors alternate
        if joins and f"{path}.0.{parts[0]}.weight" in weights:
            for expert in range(count):
                modules = [f"{path}.{expert}.{part}" for part in parts]
                yield [
                    weights.projection(each, n // len(parts), k, original.has_bias)
                    for each in modules
                ]
            return
    stacked = weights.stack(f"{path}.{name}", shape)
    biases = weights.tensor(f"{path}.{name}_bias", (count, n)) if original.has_bias else None
    for expert, matrix in enumerate(stacked):
        bias = None if biases is None else biases[expert]
        yield [weights.matrix(matrix.T if original.is_transposed else matrix, bias)]
