"""A linear layer with the low-rank updates (LoRA) of one adapter, or of several in one batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from colab_llm.errors import ModelError
from colab_llm.kernels.linear import Linear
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
    """`base` has no activation, as the updates come first. With no `selection`, all of them do."""

    def __init__(
        self, base: Linear, activation: Activation | None, selection: AdapterSelection | None
    ) -> None:
        super().__init__(None, activation)
        self.base, self.selection = base, selection

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        return self.base.shapes(residual, wide)

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert residual is None or not self.activation
        y = self.base.project(x, residual)
        if not self.selection:
            y = self._add_updates(x, y, None)
        elif (adapters := self.selection.adapters) is not None:
            if len(adapters) not in (1, len(x)):
                raise ModelError(
                    "This family's layers regroup their tokens, so adapters cannot share a batch. "
                    "Serve one adapter, with --repo-id."
                )
            y = self._add_updates(x, y, adapters)
        return self._activate(y, self.activation) if self.activation else y

    def _add_updates(self, x: Tensor, y: Tensor, adapters: Tensor | None) -> Tensor:
        """Those of each row's adapter, or all of them. It may change y."""
        raise NotImplementedError

    def _activate(self, y: Tensor, activation: Activation) -> Tensor:
        return activation(*y.chunk(2, 1))


class StackedAdaptedLinear(AdaptedLinear):
    """All the updates side by side take two matmuls, with a mask between that picks each row's."""

    def __init__(
        self,
        base: Linear,
        activation: Activation | None,
        updates: Sequence[Update],
        selection: AdapterSelection | None,
        outputs: int,
        dense: Callable[[Tensor], Linear],
    ) -> None:
        """`dense` makes the layer of a plain weight."""
        super().__init__(base, activation, selection)
        owners = [update.adapter for update in updates for _ in range(len(update.a))]
        self._owners = (*owners, *[-1] * (-len(owners) % ALIGNMENT))  # of each of A's rows
        like, column = updates[0].a, 0
        a = like.new_zeros(len(self._owners), like.shape[1])
        b = like.new_zeros(outputs, len(a))
        for update in updates:
            own = slice(column, column := column + len(update.a))
            a[own], b[update.start : update.start + len(update.b), own] = update.a, update.b
        self._owners_on_device = torch.tensor(self._owners, dtype=torch.int32, device=a.device)
        self.a, self.b = dense(a), dense(b)

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        yield from super().shapes(residual, wide)
        yield from self.a.shapes(wide=wide)
        yield from self.b.shapes(residual=True, wide=wide)

    def _add_updates(self, x: Tensor, y: Tensor, adapters: Tensor | None) -> Tensor:
        low = self.a.project(x)
        if self.selection and adapters is not None:
            if (mask := self.selection.masks.get(self._owners)) is None:
                mask = self._owners_on_device != adapters[:, None]
                self.selection.masks[self._owners] = mask
            low.masked_fill_(mask, 0)
        return self.b.project(low, y)
