"""`python -m benchmarks.cpu_formats`: each format's matmul for one token, by the bytes read."""

import time

import torch

from benchmarks import targets
from benchmarks.targets import figure
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.self_tests import random_weight
from colab_llm.kernels.shapes import WeightFormat

SIZE, BYTES = 2048, 300e6  # of each matrix's sides, and of all together: far past the caches
# Each with its kind, bits and group, and its target as a share of the first one's bytes a second.
FORMATS = {
    "4 bits, as --quantize packs them": ("tagged", 4, 32, None),
    **{f"GPTQ, {bits} bits": ("asymmetric", bits, 128, 0.5) for bits in (2, 3, 4, 8)},
    "EXL2, all six widths": ("symmetric", 0, 0, 0.5),
    "nf4": ("levels", 4, 64, 0.5),
    "fp8": ("e4m3", 8, 128, 0.5),
    "bfloat16": ("bfloat16", 16, 0, 0.5),
    "float16": ("float16", 16, 0, 0.5),
    **{
        f"EXL3, 4 bits, {codebook}": (codebook, 4, 0, 0.25) for codebook in ("3inst", "mcg", "mul1")
    },
}


def bytes_per_second(kernels, form):
    weight, layers, size = random_weight(form, torch.device("cpu")), [], 0
    while size < BYTES:
        layers.append(kernels.linear([Projection(weight)]))
        [panels] = layers[-1].parts[0].packed
        size += sum(each.data.nbytes for each in panels.stretches)
        size += 0 if panels.groups is None else panels.groups.nbytes
    step = kernels.trace(lambda _, inputs: [layer.project(*inputs) for layer in layers][-1])
    batch = Batch.view(torch.from_numpy(pack([Chunk([0], 0, [0])], 1)[0]), 1)
    x, seconds = torch.randn(1, SIZE), []
    for _ in range(21):
        start = time.perf_counter()
        step(batch, [x])
        seconds.append(time.perf_counter() - start)
    return size / sorted(seconds)[10]


def main():
    kernels, four_bits = kernels_at("numba", torch.float16), None
    kernels.use_threads(torch.get_num_threads())
    for name, (kind, bits, group, target) in FORMATS.items():
        rate = bytes_per_second(kernels, WeightFormat(kind, SIZE, SIZE, bits, group))
        four_bits = four_bits or rate
        figure(f"{name}: {rate / 1e9:.1f} GB/s, a share of", rate / four_bits, at_least=target)


if __name__ == "__main__":
    targets.main(main)
