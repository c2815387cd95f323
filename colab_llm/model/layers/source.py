"""Reads the weights that belong in one of transformers' modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear, Projection
from colab_llm.kernels.shapes import Activation
from colab_llm.model.layers.swaps import projections
from colab_llm.model.weights import Weights


class Norm(NamedTuple):
    weight: Tensor  # its dtype is the result's. [n, size] gives n results
    eps: float


class ModuleWeights:
    """One of transformers' modules, and the stored weights that belong in it."""

    def __init__(self, module: Any, path: str, weights: Weights) -> None:
        self.module, self.path, self.weights = module, path, weights

    def at(self, name: str) -> Any:
        return self.module.get_submodule(name)

    def tensor(self, name: str) -> Tensor:
        parent, _, leaf = name.rpartition(".")
        shape = getattr(self.at(parent), leaf).shape
        return self.weights.tensor(f"{self.path}.{name}", shape, torch.float32)

    def projections(self, *names: str) -> list[Projection]:
        stored = (projections(self.at(x), f"{self.path}.{x}", self.weights) for x in names)
        return [part for parts in stored for part in parts]

    def linear(
        self, kernels: KernelBackend, names: Sequence[str], activation: Activation | None = None
    ) -> Linear:
        modules = {f"{self.path}.{name}": self.projections(name) for name in names}
        return self.weights.linear(kernels, modules, activation)

    def is_adapted(self, *names: str) -> bool:
        return any(self.weights.updates(f"{self.path}.{name}") for name in names)

    def norm(self, name: str, dtype: torch.dtype = torch.float32) -> Norm:
        """Some families store the weight less one, which a weight of zero shows."""
        module, weight = self.at(name), self.tensor(f"{name}.weight")
        zeros = {"weight": torch.zeros(len(weight))}
        adds_one = torch.func.functional_call(module, zeros, torch.ones(1, len(weight))).any()
        eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        return Norm((weight + 1 if adds_one else weight).to(dtype), eps)
