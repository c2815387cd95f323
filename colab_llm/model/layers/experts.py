"""A mixture's experts, read from a checkpoint as they were stored, packed or not."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.experts import Expert
from colab_llm.kernels.linear import Linear, Projection, select_rows
from colab_llm.kernels.reference.experts import mix_by_expert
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


def read_gated_experts(original: Any, path: str, weights: Weights) -> Iterator[Expert]:
    """One at a time, so that each can be packed before the next is read."""
    firsts, seconds = (_read(original, path, x, weights) for x in ("gate_up_proj", "down_proj"))
    for gate_up, [down] in zip(firsts, seconds, strict=True):
        if len(gate_up) == 1 and not original.is_concatenated:  # gates and factors alternate
            rows = torch.arange(gate_up[0].weight.shape[0], device=weights.device)
            gate_up = [select_rows(gate_up[0], rows.view(-1, 2).T.flatten())]
        yield Expert(gate_up, down)


class UnfusedExperts(nn.Module):
    """In the place of transformers' module, whose router and activation it keeps."""

    def __init__(self, original: Any, path: str, weights: Weights, kernels: KernelBackend) -> None:
        super().__init__()
        self.activate = original._apply_gate if original.has_gate else original.act_fn
        self._alternates = original.has_gate and not original.is_concatenated
        self._stored_apart = False
        self.up, self.down = nn.ModuleList(), nn.ModuleList()
        for parts in _read(
            original, path, "gate_up_proj" if original.has_gate else "up_proj", weights
        ):
            self.up.append(kernels.linear(parts))
            self._stored_apart = len(parts) > 1
        self.down.extend(map(kernels.linear, _read(original, path, "down_proj", weights)))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, hidden size] and two of [T, k]. It waits once for the GPU, to learn the choices."""
        return mix_by_expert(hidden_states, top_k_index, top_k_weights, self._run)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        inner = cast(Linear, self.up[expert]).project(x)
        if self._alternates and self._stored_apart:
            inner = torch.stack(inner.chunk(2, 1), 2).flatten(1)
        return cast(Linear, self.down[expert]).project(self.activate(inner))


def _read(original: Any, path: str, name: str, weights: Weights) -> Iterator[list[Projection]]:
    """Each expert's matrices for the stacked weight `name`."""
    shape = getattr(original, name).shape
    count, n, k = (shape[0], shape[2], shape[1]) if original.is_transposed else shape
    for parts in _APART[name]:
        if f"{path}.0.{parts[0]}.weight" in weights:
            for expert in range(count):
                modules = [f"{path}.{expert}.{part}" for part in parts]
                yield [
                    weights.projection(x, n // len(parts), k, original.has_bias) for x in modules
                ]
            return
    biases = weights.tensor(f"{path}.{name}_bias", (count, n)) if original.has_bias else None
    if f"{path}.{name}_blocks" in weights:
        for expert, packed in enumerate(weights.mxfp4_stack(f"{path}.{name}", count, n, k)):
            yield [Projection(packed, None if biases is None else biases[expert])]
        return
    for expert, matrix in enumerate(weights.stack(f"{path}.{name}", shape)):
        bias = None if biases is None else biases[expert]
        yield [weights.matrix(matrix.T if original.is_transposed else matrix, bias)]
