"""Compiles the kernels for a GPU that need not be here, through the launchers that serving uses.

`python -m tests.kernels.compile_offline 75` prints a line of JSON for each kernel built, and
with `all` after it, for every decoder. A matmul's line has the warp instructions of its loop
for a byte of weights. At half an instruction a cycle and 1 GHz, a T4's 160 schedulers keep up with
its 320 GB/s of memory while that is at most 0.25.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from colab_llm.kernels import quantized as codes
from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.experts import Expert, Routing
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.self_tests import random_weight
from colab_llm.kernels.shapes import SILU, AttentionShape, LinearShape, RecurrentShape, WeightFormat
from colab_llm.kernels.triton.backend import EXPERT_TOKENS, MATMUL_TOKENS
from colab_llm.kernels.triton.linear import FUSED_TOKENS, TiledLinear

N = 640  # the fewest outputs at which a T4 takes two tiles a program
USUAL = LinearShape((WeightFormat("asymmetric", N, 3584, 4, 128),), bias=True, activation=SILU)
OTHERS = [
    LinearShape((WeightFormat("symmetric", N, 4096, 0),), permuted=True, residual=True),
    LinearShape((WeightFormat("levels", N, 576, 4, 64),)),
    LinearShape((WeightFormat("mcg", N, 4096, 3),), residual=True),
]
EVERY_DECODER = [
    LinearShape((WeightFormat(kind, N, 4096, bits, group),))
    for kind, widths, group in [
        ("symmetric", codes.WIDTHS, 128),
        ("asymmetric", (8, 4, 3, 2), 128),
        ("tagged", (4,), 32),
        ("asymmetric", (4,), 32),
        ("symmetric", (0,), 0),
        ("levels", (4,), 64),
        ("mxfp4", (4,), 32),
        ("e4m3", (8,), 128),
        ("3inst", (4,), 0),
        ("mcg", (2, 3, 4, 6), 0),
        ("mul1", (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8), 0),
    ]
    for bits in widths
]
EXPERTS = WeightFormat("mxfp4", 0, 0, 4, 32)
OTHER_EXPERTS = [
    WeightFormat("symmetric", 0, 0, 4, 128),
    WeightFormat("asymmetric", 0, 0, 4, 32),
    WeightFormat("float16", 0, 0, 16),
    WeightFormat("symmetric", 0, 0, 0),
    WeightFormat("mul1", 0, 0, 4),
]
ATTENTIONS = [  # and whether the cache has 8 bits
    (AttentionShape(32, 8, 128, norms=True, rotated=128), False),
    (AttentionShape(32, 8, 128, rotated=96), True),
    (AttentionShape(9, 3, 64, rotated=64), False),
    (AttentionShape(12, 1, 80, window=4096, rotated=80), False),
    (AttentionShape(8, 4, 256, softcap=50.0), False),
    (AttentionShape(8, 2, 512), False),
]


def instructions_a_byte(sass, given):
    """For each loop of the matmul with `mma` in it, by the bits of its weights."""
    lines = re.findall(r"(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+([^;]+);", sass)
    labels, code, loops = {}, [], []
    for label, instruction in lines:
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        if (back := re.search(r"BRA.*(\.L_x_\d+)", instruction)) and back[1] in labels:
            loops.append(code[labels[back[1]] :])
    widths = [given["WORDS"] / 32] if given["WORDS"] else codes.WIDTHS
    loops = [loop for loop in loops if any("HMMA" in instruction for instruction in loop)]
    counts = {}
    for bits, loop in zip(widths, loops, strict=False):
        steps = sum("HMMA" in instruction for instruction in loop) / (8 * given["OCTETS"])
        counts[f"{bits:g}"] = round(len(loop) / (steps * 128 * bits), 3)
    return counts


def describe(kernel, given):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        sass = subprocess.check_output([tools.nvdisasm.path, cubin.name], text=True)
    # Warp-wide instructions are right only if the compiler left element i in thread i.
    ir, plain = kernel.asm["ttgir"], " = #ttg.blocked<{sizePerThread = [1], threadsPerWarp = [32],"
    warp_wide = [line for line in ir.splitlines() if re.search(r'asm "(mma|movmatrix|shfl)', line)]
    layouts = {name for line in warp_wide for name in re.findall(r"tensor<\w+, ([^>]+)>", line)}
    decoder = {}
    if kernel.name == "_matmul":
        decoder = {"kind": given["KIND"], "group": given["GROUP"], "tokens": 8 * given["OCTETS"]}
        decoder["instructions_a_byte"] = instructions_a_byte(sass, given)
    return {
        "kernel": kernel.name,
        **decoder,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "HMMA" in sass,
        "element_a_lane": all(name + plain in ir for name in layouts),
    }


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


def launcher(variant, dtype=torch.float16):
    k = variant.forms[0].k
    order = torch.randperm(k).int() if variant.permuted else None
    weights = [random_weight(form, "cpu", order) for form in variant.forms]
    layer = TiledLinear(weights, half(N) if variant.bias else None, variant.activation, fused=True)
    return lambda tokens: layer.project(
        half(tokens, k).to(dtype), torch.empty(tokens, N) if variant.residual else None
    )


def experts_launcher(form, count=6, top_k=4, size=1024):
    gate_up, down = (random_weight(replace(form, n=n, k=size), "cpu") for n in (2 * size, size))
    routing = Routing(top_k, True, False, torch.zeros(count), torch.ones(count))
    experts = [Expert([Projection(gate_up)], Projection(down))] * count
    layer = kernels_at("eager", torch.float16).experts(experts, SILU, routing)
    return lambda tokens: layer.mix(
        half(tokens, size), half(tokens, count), torch.empty(tokens, size)
    )


def launch_gated_delta(tokens):
    shape, vector = RecurrentShape(16, 32, 128, 128, 4), torch.empty(128)
    weights = DeltaWeights(shape, torch.empty(4, shape.channels), vector, vector, vector, 1e-6)
    batch = Batch.view(torch.from_numpy(pack([Chunk([0], 0, [1])], tokens)[0]), tokens)
    operands = half(tokens, shape.channels + 4096), half(tokens, 64)
    state = torch.empty(1, shape.state_values)
    kernels_at("eager", torch.float16).gated_delta(*operands, state, batch, weights)


def launch_attention_and_norm(tokens):
    kernels = kernels_at("eager", torch.float16)
    for size in (576, 3584):
        kernels.rms_norm(torch.empty(tokens, size), half(size), 1e-5)
    x = torch.empty(tokens, 2816)
    kernels.rms_norm_of_sum(x, x, torch.empty(3, 2816), 1e-5, x, 0.5)
    batch = Batch.view(torch.from_numpy(pack([Chunk([0], 0, [1])], tokens)[0]), tokens)
    for s, in_bytes in ATTENTIONS:
        qkv = half(tokens, s.heads + 2 * s.kv_heads, s.size)
        cache = half(2, 2, s.kv_heads, 16, s.size + 8 * in_bytes)
        cache = cache.to(torch.uint8) if in_bytes else cache
        angle = torch.empty(tokens, s.rotated)
        rotary = Rotary(angle, angle, half(2, s.size) if s.norms else None, 1e-6)
        kernels.rotate_and_store(qkv, cache, batch, rotary if s.rotated else None)
        kernels.attend(qkv, cache, batch, 0.1, s.window, s.softcap)


def main(capability, every_decoder):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    built, run = set(), triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        if kernel.hash not in built:
            built.add(kernel.hash)
            line = describe(kernel, dict(zip(self.arg_names, arguments, strict=False)))
            print(json.dumps(line | {"first_for_tokens": tokens}), flush=True)

    triton.JITFunction.run = compile_only
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=40)
    torch.mm = lambda *_, out: out
    checked, few = (*MATMUL_TOKENS, FUSED_TOKENS + 1), (1, FUSED_TOKENS + 1)
    if every_decoder:
        work = [(launcher(variant), checked) for variant in EVERY_DECODER]
        work += [(experts_launcher(form), EXPERT_TOKENS) for form in OTHER_EXPERTS]
    else:
        work = [
            (launcher(USUAL), (*checked, *range(1, 200))),
            (launch_attention_and_norm, (*MATMUL_TOKENS, *range(1, 65))),
            (experts_launcher(EXPERTS), (*EXPERT_TOKENS, *range(1, 200))),
            (launch_gated_delta, range(1, 20)),
            *((launcher(each, torch.float32), (*few, *range(1, 9), 160)) for each in OTHERS),
        ]
    for launch, counts in work:
        for tokens in counts:
            launch(tokens)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] == ["all"])
