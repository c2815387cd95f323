"""How a lane turns its share of a step into float16, for the matmul. `tiles` has the layouts.

A decoder returns the lane's 16 pairs, and the factors that are still owed to its two rows.
"""

import triton
import triton.language as tl

from colab_llm.kernels import trellis
from colab_llm.kernels.triton.ptx import load_words, logic, low_float, op2, op3

AND_OR, AND_XOR = tl.constexpr("0xea"), tl.constexpr("0x6a")  # (a & b) | c and (a & b) ^ c
BOTH = tl.constexpr(0x10001)  # a factor that puts 16 bits in both halves of a word
LOWS, HIGHS = tl.constexpr(0x5410), tl.constexpr(0x7632)  # for prmt: those halves of two words
# The high bytes of the eight sizes of e2m1 as float16, divided by `tiles.MXFP4_SHIFT`.
FP4_LOW, FP4_HIGH = tl.constexpr(0x1E1C1800), tl.constexpr(0x26242220)
INCREMENT = tl.constexpr(trellis.INCREMENT)
INST3, MCG, MUL1 = (tl.constexpr(trellis.MULTIPLIERS[name]) for name in ("3inst", "mcg", "mul1"))


@triton.jit
def decode_codes(
    step: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    k: tl.tensor,
    lane: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    BITS: tl.constexpr = WORDS // 32
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    # A scale that holds for a whole step is cheaper to apply to the sums than to the weights.
    LATE: tl.constexpr = GROUP > 0 and GROUP % 64 == 0
    low = load_words(step + lane * LOW, LOW)
    high = low
    if BITS > LOW:
        high = load_words(step + 32 * LOW + lane * (BITS - LOW), BITS - LOW)
    pairs: tl.tuple = ()
    for half in tl.static_range(2):
        at = k if LATE else k + 32 * half + lane % 4 * 8
        group = _load_group(GROUPS, TABLE, tile, at, lane, KIND, K, GROUP)
        for lower in tl.static_range(2):
            scale = op3("prmt.b32", group[0], 0, 0x3232 if lower else 0x1010)
            if KIND == "levels":
                # Were it one address, ptxas would hold the table where `prmt` needs a copy first.
                four = _look_up(low[2 * half + lower], TABLE + lane % 2 * 8)
            else:
                zero = (1 << BITS - 1) * BOTH
                if KIND == "asymmetric":
                    zero = op3("prmt.b32", group[1], 0, 0x3232 if lower else 0x1010)
                elif KIND == "tagged":
                    zero = scale & 15 * BOTH
                four = ()
                for i in tl.static_range(4):
                    four += (_pair(low, high, zero, 8 * half + 4 * lower + i, BITS, LOW, KIND),)
            if LATE:
                pairs += four
            else:
                for i in tl.static_range(4):
                    pairs += (op2("mul.rn.f16x2", four[i], scale),)
    factors = (low_float(group[0]), low_float(group[0] >> 16)) if LATE else (1.0, 1.0)
    return pairs, factors


@triton.jit
def _load_group(
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    k: tl.tensor,
    lane: tl.tensor,
    KIND: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    WORDS: tl.constexpr = 2 if KIND == "asymmetric" else 1
    if GROUP == 0:
        shift, count = load_words(TABLE + lane * 0, 2)
        first = GROUPS + (tile * count * 8 + lane // 4) * 2 * WORDS  # worked out before the loop
        at = first + (k >> shift).to(tl.int64) * (16 * WORDS)
    else:  # here such a pointer would spill on an H100
        group = tile * ((K + GROUP - 1) // GROUP) + k.to(tl.uint32) // GROUP
        at = GROUPS + (group * 8 + lane // 4) * 2 * WORDS
    return load_words(at, WORDS)


@triton.jit
def _pair(
    low: tl.tuple,
    high: tl.tuple,
    zero: tl.tensor,
    PAIR: tl.constexpr,
    BITS: tl.constexpr,
    LOW: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """A code at bit b of the float16 `2 ** (10 - b)` adds itself to it, so few have to move."""
    FROM: tl.constexpr = PAIR * LOW % 8
    TO: tl.constexpr = 7 if KIND == "e4m3" else FROM if FROM + BITS <= 10 else 0
    POWER: tl.constexpr = 0 if KIND == "e4m3" else (25 - TO << 10) * BOTH
    pair = _place(low, PAIR, LOW, LOW, TO, POWER)
    if BITS > LOW:
        pair = _place(high, PAIR, BITS - LOW, LOW, TO + LOW, pair)
    if KIND == "e4m3":
        pair += pair & 0x4000 * BOTH  # moves the sign up a bit
    else:
        pair = op2("sub.rn.f16x2", pair, zero * (1 << TO) + POWER)
    return pair


@triton.jit
def _place(
    plane: tl.tuple,
    PAIR: tl.constexpr,
    WIDTH: tl.constexpr,
    LOW: tl.constexpr,
    TO: tl.constexpr,
    into: tl.tensor,
) -> tl.tensor:
    SPREAD: tl.constexpr = PAIR % (8 // WIDTH) * LOW
    DOWN: tl.constexpr = (PAIR * WIDTH & 8) + SPREAD % 8 + SPREAD // 8 * WIDTH - TO
    word = plane[PAIR * WIDTH // 16]
    word = word >> DOWN if DOWN >= 0 else word << -DOWN
    return logic(word, ((1 << WIDTH) - 1 << TO) * BOTH, into, AND_OR)


@triton.jit
def _look_up(word: tl.tensor, table: tl.tensor) -> tl.tuple:
    """Eight codes as four pairs. `prmt` picks four bytes out of eight, so a level takes three."""
    within, which = word & 0x77777777, logic(word >> 1, 0x44444444, 0x32103210, AND_OR)
    pairs: tl.tuple = ()
    for _ in tl.static_range(2):
        found: tl.tuple = ()
        for byte in tl.static_range(2):
            a, b, c, d = load_words(table + 4 * byte, 4)
            first, second = op3("prmt.b32", a, b, within), op3("prmt.b32", c, d, within)
            found += (op3("prmt.b32", first, second, which),)
        pairs += (op3("prmt.b32", *found, 0x5140), op3("prmt.b32", *found, 0x7362))
        within, which = within >> 16, which >> 16
    return pairs


@triton.jit
def decode_mxfp4(
    step: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    k: tl.tensor,
    lane: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """A value and a scale are each the high byte of a float16, whose low byte is 0."""
    words = load_words(step + lane * 4, 4)
    scales = load_words(GROUPS + ((tile * (K >> 6) + (k >> 6)) * 8 + lane // 4) * 2, 1)[0]
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        scale = op3("prmt.b32", scales, 0, 0x0404 + 0x1010 * i)
        sizes, signs = words[i] & 0x77777777, words[i]
        for _ in tl.static_range(2):
            four = logic(signs, 0x80808080, op3("prmt.b32", FP4_LOW, FP4_HIGH, sizes), AND_OR)
            pairs += (op2("mul.rn.f16x2", op3("prmt.b32", four, 0, 0x1404), scale),)
            pairs += (op2("mul.rn.f16x2", op3("prmt.b32", four, 0, 0x3424), scale),)
            sizes, signs = sizes >> 16, signs << 4
    return pairs, (1.0, 1.0)


@triton.jit
def decode_plain(
    step: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    k: tl.tensor,
    lane: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """The tile starts 8 words an input before `step`, and holds 16 whole rows."""
    upper = step + (lane // 4 * (K >> 1) + (k >> 1) - 8 * k + lane % 4 * 4)
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        pairs += load_words(upper + (i % 2 * 4 * K + i // 2 * 16), 4)
    return pairs, (1.0, 1.0)


@triton.jit
def decode_trellis(
    step: tl.tensor,
    GROUPS: tl.tensor,
    TABLE: tl.tensor,
    tile: tl.tensor,
    k: tl.tensor,
    lane: tl.tensor,
    KIND: tl.constexpr,
    WORDS: tl.constexpr,
    K: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tuple:
    RING: tl.constexpr = WORDS // 4  # the words of a ring, and the bits that a lane's 8 states add
    SLACK: tl.constexpr = 0 if RING % 32 == 0 else 32 - (RING & -RING)
    READ: tl.constexpr = RING - RING // 8 + 16  # the bits that they lie in
    LOADS: tl.constexpr = (READ + SLACK + 31) // 32
    end = (lane + 1) * RING
    loaded: tl.tuple = ()  # backwards from the lane's last word, in each of the four rings
    for back in tl.static_range(LOADS):
        loaded += (load_words(step + ((end - 1) // 32 + RING - back) % RING * 4, 4),)
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        # What is worked out twice here, the compiler works out once.
        bits: tl.tuple = ()
        for back in tl.static_range((READ + 31) // 32):
            word = loaded[back][pair // 8 * 2 + pair % 4 // 2]
            if SLACK > 0:
                before = loaded[(back + 1) % LOADS][pair // 8 * 2 + pair % 4 // 2]
                word = op3("shf.r.wrap.b32", word, before, -end & 31)
            bits += (word,)
        first = _state(bits, pair % 8 // 4 * 4 + pair % 2 * 2, RING)
        second = _state(bits, pair % 8 // 4 * 4 + pair % 2 * 2 + 1, RING)
        if KIND == "mul1":  # 0x6400 plus a sum of bytes is the float16 1024 plus that sum
            first = op3("dp4a.u32.u32", hash_state(first, KIND), 0x01010101, 0x6400)
            second = op3("dp4a.u32.u32", hash_state(second, KIND), 0x01010101, 0x6400)
            sums = op3("prmt.b32", first, second, LOWS)
            pairs += (op3("fma.rn.f16x2", sums, 0x1EEE * BOTH, 0xC931 * BOTH),)
        else:
            first = logic(hash_state(first, KIND), 0x8FFF8FFF, 0x3B603B60, AND_XOR)
            second = logic(hash_state(second, KIND), 0x8FFF8FFF, 0x3B603B60, AND_XOR)
            lows, highs = (
                op3("prmt.b32", first, second, LOWS),
                op3("prmt.b32", first, second, HIGHS),
            )
            pairs += (op2("add.rn.f16x2", lows, highs),)
    return pairs, (1.0, 1.0)


@triton.jit
def _state(bits: tl.tuple, POSITION: tl.constexpr, RING: tl.constexpr) -> tl.tensor:
    """`bits` ends with the lane's eighth state, in the low bits of its first word."""
    AT: tl.constexpr = RING - (POSITION + 1) * RING // 8
    word, before = bits[AT // 32], bits[(AT // 32 + 1) % len(bits)]
    if AT % 32 == 24:
        state = op3("prmt.b32", op3("prmt.b32", word, 0, 0x4432), before, 0x3241)
    else:  # states that lie whole bytes apart share a shift
        BYTE: tl.constexpr = AT % 32 // 8 % 3
        if AT % 8:
            word = op3("shf.r.wrap.b32", word, before, AT - 8 * BYTE)
        state = op3("prmt.b32", word, 0, 0x4410 + 0x11 * BYTE)
    return state


@triton.jit
def hash_state(state: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "3inst":
        hashed = state * INST3 + INCREMENT
    else:
        hashed = state * (MCG if KIND == "mcg" else MUL1)
    return hashed
