"""GPTQ at 2, 3, 4 and 8 bits, as AutoGPTQ and GPTQModel write it, and in Marlin's layout."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from colab_llm.errors import ModelError
from colab_llm.kernels.quantized import QuantizedWeight
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import (
    FLOATS,
    group_index,
    group_size,
    unpack,
    unsupported,
    word,
    words_for,
)
from colab_llm.model.quantization.zero_points import surely_right

WIDTHS = (2, 3, 4, 8)
SAMPLED_MODULES, SAMPLED_OUTPUTS = 8, 256  # to check the label of v1 or v2


class _StoredModule(NamedTuple):
    words: Tensor  # [K * bits / 32, N]
    scale: Tensor  # [groups, N]
    zeros: Tensor  # [groups, N * bits / 32]
    group_of: Tensor  # [K]
    bits: int


_Samples = dict[tuple[str, int, int], _StoredModule]  # by name, N and K


class Gptq:
    def __init__(self, config: Mapping[str, Any]) -> None:
        layout = word(config, "checkpoint_format", "format") or "gptq"
        if layout not in ("gptq", "gptq_v2", "marlin"):
            raise unsupported(f"GPTQ in the {layout} layout")
        for rule in (config, *(config.get("dynamic") or {}).values()):
            if (bits := word(rule or {}, "bits")) and float(bits) not in WIDTHS:
                raise unsupported(f"{bits}-bit GPTQ")
        if (packed_in := word(config, "pack_dtype")) not in ("", "int32", "torch.int32"):
            raise unsupported(f"GPTQ packed in {packed_in}")
        if config.get("rotation"):
            raise unsupported("GPTQ on rotated weights")
        self._labelled_v1 = layout != "gptq_v2"
        # Whether each is v1, with the modules that were loaded to tell, until they are asked for.
        self._versions: WeakKeyDictionary[Checkpoint, tuple[bool, _Samples]] = WeakKeyDictionary()
        self._symmetric = word(config, "sym") == "true"
        act_order = word(config, "desc_act") == "true"
        self._shuffled = act_order and word(config, "static_groups") != "true"
        self._group = config.get("group_size")

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint or f"{module}.B" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        if f"{module}.B" in checkpoint:
            return _read_marlin(checkpoint, module, n, k)
        if checkpoint not in self._versions:
            samples = self._load_samples(checkpoint)
            is_v1 = self._labelled_v1 != self._is_mislabelled(samples.values())
            self._versions[checkpoint] = is_v1, samples
        is_v1, samples = self._versions[checkpoint]
        stored = samples.pop((module, n, k), None) or self._load(checkpoint, module, n, k)
        return self._decode(stored, is_v1, n)

    def _load_samples(self, checkpoint: Checkpoint) -> _Samples:
        names = sorted(name for name in checkpoint.names if name.endswith(".qweight"))
        samples: _Samples = {}
        try:
            for name in names[:: len(names) // SAMPLED_MODULES + 1]:
                module, (words, n) = name.removesuffix(".qweight"), checkpoint.shape(name)
                _, zero_words = checkpoint.shape(f"{module}.qzeros")
                bits = zero_words * 32 // n
                k = words * 32 // bits
                stored = samples[module, n, k] = self._load(checkpoint, module, n, k)
                if self._decode(stored, not self._labelled_v1, SAMPLED_OUTPUTS).zero is None:
                    break  # symmetric, so no more evidence is needed
        except (ModelError, ValueError, ZeroDivisionError):  # `read` meets them again, and explains
            return {}
        return samples

    def _is_mislabelled(self, samples: Iterable[_StoredModule]) -> bool:
        relabelled = [
            self._decode(each, not self._labelled_v1, SAMPLED_OUTPUTS) for each in samples
        ]
        if not relabelled or any(weight.zero is None for weight in relabelled):
            return False
        return surely_right(relabelled)

    def _load(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> _StoredModule:
        words = checkpoint.tensor(f"{module}.qweight", (None, n), torch.int32)
        bits = next((bits for bits in WIDTHS if words_for(k, bits) == len(words)), None)
        if bits is None:
            raise checkpoint.misfit(f"{module}.qweight", f"config.json calls for {k} inputs")
        scale = checkpoint.tensor(f"{module}.scales", (None, n), *FLOATS)
        zeros = checkpoint.tensor(f"{module}.qzeros", (len(scale), words_for(n, bits)), torch.int32)
        group_of = group_index(checkpoint, f"{module}.g_idx", k, len(scale), self._shuffled)
        if group_of is None:
            group = group_size(checkpoint, f"{module}.scales", len(scale), k, self._group)
            group_of = torch.arange(k, device=words.device) // group
        return _StoredModule(words, scale, zeros, group_of, bits)

    def _decode(self, stored: _StoredModule, is_v1: bool, outputs: int) -> QuantizedWeight:
        """The first `outputs` rows of the weight."""
        words, scale, zeros, group_of, bits = stored
        codes = unpack(words.T[:outputs], bits, len(group_of))
        zero = self._zero_points(zeros, bits, scale.shape[1], is_v1)
        return QuantizedWeight.from_groups(
            codes, bits, group_of, scale.T[:outputs], zero.T[:outputs]
        )

    def _zero_points(self, words: Tensor, bits: int, n: int, is_v1: bool) -> Tensor:
        """v1 stores each less one."""
        stored, middle = unpack(words, bits, n), 1 << (bits - 1)
        if self._symmetric and any(bool((stored == each).all()) for each in (middle, middle - 1)):
            return torch.full_like(stored, middle)  # even if the layout is mislabelled
        if not is_v1:
            return stored
        if bits == 3:
            return (stored + 1) & 7
        # On the whole word: a zero point of 0 borrowed from the next field.
        return unpack(words + 0xFFFFFFFF // ((1 << bits) - 1), bits, n)


def _read_marlin(checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
    """4 bits and symmetric, with codes and scales in the order of Marlin's own threads."""
    words = checkpoint.tensor(f"{module}.B", (k // 16, 2 * n), torch.int32)
    scale = checkpoint.tensor(f"{module}.s", (None, n), *FLOATS)
    if n % 64:
        raise checkpoint.misfit(f"{module}.B", "Marlin's outputs come in blocks of 64")
    # [16 inputs, 64 outputs, output, 2 inputs, 16 outputs, input, 8 outputs, 8 inputs]
    codes = unpack(words, 4, 16 * n).view(k // 16, n // 64, 8, 4, 4, 2, 2, 2)
    codes = codes.permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(n, k)
    scale = scale.view(-1, 8, 8) if len(scale) > 1 else scale.view(-1, 4, 4, 2)
    scale = scale.transpose(1, 2).reshape(-1, n)
    return QuantizedWeight(
        codes, 4, group_size(checkpoint, f"{module}.s", len(scale), k, 128), scale.T
    )
