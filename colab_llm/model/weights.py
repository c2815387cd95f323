"""A checkpoint's tensors, by the names that the module tree has for them."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key

from colab_llm.errors import ModelError
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear, Packed, Projection
from colab_llm.kernels.low_rank import AdapterSelection
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.shapes import Activation
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization import looks_quantized, mxfp4, reader_by_tensors
from colab_llm.model.quantization.quantize import quantize
from colab_llm.model.quantization.reader import FLOATS, Reader
from colab_llm.model.tree import empty_tree, layers_of

_WRAPPERS = ("model", "language_model", "text_model", "thinker")  # around a language model
# Routers and the like are small, and a rounding error there picks another expert.
_SWITCHES = {"gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b"}


class Weights:
    selection: AdapterSelection | None = None  # where adapters are served beside the base

    def __init__(
        self, tree: Any, checkpoint: Checkpoint, reader: Reader | None, pack: bool = False
    ) -> None:
        """With `pack`, plain matrices are quantized as they are read."""
        reader = reader or reader_by_tensors(checkpoint)
        self._tree, self._checkpoint, self._reader, self._pack = tree, checkpoint, reader, pack
        wrappers = "|".join(map(re.escape, (*_WRAPPERS, tree.base_model_prefix)))
        self._bare = partial(re.compile(rf"^(({wrappers})\.)+").sub, "")
        self._stored: dict[str, str] = {}  # by bare name
        self._made: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}  # by a conversion
        self._read: set[str] = set()
        self._shared: dict[str, Tensor] = {}
        self.device, self.config = checkpoint.device, tree.config
        self._learn_names(get_model_conversion_mapping(tree))
        names = defaultdict(list)
        for name, parameter in tree.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        self._ties = {name: tied for tied in names.values() if tied[1:] for name in tied}

    def as_stored(self) -> "Weights":
        """The same weights, with none quantized as it is read."""
        unpacked = copy.copy(self)
        unpacked._pack, unpacked._read = False, set()
        return unpacked

    def __contains__(self, name: str) -> bool:
        """A quantized module counts as having a `weight`."""
        stored = self._name(name)
        return (
            stored in self._checkpoint
            or self._bare(name) in self._made
            or looks_quantized(self._checkpoint, stored.removesuffix(".weight"))
        )

    def shape(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.shape(self._name(name))

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Tied names give one tensor. A quantized one, such as a router, is expanded."""
        name = self._origin(name)
        if name in self._shared:
            return self._shared[name].to(dtype)
        if len(shape) == 2 and (packed := self.packed(name, shape[0], shape[1])):
            layer = EXACT.linear([Projection(packed)])
            tensor = layer.project(torch.eye(shape[1], device=self.device)).T.contiguous()
        elif self._bare(name) in self._made:
            tensor = self._convert(name, shape)
        else:
            types = () if dtype and not dtype.is_floating_point else FLOATS
            tensor = self._checkpoint.tensor(self._name(name), shape, *types)
        self._read.add(self._name(name))
        tensor = tensor.to(dtype)
        if name in self._ties:
            self._shared[name] = tensor
        return tensor

    def packed(self, name: str, n: int, k: int) -> Packed | None:
        """None if the weight is not quantized."""
        name = self._origin(name)
        if not (module := self._quantized(name)):
            return None
        assert self._reader
        self._read.add(self._name(name))
        return self._reader.read(self._checkpoint, module, n, k)

    def stack(self, name: str, shape: Sequence[int]) -> Tensor:
        """Matrices [count, N, K], which some multimodal families store as [count, K, N]."""
        count, n, k = shape
        if n != k and self._name(name) in self._checkpoint and self.shape(name) == (count, k, n):
            return self.tensor(name, (count, k, n)).mT
        return self.tensor(name, shape)

    def mxfp4_stack(self, name: str, count: int, n: int, k: int) -> Iterator[QuantizedWeight]:
        stored = self._name(f"{name}_blocks").removesuffix("_blocks")
        return mxfp4.read_stack(self._checkpoint, stored, count, n, k)

    def projection(
        self, module: str, n: int, k: int, biased: bool = False, transposed: bool = False
    ) -> Projection:
        """`transposed` is for a plain weight that is stored as [K, N]."""
        name, bias = self._origin(f"{module}.weight"), None
        if biased or f"{module}.bias" in self:
            stored_as = self.shape(f"{module}.bias") if self._quantized(name) else ()
            padded = stored_as in ((n + -n % 32,), (n + -n % 128,))  # as in EXL2 and EXL3
            bias = self.tensor(f"{module}.bias", stored_as if padded else (n,))[:n]
            bias = bias if biased or bias.any() else None  # AutoGPTQ writes zeros for none
        if packed := self.packed(name, n, k):
            return Projection(packed, bias)
        plain = self.tensor(name, (k, n)).T if transposed else self.tensor(name, (n, k))
        if _SWITCHES.intersection(module.split(".")):
            return Projection(plain.contiguous(), bias)
        return self.matrix(plain, bias)

    def updates(self, module: str) -> bool:
        """Whether an adapter adds to a linear module."""
        return False

    def linear(
        self,
        kernels: KernelBackend,
        modules: Mapping[str, Sequence[Projection]],
        activation: Activation | None = None,
    ) -> Linear:
        """One layer for some modules end to end, from each one's path and projections."""
        return kernels.linear([part for parts in modules.values() for part in parts], activation)

    def matrix(self, plain: Tensor, bias: Tensor | None) -> Projection:
        plain = plain.contiguous()
        return Projection(quantize(plain) if self._pack else plain, bias)

    def require_all_read(self) -> None:
        """A layer's weight that nothing has asked for means that the config is another model's."""
        path, layers = layers_of(self._tree)
        within = re.compile(rf"{re.escape(self._bare(path))}\.(\d+)\..*\.weight")
        spare = [
            pattern
            for module in self._tree.modules()
            for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        ]
        predicts_ahead = getattr(self.config, "num_nextn_predict_layers", 0)
        for name, stored in self._stored.items():
            if not (found := within.fullmatch(name)) or stored in self._read:
                continue
            if stored not in self._checkpoint or any(re.search(each, stored) for each in spare):
                continue
            if int(found[1]) < len(layers):
                raise self._checkpoint.misfit(stored, "config.json has no such weight")
            if not predicts_ahead:
                raise ModelError(
                    f"The weights hold {path}.{found[1]}, but config.json ends before it. "
                    "Check that both are from the same model."
                )

    def require_tower_adapted(self) -> None:
        """Raises ModelError if an adapter's change to the vision tower was passed over."""

    def _learn_names(self, transforms: list[Any]) -> None:
        """transformers knows how each family's files differ from its tree."""
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        renamings = [each for each in transforms if each not in converters]
        stored = sorted(self._checkpoint.names, key=dot_natural_key)
        modules = {f"{name.rpartition('.')[0]}.weight" for name in stored if "." in name}
        for name in [*stored, *modules.difference(stored)]:
            renamed = name
            for renaming in renamings:
                renamed = renaming.rename_source_key(renamed)[0]
            self._stored.setdefault(self._bare(renamed), name)
            for converter in converters if name in self._checkpoint else ():
                first, pattern = converter.rename_source_key(renamed)
                if pattern:
                    made = self._made.setdefault(self._bare(first), (converter, first, []))
                    made[2].append((name, pattern))
                    for target in converter.target_patterns[1:]:
                        sibling = first.replace(converter.target_patterns[0], target)
                        self._made[self._bare(sibling)] = made
                    break

    @cached_property
    def _empty(self) -> Any:
        """Conversions look up the shapes of parameters, which the tree loses as it is filled."""
        return empty_tree(self.config)

    def _name(self, name: str) -> str:
        return self._stored.get(self._bare(name), name)

    def _origin(self, name: str) -> str:
        """A stored head wins over a tie: quantizers untie the head and leave the flag set."""
        return next((each for each in (name, *self._ties.get(name, ())) if each in self), name)

    def _quantized(self, name: str) -> str | None:
        """The checkpoint's name for the module of the weight `name`, if that is quantized."""
        module = self._name(name).removesuffix(".weight")
        if self._reader:
            return module if self._reader.holds(self._checkpoint, module) else None
        if looks_quantized(self._checkpoint, module):
            raise ModelError(
                "The weights are quantized, but no config says how. "
                "Use the config.json that came with them, or try another upload."
            )
        return None

    def _convert(self, name: str, shape: Sequence[int]) -> Tensor:
        converter, first, sources = self._made[self._bare(name)]
        converter = copy.deepcopy(converter)
        for source, pattern in sources:
            self._read.add(source)
            load = partial(self._checkpoint.tensor, source, self._checkpoint.shape(source))
            converter.add_tensor(first, source, pattern, load)
        made = converter.convert(first, model=self._empty, config=self.config)
        tensor = next(each for key, each in made.items() if self._bare(key) == self._bare(name))
        result: Tensor = tensor[0] if isinstance(tensor, list) else tensor
        if result.shape != tuple(shape):
            raise self._checkpoint.misfit(sources[0][0], f"{name} has to be {list(shape)}")
        return result


OpenWeights = Callable[[Any, Checkpoint, Reader | None, bool], Weights]  # the class, or one like it
