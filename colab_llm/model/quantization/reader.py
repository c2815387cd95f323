"""What the loader asks of a format, and what the formats' readers share."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from colab_llm.errors import ModelError
from colab_llm.kernels.linear import Packed
from colab_llm.model.checkpoint import Checkpoint

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Reader(Protocol):
    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        """Whether `module` is stored in this format. Any module may be a plain weight."""

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> Packed:
        """The weight of a linear `module` with `n` outputs and `k` inputs. Raises ModelError."""


def unsupported(what: str) -> ModelError:
    return ModelError(
        f"The model is quantized with {what}, which is not supported. Use a GPTQ, AWQ, EXL2 or "
        "EXL3 edition of it, or the unquantized one with --quantize 4bit."
    )


def word(config: Mapping[str, Any], *keys: str) -> str:
    """The first of `keys` that is set, whatever its case and type. Empty if none is."""
    values = (str(config[key]) for key in keys if config.get(key))
    return next(values, "").strip().lower().removesuffix(".0")


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(stream: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of the bit stream along the last axis, lowest first, as uint8."""
    octets = stream.flatten().view(torch.uint8).view(*stream.shape[:-1], -1)
    fields, size = (8, bits) if 8 % bits else (8 // bits, 1)  # so many fields fill `size` bytes
    octets = pad(octets, (0, -octets.shape[-1] % size)).unflatten(-1, (-1, size))
    values = []
    for at in range(0, fields * bits, bits):
        values.append(octets[..., at // 8] >> at % 8)
        if at % 8 + bits > 8:
            values[-1] |= octets[..., at // 8 + 1] << 8 - at % 8
    return torch.stack(values, -1).flatten(-2)[..., :count].bitwise_and_((1 << bits) - 1)


def group_size(checkpoint: Checkpoint, scales: str, groups: int, k: int, stated: object) -> int:
    """The size that cuts `k` inputs into `groups`. Only a short last group needs the config."""
    short = [int(str(stated))] if str(stated).isdigit() else []
    for size in (*short, k // max(groups, 1), 128, 64, 32):
        if size and -(-k // size) == groups:
            return size
    raise checkpoint.misfit(scales, f"{k} inputs do not make {groups} groups")


def group_index(
    checkpoint: Checkpoint, name: str, k: int, groups: int, shuffled: bool
) -> Tensor | None:
    """The stored group of each input, which must be there if the config says it is `shuffled`.

    None for groups in order. Some tools then store nothing, and some all 0 or all -1.
    """
    if name not in checkpoint and (groups == 1 or not shuffled):
        return None
    group_of = checkpoint.tensor(name, (k,), torch.int32, torch.int64)
    named = group_of.unique().tolist()
    if named in ([0], [-1]):
        return None
    if named != list(range(groups)):
        raise checkpoint.misfit(name, f"it does not name the {groups} groups that have scales")
    return group_of
