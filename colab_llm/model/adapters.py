"""PEFT adapters' tensors, and a checkpoint's weights as those adapters change them."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from colab_llm.errors import ModelError
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear, Packed, Projection
from colab_llm.kernels.low_rank import AdapterSelection, Update
from colab_llm.kernels.shapes import Activation
from colab_llm.model.adapter_config import MERGE, AdapterConfig
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.weights import Weights

_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|token_adapter)(?=\.)")
_PAIR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
_TOKENS = ".trainable_tokens_delta"
_TOWER = re.compile(r"vision|visual|multi_modal|connector")
_UNUSED = re.compile(r"audio|^mtp\.")  # no answer depends on these
ALONE = "Serve it by itself, with --repo-id."


def tree_name(stored: str) -> str:
    """Of a tensor in an adapter's file, as the model without peft's wrappers has it."""
    return _PEFT_WRAPPERS.sub("", stored)


class Adapter:
    """Modules and weights go by their names in the model that was trained."""

    def __init__(self, name: str, config: AdapterConfig, file: Path, device: torch.device) -> None:
        self.name, self.config, self._file = name, config, Checkpoint([file], device)
        self.saved = {tree_name(stored): stored for stored in self._file.names}  # whole tensors
        self.pairs: dict[str, tuple[str, str]] = {}  # the stored names of a module's A and B
        self.tokens: dict[str, str] = {}  # of an embedding's trained rows
        for name in list(self.saved):
            if found := _PAIR.fullmatch(name):
                other = f"{found[1]}.lora_{found[2].replace('A', 'B')}"
                if other in self.saved:
                    pair = self.saved.pop(name), self.saved.pop(other)
                    if self._read(pair[1]).any():  # B stays zero where no gradient came
                        self.pairs[found[1]] = pair
            elif name.endswith(_TOKENS):
                self.tokens[name.removesuffix(_TOKENS)] = self.saved.pop(name)

    def whole(self, name: str, shape: Sequence[int]) -> Tensor:
        if (stored := self._file.shape(self.saved[name])) != tuple(shape):
            raise self._misfit(name, stored, shape)
        return self._file.tensor(self.saved[name], shape)

    def factors(self, module: str, n: int, k: int) -> tuple[Tensor, Tensor]:
        """A [rank, K] and the scaled B [N, rank], in float32."""
        a, b = map(self._read, self.pairs[module])
        if "lora_embedding" in self.pairs[module][0]:  # a table is a transposed matrix
            a, b = b.T, a.T
        if (a.shape[1:], b.shape) != ((k,), (n, len(a))):
            raise self._misfit(module, (len(b), a.shape[-1]), (n, k))
        return a, b * self.config.scale(module, len(a))

    def with_trained_tokens(self, module: str, table: Tensor) -> Tensor:
        rows, table = self._read(self.tokens[module]), table.clone()
        tokens = self.config.trained_tokens(module)
        if rows.shape != (len(tokens), table.shape[1]) or max(tokens) >= len(table):
            raise self._misfit(module, (max(tokens, default=0) + 1, rows.shape[-1]), table.shape)
        table[tokens] = rows.to(table.dtype)
        return table

    def _read(self, stored: str) -> Tensor:
        return self._file.tensor(stored, self._file.shape(stored)).float()

    def _misfit(self, name: str, own: Sequence[int], wanted: Sequence[int]) -> ModelError:
        return ModelError(
            f"The adapter {self.name} is for another model: its {name} is {list(own)}, and the "
            f"base's is {list(wanted)}. It was trained on {self.config.base_model_name_or_path}: "
            "give that model, or a quantized edition of it, as the base."
        )


class AdaptedWeights(Weights):
    """Beside the base, each of `adapters` updates linear layers, for the tokens that select it.

    Without `beside_base` there is one adapter, for all tokens, and it may change any weight.
    """

    def __init__(
        self,
        tree: Any,
        checkpoint: Checkpoint,
        reader: Reader | None,
        pack: bool = False,
        *,
        adapters: Sequence[Adapter],
        beside_base: bool,
    ) -> None:
        super().__init__(tree, checkpoint, reader, pack)
        self._base = Weights(tree, checkpoint, reader)
        self._base._read, self._adapters = self._read, adapters
        self.selection = AdapterSelection() if beside_base else None
        self._pairs = [{self._bare(name): name for name in each.pairs} for each in adapters]
        self._applied: set[tuple[int, str]] = set()  # by adapter, the modules and weights
        self._saved = {} if beside_base else {self._bare(x): x for x in adapters[0].saved}
        self._tokens = {} if beside_base else {self._bare(x): x for x in adapters[0].tokens}
        self._as_linear: set[str] = set()  # weights being read for a layer that adds its updates

    def as_stored(self) -> Weights:
        unpacked: Any = super().as_stored()
        unpacked._applied, unpacked._base = set(), copy.copy(self._base)
        unpacked._base._read = unpacked._read
        return unpacked  # type: ignore[no-any-return]

    def updates(self, module: str) -> bool:
        return any(self._bare(module) in pairs for pairs in self._pairs)

    def linear(
        self,
        kernels: KernelBackend,
        modules: Mapping[str, Sequence[Projection]],
        activation: Activation | None = None,
    ) -> Linear:
        updates, start = [], 0
        for path, parts in modules.items():
            n, k = sum(part.weight.shape[0] for part in parts), parts[0].weight.shape[1]
            for index, pairs in enumerate(self._pairs):
                if module := pairs.get(self._bare(path)):
                    factors = self._adapters[index].factors(module, n, k)
                    updates.append(Update(index + 1, start, *factors))
                    self._applied.add((index, module))
            start += n
        if not updates:
            return super().linear(kernels, modules, activation)
        joined = [part for parts in modules.values() for part in parts]
        return kernels.adapted_linear(joined, activation, updates, self.selection)

    def projection(
        self, module: str, n: int, k: int, biased: bool = False, transposed: bool = False
    ) -> Projection:
        self._as_linear.add(name := f"{module}.weight")
        try:
            return super().projection(module, n, k, biased, transposed)
        finally:
            self._as_linear.remove(name)

    def packed(self, name: str, n: int, k: int) -> Packed | None:
        return None if self._is_rewritten(name) else super().packed(name, n, k)

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        if not self._is_rewritten(name):
            return self._base.tensor(name, shape, dtype)
        adapter, bare = self._adapters[0], self._bare(name)
        if saved := self._saved.get(bare):
            tensor = adapter.whole(saved, shape)
            self._read.add(self._name(name))
            self._applied.add((0, saved))
        else:
            tensor = self._base.tensor(name, shape)
        if module := self._trained_tokens(name):
            tensor = adapter.with_trained_tokens(module, tensor)
            self._applied.add((0, module))
        if module := self._merged(name):
            a, b = adapter.factors(module, *shape)
            tensor = tensor.to(torch.float32, copy=True).addmm_(b, a)
            self._applied.add((0, module))
        return tensor.to(dtype)

    def require_all_read(self) -> None:
        super().require_all_read()
        self._require_applied(lambda name: not (_TOWER.search(name) or _UNUSED.search(name)))

    def require_tower_adapted(self) -> None:
        self._require_applied(_TOWER.search)

    def _require_applied(self, counts: Callable[[str], object]) -> None:
        for adapter, name in self._unapplied():
            if counts(name):
                raise ModelError(
                    f"The adapter {adapter.name} changes {name}, which cannot be applied "
                    + (f"beside the base. {ALONE}" if self.selection else f"here. {MERGE}")
                    + " If this base has no such weight, give the one that it was trained on."
                )

    def _unapplied(self) -> Iterator[tuple[Adapter, str]]:
        for index, adapter in enumerate(self._adapters):
            for name in (*adapter.saved, *adapter.tokens, *adapter.pairs):
                if (index, name) not in self._applied:
                    yield adapter, name

    def _origin(self, name: str) -> str:
        """peft changes a tied head and its embedding one by one."""
        tied = self._ties.get(name, (name,))
        return name if any(map(self._is_rewritten, tied)) else super()._origin(name)

    def _is_rewritten(self, name: str) -> bool:
        changes = self._bare(name) in self._saved, self._trained_tokens(name), self._merged(name)
        return any(changes)

    def _trained_tokens(self, name: str) -> str | None:
        """Those of an embedding are its tied head's too."""
        modules = (self._bare(x).removesuffix(".weight") for x in self._ties.get(name, (name,)))
        return next(filter(None, map(self._tokens.get, modules)), None)

    def _merged(self, name: str) -> str | None:
        """The module whose update goes into the weight itself: an embedding or a router."""
        if self.selection or name in self._as_linear:
            return None
        return self._pairs[0].get(self._bare(name).removesuffix(".weight"))
