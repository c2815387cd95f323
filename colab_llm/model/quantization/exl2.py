"""EXL2, as ExLlamaV2's converter writes it: shuffled inputs, in groups of falling width."""

from dataclasses import replace
from itertools import groupby, pairwise

import torch

from colab_llm.kernels.quantized import WIDTHS, QuantizedWeight, Run
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization.reader import FLOATS, unpack


class Exl2:
    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.q_weight" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, n: int, k: int) -> QuantizedWeight:
        padded = n + -n % 32
        words = checkpoint.tensor(f"{module}.q_weight", (None, padded), torch.int32)[:, :n]
        peaks = checkpoint.tensor(f"{module}.q_scale_max", (None,), *FLOATS)
        steps = checkpoint.tensor(f"{module}.q_scale", (len(peaks), padded // 8), torch.int32)
        scale = (unpack(steps, 4, n).T.float() + 1).square() * (peaks.float() / 256)
        groups = _groups(checkpoint, f"{module}.q_groups", len(peaks), len(words), k)
        runs = tuple(
            Run(bits, sum(group.inputs for group in same))
            for bits, same in groupby(groups, lambda group: group.bits)
        )
        streams = words.split([run.bits * run.inputs // 32 for run in runs])
        codes = torch.cat([unpack(s.T, *run) for s, run in zip(streams, runs, strict=True)], 1)
        group_of = torch.repeat_interleave(torch.tensor([group.inputs for group in groups]))
        weight = QuantizedWeight.from_groups(codes, runs, group_of.to(codes.device), scale)
        places, order = checkpoint.tensor(f"{module}.q_invperm", (k,), torch.int32).sort()
        if not torch.equal(places, torch.arange(k, dtype=torch.int32, device=places.device)):
            raise checkpoint.misfit(f"{module}.q_invperm", "it is no permutation")
        return replace(weight, permutation=order.int())


def _groups(checkpoint: Checkpoint, name: str, count: int, words: int, k: int) -> list[Run]:
    """The file has each group's width and its first row of words, an unsigned 16-bit number."""
    table = (checkpoint.tensor(name, (2 * count,), torch.int16).int() & 0xFFFF).tolist()
    widths, lengths = table[::2], [end - start for start, end in pairwise([*table[1::2], words])]
    if widths != sorted(widths, reverse=True) or any(
        bits not in WIDTHS or length <= 0 or length * 32 % bits
        for bits, length in zip(widths, lengths, strict=True)
    ):
        raise checkpoint.misfit(name, "it is no table of EXL2's groups")
    groups = [Run(bits, length * 32 // bits) for bits, length in zip(widths, lengths, strict=True)]
    if sum(lengths) != words or sum(group.inputs for group in groups) != k:
        raise checkpoint.misfit(name, f"its groups do not hold config.json's {k} inputs")
    return groups
