"""Single PTX instructions, for kernels that keep one element in each thread.

Triton's `tl.dot` uses no tensor cores on sm75, so the kernels issue `mma` themselves. Warp-wide
instructions are not marked pure, lest the compiler move them into a branch.
"""

import triton
import triton.language as tl


@triton.jit
def load16(pointer: tl.tensor) -> tl.tuple:
    """Four words through the read-only cache: never use it on what the same kernel writes."""
    a, b, c, d = tl.inline_asm_elementwise(
        "ld.global.nc.v4.b32 {$0,$1,$2,$3}, [$4];",
        "=r,=r,=r,=r,l",
        [pointer.to(tl.int64)],
        (tl.int32,) * 4,
        is_pure=True,
        pack=1,
    )
    return a, b, c, d


@triton.jit
def mma(top: tl.tensor, bottom: tl.tensor, right: tl.tensor, c: tl.tuple) -> tl.tuple:
    """`c + [top; bottom] @ right.T` on 8x8 fp16 tiles, with a half2 of each in every lane."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};",
        "=f,=f,=f,=f,r,r,r,f,f,f,f",
        [top, bottom, right, c[0], c[1], c[2], c[3]],
        (tl.float32,) * 4,
        is_pure=False,
        pack=1,
    )


@triton.jit
def transpose(tile: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;",
        "=r,r",
        [tile],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def exchange(x: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The value in lane `lane ^ MASK`."""
    return tl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
        "=f,f,r",
        [x, tl.full(x.shape, MASK, tl.int32)],
        tl.float32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def half2(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "{ .reg .b16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b}; }",
        "=r,f,f",
        [low, high],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def load_words(pointer: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """`load16` for 1, 2 or 4 unsigned words."""
    LOAD: tl.constexpr = (
        "ld.global.nc.b32 $0, [$1];"
        if WORDS == 1
        else "ld.global.nc.v2.b32 {$0,$1}, [$2];"
        if WORDS == 2
        else "ld.global.nc.v4.b32 {$0,$1,$2,$3}, [$4];"
    )
    words: tl.tuple = tl.inline_asm_elementwise(
        LOAD, "=r," * WORDS + "l", [pointer.to(tl.int64)], (tl.uint32,) * WORDS, True, 1
    )
    return words


@triton.jit
def op2(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Any instruction from two words to one."""
    return tl.inline_asm_elementwise(NAME + " $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def op3(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
    )


@triton.jit
def logic(a: tl.tensor, b: tl.tensor, c: tl.tensor, TRUTH: tl.constexpr) -> tl.tensor:
    """Bit by bit, by a truth table. With two constants, the compiler would take two steps."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, " + TRUTH + ";", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
    )


@triton.jit
def low_float(pair: tl.tensor) -> tl.tensor:
    return pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
