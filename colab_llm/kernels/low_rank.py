"""A linear layer with the low-rank updates (LoRA) of one adapter, or of several in one batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from colab_llm.errors import ModelError
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear, Projection
from colab_llm.kernels.shapes import Activation, LinearShape

ALIGNMENT = 8  # of the sum of the ranks, for cuBLAS's tensor cores


class Update(NamedTuple):
    """`b @ a`, added to a weight's rows from `start` on."""

    adapter: int  # from 1, as 0 is the base model
    start: int
    a: Tensor  # [rank, K]
    b: Tensor  # [rows, rank], scaled


class AdapterSelection:
    """Each token's adapter in the step at hand. All the layers of a model share one."""

    def __init__(self) -> None:
        self.adapters: Tensor | None = None  # int32 [T], or [1] for all. None is the base alone

    def use(self, adapters: Tensor | None) -> None:
        self.adapters = adapters
        self.masks: dict[object, Tensor] = {}  # which layers with the same ranks share


class AdaptedLinear(Linear):
    """All the updates side by side take two matmuls, with a mask between that picks each row's.

    Without a `selection`, every token takes them all.
    """

    def __init__(
        self,
        kernels: KernelBackend,
        parts: Sequence[Projection],
        activation: Activation | None,
        updates: Sequence[Update],
        selection: AdapterSelection | None,
    ) -> None:
        super().__init__(None, activation)
        self._kernels, self.selection = kernels, selection
        owners = [update.adapter for update in updates for _ in update.a]
        self._owners = (*owners, *[-1] * (-len(owners) % ALIGNMENT))
        like, column = updates[0].a, 0
        a = like.new_zeros(len(self._owners), like.shape[1], dtype=kernels.adapter_dtype)
        b = a.new_zeros(sum(part.weight.shape[0] for part in parts), len(a))
        for update in updates:
            own = slice(column, column := column + len(update.a))
            a[own], b[update.start : update.start + len(update.b), own] = update.a, update.b
        self._owner_of_column = torch.tensor(self._owners, dtype=torch.int32, device=a.device)
        self.base = kernels.linear(parts)
        self.a, self.b = kernels.linear([Projection(a)]), kernels.linear([Projection(b)])

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        yield from self.base.shapes(residual, wide)
        yield from self.a.shapes(wide=wide)
        yield from self.b.shapes(residual=True, wide=wide)

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert residual is None or not self.activation
        y = self.base.project(x, residual)
        if not self.selection:
            y = self.b.project(self.a.project(x), y)
        elif (adapters := self.selection.adapters) is not None:
            if len(adapters) not in (1, len(x)):
                raise ModelError(
                    "This family's layers regroup their tokens, so adapters cannot share a batch. "
                    "Serve one adapter, with --repo-id."
                )
            low, masks = self.a.project(x), self.selection.masks
            self._kernels.mask_columns(low, self._owner_of_column, adapters, masks, self._owners)
            y = self.b.project(low, y)
        return self._kernels.activate(y, self.activation) if self.activation else y
