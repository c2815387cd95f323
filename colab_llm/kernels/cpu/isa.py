"""The few operations that name an instruction set: AVX-512 VNNI, AVX2, ARM's, or plain code."""

from collections.abc import Sequence

from colab_llm.kernels.cpu.simd import (
    F16,
    F32,
    FEATURES,
    I8,
    I16,
    I32,
    LANES,
    Value,
    call,
    concatenate,
    total,
)

HAS_VNNI = {"avx512vnni", "avx512bw"} <= FEATURES
HAS_AVX2, HAS_NEON, HAS_ARM_DOT = ("avx2" in FEATURES), "neon" in FEATURES, "dotprod" in FEATURES
NAME = "AVX-512 VNNI" if HAS_VNNI else "AVX2" if HAS_AVX2 else "ARM" if HAS_ARM_DOT else "plain"
# Rows that a kernel multiplies at once, by what the registers hold. Any count takes the next up.
TILES = (1, 4, 8) if "avx512f" in FEATURES else (1, 2, 3)
_CONVERTS_HALVES = "f16c" in FEATURES or HAS_NEON


class ByteDot:
    """Sums, in each lane, products of four unsigned codes and four signed activations."""

    def __init__(self, zero: Value, bits: int) -> None:
        """`zero` is a vector of int32 zeros, and the codes have `bits`."""
        self._sum, self._bits = zero, bits
        self._pairs: list[Value] = []  # AVX2: int16 sums that have yet to be widened
        self._room = 2 ** max(0, 7 - bits)  # how many of its results fit in those

    def add(self, codes: Value, activations: Value) -> None:
        if HAS_VNNI:
            name = "llvm.x86.avx512.vpdpbusd.512"
            self._sum = call(name, self._sum.ir.type, self._sum, codes, activations)
        elif HAS_AVX2:
            self._add_by_pairs(codes, activations)
        elif HAS_ARM_DOT:
            self._add_on_arm(codes, activations)
        else:
            wide = codes.view(I8).convert("zext", I16) * activations.view(I8).convert("sext", I16)
            bytes_ = (wide.pick(range(byte, 4 * LANES, 4)) for byte in range(4))
            self._sum += total([each.convert("sext", I32) for each in bytes_])

    def result(self) -> Value:
        self._widen()
        return self._sum

    def _add_by_pairs(self, codes: Value, activations: Value) -> None:
        if self._bits == 8:  # two such products could overflow int16
            self._sum += _widened(_pair_sums(codes >> 4 & 0x0F0F0F0F, activations)) << 4
            codes &= 0x0F0F0F0F
        self._pairs.append(_pair_sums(codes, activations))
        if len(self._pairs) == self._room:
            self._widen()

    def _widen(self) -> None:
        if self._pairs:
            self._sum, self._pairs = self._sum + _widened(total(self._pairs)), []

    def _add_on_arm(self, codes: Value, activations: Value) -> None:
        def add(signed_codes: Value) -> None:
            operands = (
                self._sum.pieces(4),
                *(x.view(I8).pieces(16) for x in (signed_codes, activations)),
            )
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            sums = [call(name, each[0].ir.type, *each) for each in zip(*operands, strict=True)]
            self._sum = concatenate(sums)

        # Both of its operands are signed, so an 8-bit code is taken as (code - 128) + 64 + 64.
        sixty_four = codes.like(0x40404040)
        for part in [codes] if self._bits < 8 else [codes ^ 0x80808080, sixty_four, sixty_four]:
            add(part)


def _pair_sums(codes: Value, activations: Value) -> Value:
    halves = zip(codes.view(I8).pieces(32), activations.view(I8).pieces(32), strict=True)
    words = codes.zeros(I16).ir.type
    return concatenate([call("llvm.x86.avx2.pmadd.ub.sw", words, *half) for half in halves])


def _widened(pairs: Value) -> Value:
    words = pairs.zeros(I32, 8).ir.type
    halves = pairs.pieces(16)
    return concatenate([call("llvm.x86.avx2.pmadd.wd", words, x, x.like(1)) for x in halves])


def look_up(table: Value, codes: Value) -> Value:
    """Each byte of `codes`, which is below 16, replaced by that byte of `table`."""
    if not (HAS_AVX2 or HAS_NEON):
        return _look_up_by_bits(table, codes.view(I8), range(16)).view(I32)
    name, width = "llvm.aarch64.neon.tbl1.v16i8", 16
    if HAS_AVX2:
        name, width = (
            ("llvm.x86.avx512.pshuf.b.512", 64) if HAS_VNNI else ("llvm.x86.avx2.pshuf.b", 32)
        )
    table = table.pick([at % 16 for at in range(width)])
    found = [call(name, table.ir.type, table, piece) for piece in codes.view(I8).pieces(width)]
    return concatenate(found).view(I32)


def _look_up_by_bits(table: Value, codes: Value, entries: Sequence[int]) -> Value:
    if len(entries) == 1:
        return table.pick([entries[0]] * 4 * LANES)
    middle = len(entries) // 2
    low, high = (_look_up_by_bits(table, codes, x) for x in (entries[:middle], entries[middle:]))
    return low.where(codes < entries[middle], high)


def from_half(bits: Value) -> Value:
    """float32 from the int16 that holds a float16."""
    if _CONVERTS_HALVES:
        return bits.view(F16).convert("fpext", F32)
    bits = bits.convert("zext", I32)
    size = ((bits & 0x7FFF) << 13).view(F32) * 2.0**112
    size = size.view(I32).where(size < 65536.0, 0x7FC00000)
    return (size | (bits & 0x8000) << 16).view(F32)


def to_half(x: Value) -> Value:
    if _CONVERTS_HALVES:
        return x.convert("fptrunc", F16).view(I16)
    size = (((x.abs() * 2.0**-112).view(I32) + 0x1000) >> 13).at_most(0x7C00)
    return (size | x.view(I32) >> 16 & 0x8000).convert("trunc", I16)
