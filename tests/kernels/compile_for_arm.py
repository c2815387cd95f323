"""Compiles the matmul's inner step for ARM, and prints the instructions of note that each has."""

import sys

from llvmlite import binding, ir

from colab_llm.kernels.cpu import matmul
from colab_llm.kernels.cpu.panels import Decoder
from colab_llm.kernels.cpu.simd import F32, I64, Value

TRIPLE = "aarch64-unknown-linux-gnu"


def assembly(decoder, machine):
    module = ir.Module()
    module.triple = TRIPLE
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    data, x, out = (Value(builder, argument) for argument in function.args)
    totals = [[out.load(F32), (out + 64).load(F32)]]
    if decoder.takes_bytes:
        totals = matmul._add_integers(decoder, totals, data, out, [x], out, totals * 2)
    else:
        totals = matmul._add_floats(decoder, totals, data, [x], out)
    out.store(totals[0][0] + totals[0][1])
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return machine.emit_assembly(parsed)


if __name__ == "__main__":
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(TRIPLE).create_target_machine(
            features="+neon,+dotprod"
        )
    except RuntimeError:
        sys.exit(77)
    for kind, bits in ("integer", 4), ("integer", 8), ("levels", 4), ("float16", 16):
        words = assembly(Decoder(kind, bits), machine).split()
        print(kind, *(name for name in ("sdot", "tbl", "fcvtl") if name in words))
