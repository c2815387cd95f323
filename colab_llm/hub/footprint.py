"""How much memory a model's weights will take, from the headers of its files."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig

from colab_llm.hub import listing

PACKED_BYTES = 4.5 / 8  # of a value packed as it loads, with its share of a scale and a zero
_FLOATS = ("F16", "BF16", "F32", "F64")
_TOWER = re.compile(r"(^|\.)(embed_)?(visual|vision|image|multi_modal|mm_proj|connector)")
# Towers for sound, and heads that predict further tokens, are never loaded.
_UNUSED = re.compile(rf"{_TOWER.pattern}|(^|\.)(embed_)?(audio|mtp)")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_EMBEDDING = re.compile(r"embed(?!_out)|wte|wpe")

EMBEDDER_RUNTIME_BYTES = 500_000_000  # its process has Python and torch to itself


@dataclass(frozen=True)
class EmbedderFootprint:
    source: listing.Source
    files: Sequence[str]
    weights: int  # bytes of RAM: it runs on the CPU, in float32

    @classmethod
    def of(cls, source: listing.Source, files: Sequence[str]) -> Self:
        if (tensors := listing.read_headers(source, files)) is None:
            weights = sum(source.sizes[name] for name in files)
        else:
            weights = 4 * sum(math.prod(each.shape) for each in tensors.values())
        return cls(source, files, weights)


@dataclass(frozen=True)
class Footprint:
    packed: int = 0  # bytes that stay as they are stored
    plain: int = 0  # values in other weights and in scales
    embeddings: int = 0  # values
    tied_head: int = 0  # those of the embeddings that serve as the head too
    largest: int = 0  # bytes of one tensor, which passes through RAM
    has_experts: bool = False
    tower: int = 0  # values of the vision tower, which is expanded if it is quantized

    @classmethod
    def of(
        cls,
        source: listing.Source,
        files: Sequence[str],
        tensors: listing.Headers | None,
        config: PreTrainedConfig,
        quantized: bool,
    ) -> Self:
        text = config.get_text_config(decoder=True)
        table = getattr(text, "vocab_size", 0) * getattr(text, "hidden_size", 0)
        if tensors is None:  # pickles have no header, so the config has to tell
            width = config.dtype.itemsize if isinstance(config.dtype, torch.dtype) else 2
            rest = max(sum(source.sizes[name] for name in files) - table * width, 0)
            packed, plain = (rest, 0) if quantized else (0, rest // width)
            return cls(packed, plain, table, largest=table * width)
        depth = getattr(text, "num_hidden_layers", math.inf)
        used = {
            name: tensor
            for name, tensor in tensors.items()
            if not (_UNUSED.search(name) or ((n := _LAYER.search(name)) and int(n[1]) >= depth))
        }
        sums = Counter[str]()
        for name, (dtype, shape, size) in used.items():
            if name.endswith(".q_scale"):  # EXL2's scales of 4 bits are held in 16
                sums["packed"] += 4 * size
            elif dtype not in _FLOATS:
                sums["packed"] += size
            else:
                sums["embeddings" if _EMBEDDING.search(name) else "plain"] += math.prod(shape)
        has_head = any("head." in name or "embed_out" in name for name in used)
        return cls(
            sums["packed"],
            sums["plain"],
            sums["embeddings"],
            tied_head=0 if has_head else min(table, sums["embeddings"]),
            largest=max((tensor.size for tensor in used.values()), default=0),
            has_experts=any("experts" in name for name in used),
            tower=sum(_values(each) for name, each in tensors.items() if _TOWER.search(name)),
        )

    def read_by_a_step(self, dtype: torch.dtype, quantize: bool) -> int:
        """Of a model with no experts: all but the embeddings, which are only looked up."""
        width = PACKED_BYTES if quantize else dtype.itemsize
        return self.packed + int((self.plain + self.tied_head) * width)

    def loaded(self, dtype: torch.dtype, quantize: bool) -> int:
        shared = 0 if quantize else self.tied_head  # a packed head is a copy
        return self.read_by_a_step(dtype, quantize) + (self.embeddings - shared) * dtype.itemsize


def _values(tensor: listing.StoredTensor) -> int:
    """Of a tensor that may hold packed ones, which are taken to have 4 bits."""
    is_packed = tensor.dtype in ("I32", "U8")
    return 2 * tensor.size if is_packed else math.prod(tensor.shape)
