"""How the matmul turns a panel's bytes into vectors. `panels` has the layouts.

An integer decoder gives a quad: four inputs' codes, a byte each. The others give float32 weights.
Either way `half` picks one of the panel's two vectors.
"""

import math
from collections.abc import Iterator

from colab_llm.kernels.cpu.isa import ByteDot, from_half, look_up
from colab_llm.kernels.cpu.panels import PANEL, Decoder
from colab_llm.kernels.cpu.simd import F32, I8, I16, I32, LANES, Value
from colab_llm.kernels.trellis import INCREMENT, MULTIPLIERS

EVERY_BYTE = 0x01010101


def inputs_a_pass(decoder: Decoder) -> int:
    """How many the matmul's inner loop decodes at a time."""
    return 32 if decoder.takes_bytes else 16 if decoder.kind in MULTIPLIERS else 2


def bytes_a_pass(decoder: Decoder) -> int:
    return inputs_a_pass(decoder) * PANEL * math.ceil(decoder.bits) // 8


def decode_quad(decoder: Decoder, step: Value, table: Value, quad: int, half: int) -> Value:
    bits = int(decoder.bits)
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    codes = _plane(step, low, quad, half, to=0)
    if bits > low:
        codes |= _plane(step + 128 * low, bits - low, quad, half, to=low)
    return look_up(table.load(I8), codes) if decoder.kind == "levels" else codes


def _plane(plane: Value, width: int, quad: int, half: int, to: int) -> Value:
    word, place = divmod(quad, 8 // width)
    fields = (plane + 128 * word + 64 * half).load(I32) >> place * width - to
    return fields if width == 8 else fields & ((1 << width) - 1 << to) * EVERY_BYTE


def decode_floats(decoder: Decoder, data: Value) -> Iterator[tuple[int, list[Value]]]:
    """For one pass: each input, and its weights in both vectors."""
    if decoder.kind in MULTIPLIERS:
        yield from _decode_trellis(decoder, data)
        return
    for index in range(inputs_a_pass(decoder)):
        at = data + index * PANEL * int(decoder.bits) // 8
        if decoder.kind == "float32":
            yield index, [at.load(F32), (at + 64).load(F32)]
        elif decoder.kind == "float16":
            yield index, [from_half(at.load(I16)), from_half((at + 32).load(I16))]
        elif decoder.kind == "bfloat16":
            words = at.load(I32)
            yield index, [(words << 16).view(F32), (words & 0xFFFF0000).view(F32)]
        else:  # e4m3's bits, moved into a float16, stand for its value over 256
            halves = at.load(I8, PANEL).convert("sext", I16) << 7 & 0xBFFF
            yield index, [from_half(each) for each in halves.pieces(LANES)]


def _decode_trellis(decoder: Decoder, data: Value) -> Iterator[tuple[int, list[Value]]]:
    """The first vector has outputs 0 to 7 of two tiles, and the second their outputs 8 to 15."""
    words = [(data + 64 * at).load(I32) for at in range(math.ceil(decoder.bits))]
    if decoder.bits % 1 == 0:  # the bits before a lane's own are its neighbour's last
        words.insert(0, words[-1].pick([lane & 8 | (lane - 1) & 7 for lane in range(LANES)]))
    first_bit = 32 * len(words) - int(32 * decoder.bits)

    def value(position: int) -> Value:
        end = first_bit + int((position + 1) * decoder.bits)
        word, shift = (end - 1) // 32, -end % 32
        state = words[word] >> shift
        if shift > 16:
            state |= words[word - 1] << 32 - shift
        return _codebook(decoder.kind, state & 0xFFFF)

    for index in sorted(range(16), key=lambda k: k % 8 // 2):
        position = index % 8 // 2 * 8 + index // 8 * 2 + index % 2
        yield index, [value(position), value(position + 4)]


def _codebook(name: str, state: Value) -> Value:
    hashed = state * MULTIPLIERS[name]  # type: ignore[index]
    if name == "mul1":
        byte_sum = ByteDot(state.zeros(I32), bits=8)
        byte_sum.add(hashed, state.like(EVERY_BYTE))
        base = state.zeros().like(1024 * 887 / 2**17 - 1329 / 2**7)
        return base.add_product(byte_sum.result().to_float(), 887 / 2**17)
    halves = (hashed + INCREMENT if name == "3inst" else hashed) & 0x8FFF8FFF ^ 0x3B603B60
    # Both are normal float16s, so moving their bits into a float32 only changes their exponent.
    low, high = (
        _arithmetic_shift(each, 3) & 0x8FFFE000 | 0x30000000 for each in (halves << 16, halves)
    )
    return (low.view(F32) + high.view(F32)) * 2.0**16


def _arithmetic_shift(words: Value, bits: int) -> Value:
    return words.of(words.builder.ashr(words.ir, words.like(bits).ir))
