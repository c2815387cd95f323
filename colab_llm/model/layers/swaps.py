"""Fills transformers' own modules, with our linear layers in place of its matrices.

Those modules compute in float32, so that no model overflows, while the matrices stay as stored.
"""

import weakref
from collections.abc import Container
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear, Projection
from colab_llm.kernels.quantized import PackedCodes, QuantizedWeight
from colab_llm.model.layers.experts import UnfusedExperts, holds_experts
from colab_llm.model.weights import Weights

# Quantizers may split what the tree holds as one matrix.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}
# Masks and frequencies, which older code saves though they follow from the config.
_COMPUTED = ("bias", "masked_bias", "position_ids", "inv_freq")


def fill(
    module: Any, path: str, weights: Weights, kernels: KernelBackend, done: Container[str] = ()
) -> nn.Module:
    """`module`, or what replaces it, with its weights. One that is not stored is an error.

    The modules whose paths are in `done` are left as they are.
    """
    if isinstance(module, Swapped | UnfusedExperts):  # of a block that several layers share
        return module
    if _is_linear(module):
        linear = weights.linear(kernels, {path: projections(module, path, weights)})
        return Swapped(module, linear, weights)
    if holds_experts(module):
        return UnfusedExperts(module, path, weights, kernels)
    prefix, is_table = f"{path}." if path else "", isinstance(module, nn.Embedding)
    if is_table and module.weight.is_meta:
        packed = weights.packed(f"{prefix}weight", *module.weight.shape)
        if isinstance(packed, QuantizedWeight) and packed.permutation is None:
            del module.weight
            module.weight = _PackedTable(packed, kernels.dtype)
    for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        if empty.is_meta:
            dtype = kernels.embedding_dtype if is_table else empty.dtype
            setattr(
                module, name, nn.Parameter(weights.tensor(prefix + name, empty.shape, dtype), False)
            )
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if buffer.is_meta or not (name in module._non_persistent_buffers_set or name in _COMPUTED):
            buffer = weights.tensor(prefix + name, buffer.shape, buffer.dtype)
        setattr(module, name, buffer.to(weights.device))
    for name, child in list(module.named_children()):
        if prefix + name not in done:
            setattr(module, name, fill(child, prefix + name, weights, kernels, done))
    if is_table and kernels.embedding_dtype != torch.float32:
        module.register_forward_hook(lambda _, __, rows: rows.float())
    if f"{path}.scales" in weights and f"{path}.weight" not in weights:
        # AutoAWQ scales the next matrix up, and divides the activation function's output to match.
        scales = weights.tensor(f"{path}.scales", weights.shape(f"{path}.scales"))
        module.register_forward_hook(lambda _, __, output: output / scales)
    filled: nn.Module = module
    return filled


def projections(linear: Any, path: str, weights: Weights) -> list[Projection]:
    """What a linear module of the tree is stored as: one matrix, or several end to end."""
    transposed, biased = isinstance(linear, Conv1D), linear.bias is not None
    n, k = reversed(linear.weight.shape) if transposed else linear.weight.shape
    parent, _, name = path.rpartition(".")
    parts = [f"{parent}.{part}" for part in _PARTS.get(name, ())]
    if not parts or f"{path}.weight" in weights or f"{parts[0]}.weight" not in weights:
        return [weights.projection(path, n, k, biased, transposed)]
    shares = [1, 1]
    if name == "qkv_proj":
        shares = [weights.config.num_attention_heads, *[weights.config.num_key_value_heads] * 2]
    sizes = [n * share // sum(shares) for share in shares]
    return [weights.projection(*part, k, biased) for part in zip(parts, sizes, strict=True)]


def _is_linear(module: nn.Module) -> bool:
    """Not a subclass that computes more, as some routers do."""
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"


class Swapped(nn.Module):
    """Our linear layer in the place of an `nn.Linear`, for callers that look at its `weight`."""

    def __init__(self, original: Any, linear: Linear, weights: Weights) -> None:
        super().__init__()
        self.linear, self._transposed = linear, isinstance(original, Conv1D)
        shape = original.weight.shape
        self.out_features, self.in_features = reversed(shape) if self._transposed else shape
        self._device, self._biased = weights.device, original.bias is not None
        self.weight = _OnDemand(self, shape, weights.device)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear(x)
        return y

    @cached_property
    def bias(self) -> Tensor | None:
        return self._offset if self._biased else None

    @cached_property
    def dense(self) -> Tensor:
        columns = self.forward(torch.eye(self.in_features, device=self._device)) - self._offset
        return columns if self._transposed else columns.T

    @property
    def _offset(self) -> Tensor:
        return self.forward(torch.zeros(1, self.in_features, device=self._device))[0]


class _PackedTable:
    """A quantized embedding's `weight`, of which only the rows that are looked up are expanded."""

    def __init__(self, packed: QuantizedWeight, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.device = packed.shape, dtype, packed.codes.device
        self.codes = PackedCodes(packed)

    @classmethod
    def __torch_function__(cls, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is not nn.functional.embedding:
            return NotImplemented
        tokens, table = args[:2]
        return table.codes.expand(tokens.flatten(), table.dtype).unflatten(0, tokens.shape)


class _OnDemand(Tensor):
    """Most callers want a weight's type or shape alone. It is expanded if one computes with it."""

    owner: Any
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, owner: Swapped, shape: torch.Size, device: torch.device) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        weight.owner = weakref.proxy(owner)  # a cycle would hold the matrix until a collection
        return weight

    @classmethod
    def __torch_dispatch__(cls, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.owner.dense, (args, kwargs or {}))
        return call(*args, **kwargs)
